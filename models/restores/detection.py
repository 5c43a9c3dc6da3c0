"""Detect a restored database, and hold its turns and feeds until an operator recovers it.

A restored dump changes what `installation` recorded about its own storage. A restored disk or
a promoted standby does not, but its log ends before a position that a process or Redis has seen.
"""

from enum import StrEnum
from typing import NamedTuple

import structlog

from wakeline.core.database import Database, Queries, Row, Transaction
from wakeline.models.events.log import emit_event, lock_log

IS_HELD = "EXISTS (SELECT FROM restores WHERE recovered_at IS NULL)"

_IS_COPY = "(i.tableoid::bigint <> i.table_oid OR i.xmin::text <> i.written_xid)"

# True if work may start. It is false from a restore on, even before a process has recorded that.
# It needs the fields of a `LogMark` as parameters.
IS_ORIGINAL = f"""(NOT {IS_HELD} AND EXISTS (
    SELECT FROM installation i, log
    WHERE NOT {_IS_COPY} AND (i.generation, log.head) >= (%(generation)s::bigint, %(head)s::bigint)
))"""

_READ_STATE = f"""
SELECT i.id::text || ':' || current_database() AS identity, generation, head,
       {_IS_COPY} AS is_copy, {IS_HELD} AS is_held
FROM installation i, log
"""

log = structlog.get_logger()


class Evidence(StrEnum):
    DUMP = "dump"
    LOG_WENT_BACKWARD = "log_went_backward"


class LogMark(NamedTuple):
    """How far the log has come. It never decreases, except by a restore."""

    generation: int = 0
    head: int = 0


class RestoreDetector:
    def __init__(self, db: Database) -> None:
        self.mark = LogMark()  # the highest that is known to have been committed
        self.identity: str | None = None
        self._db = db
        self._generation = 0  # as of the last `check_database`

    def record_head(self, head: int) -> None:
        """Record a position that was committed in the transaction of `check_database`."""
        self.mark = max(self.mark, LogMark(self._generation, head))

    async def refresh(self) -> None:
        """Advance `mark`, or record a restore."""
        if (await self._read_state(self._db))["evidence"]:
            async with self._db.transaction() as tx:
                await lock_log(tx)
                await self.check_database(tx)

    async def check_database(self, tx: Transaction) -> bool:
        """Record a restore if there is one, and return whether work is held. Lock the log first."""
        state = await self._read_state(tx)
        self._generation = state["generation"]
        if state["evidence"]:
            self._generation = await _record_restore(tx, state["evidence"], self.mark)
        return bool(state["is_held"] or state["evidence"])

    async def _read_state(self, db: Queries) -> Row:
        mark = self.mark  # read first, so that the database cannot legitimately be behind it
        [state] = await db.all(_READ_STATE)
        current = LogMark(state["generation"], state["head"])
        self.identity, self.mark = state["identity"], max(self.mark, current)
        if state["is_copy"]:
            return state | {"evidence": Evidence.DUMP}
        return state | {"evidence": Evidence.LOG_WENT_BACKWARD if current < mark else None}


async def _record_restore(tx: Transaction, evidence: Evidence, mark: LogMark) -> int:
    """Begin a hold, unless there is one. Return the new generation, which exceeds every mark's."""
    generation: int = await tx.value(
        """
        UPDATE installation SET
            table_oid = tableoid::bigint, written_xid = pg_current_xact_id()::xid::text,
            generation = greatest(%(seen)s + 1, date_part('epoch', now())::bigint)
        RETURNING generation
        """,
        seen=mark.generation,
    )
    restore = await tx.one(
        f"""
        INSERT INTO restores (evidence, last_activity_at)
        SELECT %(evidence)s, routed_at FROM log WHERE NOT {IS_HELD}
        RETURNING id AS restore_id, evidence, last_activity_at
        """,
        evidence=evidence,
    )
    if restore:
        log.warning("the database was restored, so turns wait for `wakeline recover`")
        await emit_event(tx, "database.restored", restore["restore_id"], restore)
    return generation
