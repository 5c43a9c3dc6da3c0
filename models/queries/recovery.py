"""The work that may already have been acted on between a backup and its restore."""

from datetime import datetime
from uuid import UUID

from pydantic import BaseModel, Field

from wakeline.core.database import Queries
from wakeline.core.principal import Principal
from wakeline.models.restores.detection import Evidence
from wakeline.models.restores.witness import LostAction
from wakeline.models.services import Services
from wakeline.models.tables.turn_states import TurnState

MAX_LISTED_ITEMS = 1000

# The report lists these events, and a cancel sets exactly these aside.
IS_EVENT_AT_RISK = "position IS NULL AND state = 'pending' AND type <> 'database.restored'"

_UNROUTED_EVENTS = f"""
SELECT id, source, conversation, external_id, received_at FROM events WHERE {IS_EVENT_AT_RISK}
"""

_UNFINISHED_TURNS = """
SELECT id, agent, source, conversation, state, stop_reason, position, first_event.*
FROM turns t, LATERAL (
    SELECT external_id, received_at FROM events WHERE id = (
        SELECT event_id FROM trigger_matches WHERE turn_id = t.id ORDER BY position LIMIT 1)
) first_event
WHERE state IN ('queued', 'running', 'waiting', 'uncertain')
"""


class Restore(BaseModel):
    id: UUID
    evidence: Evidence
    last_activity_at: datetime | None = Field(
        description="When the restored copy last routed an event. What followed is lost."
    )
    detected_at: datetime


class ItemAtRisk(BaseModel):
    id: UUID
    source: str
    conversation: str | None
    external_id: str = Field(description="The sender's id of the event, or of a turn's first.")
    received_at: datetime
    in_backup: bool = Field(description="If false, it arrived since, and may be a resent event.")


class TurnAtRisk(ItemAtRisk):
    agent: str
    state: TurnState


class RecoveryReport(BaseModel):
    restore: Restore | None = Field(None, description="Null if no work is held.")
    listed_at: datetime
    turn_count: int = 0
    turns: list[TurnAtRisk] = Field([], description="The oldest 1,000 unfinished turns.")
    event_count: int = 0
    events: list[ItemAtRisk] = Field([], description="The oldest 1,000 unrouted events.")
    lost_actions: list[LostAction] = Field(
        [],
        description="Erasures, revocations, rotations and removals to repeat. They are read from "
        "Redis, so the list is incomplete if that was emptied too.",
    )


async def get_recovery_report(services: Services, principal: Principal) -> RecoveryReport:
    principal.require_all_sources()
    await services.witness.synchronize()
    db, listed_at = services.db, await services.db.value("SELECT now()")
    if (restore := await find_open_restore(db)) is None:
        return RecoveryReport(listed_at=listed_at)
    turns, events = [
        await db.all(
            f"""
            SELECT item.*, received_at < %(detected_at)s AS in_backup, count(*) OVER () AS total
            FROM ({items}) item ORDER BY received_at, id LIMIT {MAX_LISTED_ITEMS}
            """,
            detected_at=restore.detected_at,
        )
        for items in (
            _UNFINISHED_TURNS,
            _UNROUTED_EVENTS,
        )
    ]
    return RecoveryReport(
        restore=restore,
        listed_at=listed_at,
        turn_count=turns[0]["total"] if turns else 0,
        turns=[TurnAtRisk(**row) for row in turns],
        event_count=events[0]["total"] if events else 0,
        events=[ItemAtRisk(**row) for row in events],
        lost_actions=await services.witness.list_lost_actions(restore.last_activity_at),
    )


async def find_open_restore(db: Queries) -> Restore | None:
    row = await db.one(
        """
        SELECT id, evidence, last_activity_at, detected_at FROM restores
        WHERE recovered_at IS NULL
        """
    )
    return Restore(**row) if row else None


async def list_cancellable_turns(db: Queries, received_before: datetime) -> list[UUID]:
    """Return up to `MAX_LISTED_ITEMS` ids. Only `resolve` ends an uncertain turn."""
    return await db.column(
        f"""
        SELECT id FROM ({_UNFINISHED_TURNS}) item
        WHERE received_at < %(received_before)s AND state <> 'uncertain' AND stop_reason IS NULL
        ORDER BY position LIMIT {MAX_LISTED_ITEMS}
        """,
        received_before=received_before,
    )
