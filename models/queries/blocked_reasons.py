"""Why a queued turn has not started."""

from enum import StrEnum
from uuid import UUID

from wakeline.core.database import Queries
from wakeline.models.health.problems import ProblemCode
from wakeline.models.restores.detection import IS_HELD
from wakeline.models.stats.worker_heartbeats import IS_LIVE
from wakeline.models.turns.scheduler import TODAY


class BlockedReason(StrEnum):
    RESTORE = "restore"
    PAUSE = "pause"
    TAKEOVER = "takeover"
    AGENT_PAUSE = "agent_pause"
    NO_WORKER = "no_worker"
    OUTAGE = "outage"
    BUDGET = "budget"
    EARLIER_TURN = "earlier_turn"


# Limited principals read these too, so they contain no agent data.
BLOCKED_DESCRIPTIONS = {
    BlockedReason.RESTORE: ProblemCode.DATABASE_RESTORED.summary,
    BlockedReason.PAUSE: "The conversation is paused. The turn starts when it is resumed.",
    BlockedReason.TAKEOVER: (
        "An operator has taken the conversation over. The turn starts when the takeover ends."
    ),
    BlockedReason.AGENT_PAUSE: "The agent is paused. The turn starts when it is resumed.",
    BlockedReason.NO_WORKER: "No worker is running. Start one with `wakeline worker`.",
    BlockedReason.OUTAGE: "The agent is failing, and is retried after a backoff.",
    BlockedReason.BUDGET: (
        "The agent has reached its `daily_tokens` today. Raise the limit, or wait for 00:00 UTC."
    ),
    BlockedReason.EARLIER_TURN: "An earlier turn of the conversation must run first.",
}


async def get_blocked_reason(
    db: Queries, turn_id: UUID, daily_tokens: int | None
) -> BlockedReason | None:
    """Return None if the turn waits only for its `not_before` time or for worker capacity."""
    reason: str | None = await db.value(
        f"""
        SELECT CASE
            WHEN {IS_HELD} THEN 'restore'
            WHEN c.paused THEN 'pause'
            WHEN c.taken_over_until > now() THEN 'takeover'
            WHEN a.paused THEN 'agent_pause'
            WHEN NOT EXISTS (SELECT FROM workers WHERE {IS_LIVE}) THEN 'no_worker'
            WHEN a.backoff_until > now() THEN 'outage'
            WHEN a.day = {TODAY} AND a.tokens >= %(daily_tokens)s::bigint THEN 'budget'
            WHEN c.next_turn_id IS DISTINCT FROM t.id THEN 'earlier_turn' END
        FROM turns t JOIN conversations c ON c.id = conversation_id
        LEFT JOIN agents a ON a.name = t.agent
        WHERE t.id = %(id)s AND state = 'queued'
        """,
        id=turn_id,
        daily_tokens=daily_tokens,
    )
    return BlockedReason(reason) if reason else None
