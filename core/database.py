"""PostgreSQL connections. No code relies on session state, so a transaction pooler is supported."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any, Protocol, Self

import psycopg
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, PoolTimeout
from sqlalchemy import ClauseElement
from sqlalchemy.dialects.postgresql.psycopg import PGDialect_psycopg

from wakeline.core.database_faults import SCHEMA_ERRORS

type Row = dict[str, Any]
type Statement = str | ClauseElement  # plain SQL with %(name)s parameters, or SQLAlchemy Core
Connection = psycopg.AsyncConnection[Row]

# The database is unreachable or aborted the transaction. A retry may succeed.
TRANSIENT_DATABASE_ERRORS = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,  # a standby, during a failover
    TimeoutError,
)
# The errors that `classify_database_error` explains.
DATABASE_ERRORS = (*TRANSIENT_DATABASE_ERRORS, *SCHEMA_ERRORS)

# Forces a WAL flush on commit even if `synchronous_commit` is off. Other values are preserved.
DURABLE_COMMIT = """set_config(
    'synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)"""

# Prefix for a statement whose best plan depends on its parameter values. It is never prepared,
# because a prepared statement switches to a generic plan.
UNPREPARED = "/* planned each time */"

# The timeouts limit how long a stalled process can block other transactions.
_BEGIN = f"""
BEGIN ISOLATION LEVEL READ COMMITTED;
SET LOCAL lock_timeout = '8s';
SET LOCAL idle_in_transaction_session_timeout = '5s';
SELECT {DURABLE_COMMIT}
"""

CONNECT_OPTIONS: Mapping[str, Any] = {
    "connect_timeout": 5,
    "client_encoding": "utf8",
    "application_name": "wakeline",
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
}


_DIALECT = PGDialect_psycopg(paramstyle="pyformat")  # type: ignore[no-untyped-call]


def compile_statement(statement: ClauseElement) -> tuple[str, dict[str, Any]]:
    """Return the SQL of a Core statement, and the values that are bound in it.

    psycopg adapts the values, and SQLAlchemy's type processors do not run: wrap JSON in `Jsonb`.
    """
    compiled = statement.compile(dialect=_DIALECT)
    return str(compiled), dict(compiled.params or {})


class Queries(Protocol):
    """Query methods of a `Transaction`, and of a `Database`, which autocommits each statement."""

    async def all(self, sql: Statement, /, **params: Any) -> list[Row]: ...

    async def one(self, sql: Statement, /, **params: Any) -> Row | None:
        rows = await self.all(sql, **params)
        return rows[0] if rows else None

    async def value(self, sql: Statement, /, **params: Any) -> Any:
        row = await self.one(sql, **params)
        return next(iter(row.values())) if row else None

    async def column(self, sql: Statement, /, **params: Any) -> list[Any]:
        return [next(iter(row.values())) for row in await self.all(sql, **params)]

    async def run(self, sql: Statement, /, **params: Any) -> None:
        await self.all(sql, **params)


class Transaction(Queries):
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    async def all(self, sql: Statement, /, **params: Any) -> list[Row]:
        if not isinstance(sql, str):
            sql, bound_params = compile_statement(sql)
            params = bound_params | params
        prepare = False if sql.startswith(UNPREPARED) else None
        cursor = await self._connection.execute(sql, params, binary=True, prepare=prepare)
        return await cursor.fetchall() if cursor.rownumber is not None else []


class Database(Queries):
    def __init__(self, url: str, *, size: int = 8, timeout_seconds: float = 30) -> None:
        self._connect_error = ""  # of the latest connection attempt
        self._pool = AsyncConnectionPool(
            url,
            connection_class=self._build_connection_class(),
            kwargs={"autocommit": True, "row_factory": dict_row, **_build_connect_options(url)},
            configure=_configure_connection,
            min_size=1,
            max_size=size,
            timeout=timeout_seconds,
            # By default the pool's reconnect backoff is unbounded, and it can stop while callers
            # still wait. `check` refills an empty pool, so this retries each second until the
            # server is up.
            reconnect_timeout=1,
            reconnect_failed=AsyncConnectionPool.check,
            open=False,
        )

    async def __aenter__(self) -> Self:
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._pool.close(timeout=1)

    @property
    def is_saturated(self) -> bool:
        """Whether a caller is waiting for a connection."""
        return self._pool.get_stats()["requests_waiting"] > 0

    async def check_writable(self) -> None:
        """Raise `ReadOnlySqlTransaction`, and reconnect, if the server is read-only."""
        async with self._acquire_connection() as connection:
            if await Transaction(connection).value("SHOW transaction_read_only") == "on":
                raise psycopg.errors.ReadOnlySqlTransaction("the server is read-only")

    async def all(self, sql: Statement, /, **params: Any) -> list[Row]:
        async with self._acquire_connection() as connection:
            return await Transaction(connection).all(sql, **params)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator[Transaction]:
        async with self._acquire_connection() as connection:
            try:
                await connection.execute(_BEGIN, prepare=False)
                yield Transaction(connection)
            except BaseException:
                with suppress(psycopg.Error):
                    await connection.rollback()
                raise
            await connection.commit()

    def _build_connection_class(self) -> type[Connection]:
        """Return a class that records why a connection failed, which the pool only logs."""
        database = self

        class RecordingConnection(Connection):
            @classmethod
            async def connect(cls, *args: Any, **kwargs: Any) -> Self:
                try:
                    connection = await super().connect(*args, **kwargs)
                except psycopg.OperationalError as error:
                    database._connect_error = str(error)
                    raise
                database._connect_error = ""
                return connection

        return RecordingConnection

    async def _get_connection(self) -> Connection:
        try:
            return await self._pool.getconn()
        except PoolTimeout as error:
            # libpq rejects a read-only host for `target_session_attrs`, with no SQLSTATE.
            if "session is read-only" in self._connect_error:
                message = "every reachable server is read-only"
                raise psycopg.errors.ReadOnlySqlTransaction(message) from error
            raise

    @asynccontextmanager
    async def _acquire_connection(self) -> AsyncIterator[Connection]:
        connection, is_read_only = await self._get_connection(), False
        try:
            yield connection
        except psycopg.errors.ReadOnlySqlTransaction:
            is_read_only = True
            raise
        finally:
            is_stale = is_read_only or connection.broken
            await self._pool.putconn(connection)
            if is_stale:
                # After a restart or a failover, each of the other connections would fail a caller.
                await self._pool.drain()


async def check_connection(url: str) -> None:
    """Connect once and raise the underlying error, which a pool would report only as a timeout."""
    await (await psycopg.AsyncConnection.connect(url, **_build_connect_options(url))).close()


def _build_connect_options(url: str) -> Mapping[str, Any]:
    """Of several hosts, libpq would otherwise use the first that responds, even a standby."""
    options = psycopg.conninfo.conninfo_to_dict(url)
    if "," in str(options.get("host")) and "target_session_attrs" not in options:
        return {**CONNECT_OPTIONS, "target_session_attrs": "read-write"}
    return CONNECT_OPTIONS


async def _configure_connection(connection: Connection) -> None:
    # A pooler performs the handshake itself, so its `backend_pid` differs from the server's.
    # Prepared statements are session state, so they are disabled behind a pooler.
    server_pid = await Transaction(connection).value("SELECT pg_backend_pid()")
    connection.prepare_threshold = 5 if server_pid == connection.info.backend_pid else None
