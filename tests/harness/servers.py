"""Real PostgreSQL and Valkey, started as `wakeline run` starts them."""

import itertools
import signal
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import redis

from tests.harness.event_loop import wait_until
from tests.harness.postgres_node import PASSWORD, PostgresNode, run_client_program
from wakeline.cli.embedded.servers import Valkey
from wakeline.models.db.migrations import migrate_database

_REDIS_DATABASES = 16
# Without these, creating each test's database and connections takes a fifth of the suite's time.
_FAST_SETUP_STATEMENTS = [
    "ALTER SYSTEM SET fsync = off",
    "SELECT pg_reload_conf()",
    "SET scram_iterations = 1",
    f"ALTER ROLE wakeline PASSWORD '{PASSWORD}'",
]


class Servers:
    """A database URL names a symlink to the sockets of `primary`, which acts as a DNS name."""

    def __init__(self, durable=True):
        """With `durable=False`, PostgreSQL has fsync off and must never restart after a kill."""
        self._strategy = "WAL_LOG" if durable else "FILE_COPY"
        self._directory = Path(tempfile.mkdtemp(prefix="wakeline-test-", dir="/tmp"))
        self._directory.chmod(0o755)
        self._primary_link = self._directory / "primary"
        self._valkey = Valkey(self._directory, self._directory)
        self._counter = itertools.count(1)
        self._nodes = []
        self.switch_primary(self._create_node())
        self.start_postgres()
        self.start_redis()
        if not durable:
            self.primary.execute_sql(*_FAST_SETUP_STATEMENTS)
        migrate_database(self.create_database("template0", name="migrated"))

    def create_database(self, template="migrated", name=None):
        name = name or f"test{next(self._counter)}"
        self.primary.execute_sql(
            f"CREATE DATABASE {name} TEMPLATE {template} STRATEGY {self._strategy}"
        )
        return self.build_database_url(name)

    def drop_database(self, name):
        self.primary.execute_sql(f"DROP DATABASE {name} WITH (FORCE)")

    def build_database_url(self, name, nodes=()):
        """Return a URL that follows `switch_primary`, or with `nodes` one that lists each host."""
        hosts = [node.socket_directory for node in nodes] or [self._primary_link]
        host_list = ",".join(quote(str(host)) for host in hosts)
        return f"postgresql://wakeline:{PASSWORD}@/{name}?host={host_list}&port=5432"

    def dump_database(self, name):
        """Return the path of a new dump."""
        path = self._directory / f"{name}-{next(self._counter)}.dump"
        run_client_program("pg_dump", "-Fc", "--file", path, self.build_database_url(name))
        return path

    def restore_dump(self, path):
        """Restore the dump at `path` into a new database, and return that database's name."""
        name = f"restored{next(self._counter)}"
        url = self.create_database("template0", name)
        run_client_program("pg_restore", "--single-transaction", "--dbname", url, path)
        return name

    def replace_database(self, name, replacement):
        """Drop the database `name`, with its connections, and give its name to `replacement`."""
        self.drop_database(name)
        self.primary.execute_sql(f"ALTER DATABASE {replacement} RENAME TO {name}")

    def start_standby(self, *, is_synchronous):
        standby = self._create_node()
        standby.start_as_standby(self.primary, is_synchronous=is_synchronous)
        return standby

    def switch_primary(self, node):
        """Send new connections to `node`. Open ones stay where they are."""
        new_link = self._primary_link.with_suffix(".new")
        new_link.symlink_to(node.socket_directory)
        new_link.replace(self._primary_link)
        self.primary = node

    def fail_over(self, standby):
        """Kill the primary, and promote `standby` in its place."""
        self.kill_postgres()
        standby.promote()
        self.switch_primary(standby)

    def allocate_redis_url(self):
        url = f"{self._valkey.url}?db={next(self._counter) % _REDIS_DATABASES}"
        with redis.Redis.from_url(url) as client:
            client.flushdb()
        return url

    def start_postgres(self):
        self.primary.start()

    def kill_postgres(self):
        self.primary.kill()

    def start_redis(self):
        self._valkey_process = self._valkey.spawn().process
        wait_until(self._can_ping_redis)

    def kill_redis(self):
        self._valkey_process.kill()
        self._valkey_process.wait()

    def close(self, wait=True):
        """Stop the servers and delete their data. `wait` waits for that, which can take 30 s."""
        self.kill_redis()
        for node in self._nodes:
            node.stop(signal.SIGQUIT)
        no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        deletion = subprocess.Popen(["rm", "-rf", self._directory], **no_output)
        if wait:
            deletion.wait()

    def _create_node(self):
        self._nodes.append(node := PostgresNode(self._directory / f"node{len(self._nodes)}"))
        return node

    def _can_ping_redis(self):
        with suppress(redis.ConnectionError), redis.Redis.from_url(self._valkey.url) as client:
            return client.ping()
        return False
