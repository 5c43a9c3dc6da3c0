"""Choosing the next turn of each conversation, and the lease under which an attempt runs it.

A conversation's row names its next turn and when that is due. Every transaction that changes a
turn's state locks that row, and ends with `reschedule_conversations`. A claim therefore never
searches for a turn, and cannot skip a conversation's first turn for its second.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from wakeline.core.database import Transaction
from wakeline.core.leases import LeasedTable

# A turn that has crashed this often may be the cause, so a worker runs few of them at a time.
ISOLATION_CRASH_COUNT = 3

# This ignores paused and backed-off agents: a wake-up for one costs one empty claim.
HAS_DUE_TURNS = "EXISTS (SELECT FROM conversations WHERE due_at <= now())"

TODAY = "(now() AT TIME ZONE 'UTC')::date"
CONFIG_VERSION = "(SELECT coalesce(max(version), -1) FROM config) AS config_version"

TURN_LEASES = LeasedTable("turns", "id", "uuid", "attempt", "state = 'running'")
OWNED_BY_ATTEMPT = TURN_LEASES.owned_condition


@dataclass
class Attempt:
    """One claim of a turn. `attempt` is the fencing token of every write that it makes."""

    id: UUID
    attempt: int
    run: int
    conversation_id: UUID
    agent: str
    source: str
    conversation: str
    trigger: str
    trigger_bind: bytes
    snapshot_digest: str | None
    prompt: bytes | None
    started_at: datetime | None
    restarts_left: int
    crash_count: int
    retry_count: int
    active_seconds: float
    key_namespace: UUID | None  # of this run's idempotency keys. If None, they derive from `id`
    config_version: int  # the highest that a statement of this attempt has read

    @property
    def scope(self) -> tuple[str, str, str]:
        return self.agent, self.trigger, self.source

    @property
    def requires_isolation(self) -> bool:
        return self.crash_count >= ISOLATION_CRASH_COUNT


async def reschedule_conversations(tx: Transaction, conversation_ids: Sequence[UUID]) -> set[float]:
    """Point each locked conversation at its next turn. Return the seconds until those are due."""
    # A turn is due from when it reaches the head, so that one long backlog cannot starve others.
    delays = await tx.column(
        f"""
        UPDATE conversations c SET (next_turn_id, due_at, requires_isolation) = (
            SELECT id, due_at, (crash_count >= {ISOLATION_CRASH_COUNT}) IS TRUE
            FROM (SELECT) AS one_row LEFT JOIN (
                SELECT id, crash_count, greatest(
                    not_before, c.taken_over_until,
                    least(now(), CASE WHEN id = c.next_turn_id THEN c.due_at END)) AS due_at
                FROM turns
                WHERE conversation_id = c.id AND state = 'queued' AND NOT c.paused AND NOT EXISTS (
                    SELECT FROM turns WHERE conversation_id = c.id AND state = 'running')
                ORDER BY position, id LIMIT 1
            ) head ON true)
        WHERE id = ANY(%(ids)b::uuid[])
        RETURNING date_part('epoch', due_at - now())
        """,
        ids=list(conversation_ids),
    )
    return {max(delay, 0) for delay in delays if delay is not None}
