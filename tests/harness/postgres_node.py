"""One PostgreSQL server, which can be a primary or a streaming standby."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import psycopg

from tests.harness.event_loop import TIMEOUT_SECONDS, wait_until
from wakeline.cli.embedded.installer import ensure_binary_directory
from wakeline.cli.embedded.servers import Postgres

PASSWORD = "test"


class PostgresNode:
    def __init__(self, directory):
        """`directory` is created, and holds the node's data, socket and log."""
        self.directory, self.socket_directory = directory, directory / "sockets"
        self.socket_directory.mkdir(parents=True)
        directory.chmod(0o755)
        self._data_directory = directory / "postgres"
        self._server = Postgres(directory, self.socket_directory, PASSWORD)
        self._process = None

    def start(self):
        self._process = self._server.spawn().process
        wait_until(self._can_connect, (self.directory / "postgres.log").read_text)

    def stop(self, signal_number=signal.SIGINT):
        """With SIGINT, the node sends all its WAL to its standbys first. With SIGQUIT, none."""
        if self._process:
            self._process.send_signal(signal_number)
            self._process.wait()

    def kill(self):
        """Kill every process of the node with no checkpoint, which forces WAL recovery."""
        pid = self._process.pid
        self._process.send_signal(signal.SIGSTOP)
        with suppress(FileNotFoundError):  # no /proc on macOS, where the children exit anyway
            for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split():
                os.kill(int(child), signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        # Otherwise PostgreSQL mistakes an unreaped zombie process for a running server.
        (self.socket_directory / ".s.PGSQL.5432.lock").unlink()

    def execute_sql(self, *statements):
        """Run `statements` in one session, and return the first value of the last one's result."""
        with psycopg.connect(self._server.url, autocommit=True) as connection:
            for statement in statements:
                cursor = connection.execute(statement)
            row = cursor.fetchone() if cursor.description else None
            return row[0] if row else None

    def start_as_standby(self, primary, *, is_synchronous):
        """Copy `primary`, and stream its WAL. With `is_synchronous`, its commits wait for that."""
        run_client_program(
            "pg_basebackup",
            *("--dbname", primary._server.url, "--pgdata", self._data_directory),
            *("--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"),
        )
        self.start()
        if is_synchronous:
            primary._set_parameter("synchronous_standby_names", "*")
        sync_state = "sync" if is_synchronous else "async"
        query = "SELECT sync_state FROM pg_stat_replication WHERE state = 'streaming'"
        wait_until(lambda: primary.execute_sql(query) == sync_state)
        self.wait_for_replay(primary)

    def wait_for_replay(self, primary):
        """Wait until this standby has every transaction that `primary` has committed so far."""
        lsn = primary.execute_sql("SELECT pg_current_wal_flush_lsn()")
        wait_until(lambda: self.execute_sql(f"SELECT pg_last_wal_replay_lsn() >= '{lsn}'"))

    def stop_replication(self):
        """Disconnect this standby from its primary, so that it lacks all later commits."""
        self._set_parameter("primary_conninfo", "")
        wait_until(lambda: not self.execute_sql("SELECT count(*) FROM pg_stat_wal_receiver"))

    def promote(self):
        assert self.execute_sql(f"SELECT pg_promote(wait_seconds => {TIMEOUT_SECONDS})")

    def start_read_only(self):
        """Start a stopped primary in standby mode, as a cluster manager does after a failover."""
        (self._data_directory / "standby.signal").touch()
        self.start()

    def _set_parameter(self, name, value):
        self.execute_sql(f"ALTER SYSTEM SET {name} = '{value}'", "SELECT pg_reload_conf()")

    def _can_connect(self):
        with suppress(psycopg.OperationalError):
            return self.execute_sql("SELECT true")
        return False


def run_client_program(name, *arguments):
    """Run one of the programs that are installed with the embedded server, such as pg_dump."""
    command = [ensure_binary_directory() / name, *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS * 4)
    assert result.returncode == 0, f"{name} failed: {result.stderr}"
