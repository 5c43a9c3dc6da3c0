"""Changing which events a running turn has: merging a newer turn into it, or splitting it."""

from datetime import timedelta

from wakeline.core.database import Transaction
from wakeline.models.turns.enqueue import MAX_EVENT_MEMORY_BYTES
from wakeline.models.turns.locking import LockedTurn
from wakeline.models.turns.transitions import begin_next_run


async def merge_next_turn(tx: Transaction, turn: LockedTurn) -> timedelta | None:
    """If the conversation's next turn continues the burst, move its events into `turn`.

    Return the remaining debounce of those events, or None if nothing was merged.
    """
    newer = await tx.one(
        """
        SELECT id, grouping_key, event_count, hops, attempt, not_before - now() AS debounce,
               event_memory_bytes + (SELECT event_memory_bytes FROM turns WHERE id = %(id)s)
                   AS total_memory_bytes
        FROM turns WHERE conversation_id = %(conversation_id)s AND state = 'queued'
        ORDER BY position, id LIMIT 1
        """,
        id=turn.id,
        conversation_id=turn.conversation_id,
    )
    if (
        newer is None
        or newer["attempt"] > 0
        or newer["grouping_key"] != turn.grouping_key
        or newer["event_count"] + turn.event_count > turn.batch
        or newer["total_memory_bytes"] > MAX_EVENT_MEMORY_BYTES
    ):
        return None
    await tx.run(
        """
        WITH moved AS (UPDATE trigger_matches SET turn_id = %(target_id)s WHERE turn_id = %(id)s)
        UPDATE turns SET event_count = event_count + %(event_count)s,
            hops = greatest(hops, %(hops)s), restarts_left = restarts_left - 1,
            event_memory_bytes = %(total_memory_bytes)s
        WHERE id = %(target_id)s
        """,
        target_id=turn.id,
        **newer,
    )
    await tx.run("DELETE FROM turns WHERE id = %(id)s", id=newer["id"])
    await begin_next_run(tx, turn)
    debounce: timedelta = newer["debounce"]
    return debounce


async def split_turn(tx: Transaction, turn: LockedTurn) -> None:
    """Move the later half of the events of `turn` to a new turn, and restart it on the rest.

    Neither turn may restart on a newer event, which would merge the halves again.
    """
    await tx.run(
        """
        WITH later AS (
            SELECT event_id, position FROM trigger_matches WHERE turn_id = %(id)s
            ORDER BY position OFFSET %(kept_count)s
        ), created AS (
            INSERT INTO turns (
                conversation_id, agent, source, conversation, trigger, grouping_key, trigger_bind,
                batch, hops, created_at, event_memory_bytes, position, event_count)
            SELECT conversation_id, agent, source, conversation, trigger, grouping_key,
                   trigger_bind, batch, hops, created_at, event_memory_bytes,
                   (SELECT min(position) FROM later), (SELECT count(*) FROM later)
            FROM turns WHERE id = %(id)s RETURNING id
        ), moved AS (
            UPDATE trigger_matches SET turn_id = (SELECT id FROM created)
            WHERE turn_id = %(id)s AND event_id IN (SELECT event_id FROM later)
        )
        UPDATE turns SET event_count = %(kept_count)s, restarts_left = 0 WHERE id = %(id)s
        """,
        id=turn.id,
        kept_count=turn.event_count // 2,
    )
    await begin_next_run(tx, turn)
