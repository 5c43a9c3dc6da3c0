"""Worker liveness and problems. Ownership of work is decided by leases, and never by these."""

from collections.abc import Sequence
from datetime import datetime

from pydantic import BaseModel, Field

from wakeline.core.database import Queries

_HEARTBEAT_TIMEOUT = "interval '15s'"
IS_LIVE = f"seen_at > now() - {_HEARTBEAT_TIMEOUT}"

MISSING_KEY = (
    "It lacks a secret key that another worker has, so it claims nothing. "
    "Add that key to its WAKELINE_SECRET_KEY."
)


class WorkerView(BaseModel):
    name: str
    version: str
    started_at: datetime
    seen_at: datetime
    running_turns: int
    problem: str | None = Field(description="Why it cannot do some of its work.")


async def record_heartbeat(
    db: Queries, name: str, version: str, key_fingerprints: Sequence[str], problem: str | None
) -> None:
    await db.run(
        f"""
        INSERT INTO workers AS w (name, version, key_fingerprints, problem)
        VALUES (%(name)s, %(version)s, %(key_fingerprints)s, %(problem)s)
        ON CONFLICT (name) DO UPDATE SET version = excluded.version, seen_at = now(),
            key_fingerprints = excluded.key_fingerprints, problem = excluded.problem,
            started_at = CASE WHEN w.seen_at > now() - {_HEARTBEAT_TIMEOUT}
                              THEN w.started_at ELSE now() END
        """,
        name=name,
        version=version,
        key_fingerprints=list(key_fingerprints),
        problem=problem,
    )


async def has_worker_with_other_key(db: Queries, key_fingerprints: Sequence[str]) -> bool:
    """Return whether a live worker has a secret key besides these, and can use it."""
    query = f"""
        SELECT true FROM workers
        WHERE {IS_LIVE} AND NOT key_fingerprints <@ %(fingerprints)s::text[]
          AND problem IS DISTINCT FROM %(missing_key)s LIMIT 1
    """
    return bool(await db.value(query, fingerprints=list(key_fingerprints), missing_key=MISSING_KEY))


async def delete_stale_workers(db: Queries) -> None:
    await db.run("DELETE FROM workers WHERE seen_at < now() - interval '1 hour'")


async def list_live_workers(db: Queries) -> list[WorkerView]:
    rows = await db.all(
        f"""
        SELECT name, version, started_at, seen_at, problem,
               coalesce(running_turns, 0) AS running_turns
        FROM workers LEFT JOIN (
            SELECT worker AS name, count(*) AS running_turns FROM turns
            WHERE state = 'running' GROUP BY worker
        ) turn_counts USING (name)
        WHERE {IS_LIVE} ORDER BY name
        """
    )
    return [WorkerView.model_validate(row) for row in rows]
