"""Probes that use PostgreSQL and Redis as real work does, because a ping hides most faults."""

import os
from contextlib import suppress
from uuid import uuid4

import redis

from wakeline.core.database import Database, Queries
from wakeline.core.wakeups import NAMESPACE, create_redis_client
from wakeline.models.events.log import NewEvent, append_events
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.tables import metadata

ROUTER_STALL_SECONDS = 15  # exceeds the time for one event's expressions

_EXPECTED_COLUMNS = [
    f"{table.name}.{column.name}" for table in metadata.sorted_tables for column in table.columns
]
_EXPECTED_INDEXES = [index.name for table in metadata.sorted_tables for index in table.indexes]


class _RollbackError(Exception):
    """Rolls the probe's transaction back."""


async def probe_ingest(db: Database, body_bytes: int) -> None:
    """Store an event with an incompressible body, and roll that back. Raise what ingest would."""
    event = NewEvent(uuid4().bytes, SYSTEM_SOURCE, "probe", "probe", raw=os.urandom(body_bytes))
    with suppress(_RollbackError):
        async with db.transaction() as tx:
            await append_events(tx, [event])
            raise _RollbackError


async def list_missing_schema_objects(db: Queries) -> list[str]:
    """Return the columns and indexes that this version needs, and the database lacks."""
    return await db.column(
        """
        SELECT name FROM unnest(%(columns)s::text[]) AS name WHERE NOT EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = to_regclass(split_part(name, '.', 1))
            AND attname = split_part(name, '.', 2)::name AND NOT attisdropped OFFSET 0)
        UNION ALL
        SELECT name FROM unnest(%(indexes)s::text[]) AS name WHERE to_regclass(name) IS NULL
        """,
        columns=_EXPECTED_COLUMNS,
        indexes=_EXPECTED_INDEXES,
    )


async def measure_router_stall(db: Queries) -> float | None:
    """Return for how many seconds events have waited with none routed, if that is too long."""
    seconds: float | None = await db.value(
        f"""
        SELECT date_part('epoch', now() - greatest(routed_at, received_at)) FROM log, (
            SELECT received_at FROM events WHERE position IS NULL ORDER BY source, id LIMIT 1
        ) waiting
        WHERE greatest(routed_at, received_at) < now() - interval '{ROUTER_STALL_SECONDS}s'
        """
    )
    return seconds


def probe_redis(url: str) -> str | None:
    """Run the kinds of commands that wake-ups need. Return the error, or None. This blocks."""
    client, key = create_redis_client(url), f"{NAMESPACE}-probe:{uuid4()}"
    try:
        with suppress(redis.ResponseError):  # some hosts disable INFO
            if client.info("cluster").get("cluster_enabled"):
                return "It is a Redis Cluster, which Dramatiq does not support."
        client.eval("redis.call('RPUSH', KEYS[1], 1) redis.call('EXPIRE', KEYS[1], 5)", 1, key)
        client.blmove(key, key, 1, "LEFT", "LEFT")
    except redis.RedisError as error:
        return str(error)
    finally:
        client.connection_pool.disconnect()
    return None
