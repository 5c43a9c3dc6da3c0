"""Maintenance tasks for turns that no worker would otherwise finish."""

from datetime import timedelta

from wakeline.core.database import Database
from wakeline.models.tables.turn_states import TurnState
from wakeline.models.turns.locking import lock_turn
from wakeline.models.turns.transitions import MAX_CRASH_COUNT, transition_turn

# No lease can be renewed during a restart, a failover or a partition, and no sweep runs either. So
# after a gap between sweeps that is long enough to expire a lease, live workers get time to renew.
_FIND_EXPIRED_TURNS = """
WITH sweep AS (
    UPDATE lease_sweep SET swept_at = clock_timestamp(), resumed_at = CASE
        WHEN swept_at < clock_timestamp() - %(min_gap)s THEN clock_timestamp() ELSE resumed_at END
    RETURNING resumed_at
)
SELECT id FROM turns WHERE state = 'running' AND lease_until < now() AND now() > greatest(
    pg_postmaster_start_time() + interval '5s', (SELECT resumed_at FROM sweep) + %(grace_period)s)
LIMIT 1000
"""


async def recover_expired_turns(db: Database, lease_seconds: float) -> int:
    """Requeue up to 1,000 running turns whose lease has expired. Return how many were found."""
    turn_ids = await db.column(
        _FIND_EXPIRED_TURNS,
        min_gap=timedelta(seconds=max(lease_seconds / 2, 2)),
        grace_period=timedelta(seconds=max(lease_seconds * 2 / 3, 4)),
    )
    for turn_id in turn_ids:
        async with db.transaction() as tx:
            turn = await lock_turn(tx, turn_id)
            if not turn or not turn.is_lease_expired:
                continue
            turn.crash_count += 1
            await tx.run(
                "UPDATE turns SET crash_count = crash_count + 1 WHERE id = %(id)s", id=turn_id
            )
            if turn.crash_count < MAX_CRASH_COUNT:
                state, reason = TurnState.QUEUED, "Its worker stopped, so it will resume."
            else:
                state = TurnState.FAILED
                reason = (
                    f"Its worker died {MAX_CRASH_COUNT} times with no progress. "
                    "Check whether the last step crashes the process, then retry."
                )
            await transition_turn(tx, turn, state, reason)
    return len(turn_ids)


async def fail_orphaned_turns(db: Database) -> int:
    """Fail up to 1,000 due turns whose agent was removed. Return how many were found."""
    turn_ids = await db.column(
        """
        SELECT next_turn_id FROM config JOIN conversations ON agent = name
        WHERE kind = 'agents' AND sealed IS NULL AND due_at <= now() LIMIT 1000
        """
    )
    for turn_id in turn_ids:
        async with db.transaction() as tx:
            if (turn := await lock_turn(tx, turn_id)) and turn.state is TurnState.QUEUED:
                reason = f"The agent {turn.agent} was removed. Add it again, then retry."
                await transition_turn(tx, turn, TurnState.FAILED, reason)
    return len(turn_ids)
