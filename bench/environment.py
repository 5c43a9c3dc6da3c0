"""The database server and the processes of one measurement."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import psycopg
from cryptography.fernet import Fernet

from tests.harness.event_loop import reserve_port
from tests.harness.servers import Servers
from tests.harness.stack import ADMIN_TOKEN, SECRET
from wakeline.cli.service_commands import store_config
from wakeline.core.settings import Settings
from wakeline.models.spec.config import Config, validate_spec

SHOP_SOURCE = {"provider": "standard", "secret": SECRET, "conversation": "body.data.customer"}


class Environment:
    """Every candidate gets the same PostgreSQL settings, with fsync and synchronous commits on."""

    def __init__(self, original: Environment | None = None) -> None:
        """Start new servers, or clone the database of `original` on its server."""
        self._servers = original._servers if original else Servers()
        self._is_copy = bool(original)
        self.database = f"bench_{uuid4().hex}"
        template = original.database if original else "migrated"
        self.processes: list[subprocess.Popen[bytes]] = []
        self.cleanup = ExitStack()  # closed after the processes, and before the servers
        self.port = reserve_port()
        self.options: dict[str, Any] = {
            "database_url": self._servers.create_database(template, self.database),
            "redis_url": self._servers.allocate_redis_url(),
            "secret_key": Fernet.generate_key().decode(),
            "admin_token": ADMIN_TOKEN,
            "port": self.port,
            "log_level": "warning",
        }
        self.execute_sql("CHECKPOINT")  # flush the clone now, not during the measurement

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self.processes):
            process.kill()
            process.wait()
        self.cleanup.close()
        if self._is_copy:
            self._servers.drop_database(self.database)
        else:
            self._servers.close()

    def apply_config(self, config: dict[str, Any]) -> None:
        asyncio.run(
            store_config(Settings(**self.options), Path("bench"), validate_spec(Config, config))
        )

    def start_module(self, *arguments: object, **variables: str) -> subprocess.Popen[bytes]:
        """Start `python -m ARGUMENTS`, with `self.options` as WAKELINE_ variables."""
        settings = {f"WAKELINE_{name.upper()}": str(value) for name, value in self.options.items()}
        banner_flags = {"PYDANTIC_AI_NO_BANNER": "1", "PYDANTIC_AI_NO_VERSION_CHECK": "1"}
        process = subprocess.Popen(
            [sys.executable, "-m", *map(str, arguments)],
            env=os.environ | settings | banner_flags | {"NO_PROXY": "127.0.0.1"} | variables,
        )
        self.processes.append(process)
        return process

    def start_command(self, command: str, **variables: str) -> subprocess.Popen[bytes]:
        return self.start_module("wakeline.cli", command, **variables)

    def execute_sql(self, query: str) -> Any:
        with psycopg.connect(self.options["database_url"], autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall()[0][0] if cursor.description else None


EnvironmentFactory = Callable[[], Environment]
