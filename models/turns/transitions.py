"""State transitions of a locked turn, with their effects on its journal and its conversation."""

from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from wakeline.core.database import Transaction
from wakeline.models.events.log import emit_event
from wakeline.models.spec.system_events import SystemEventType
from wakeline.models.tables.turn_states import (
    FINISHED_TURN_STATES,
    TURN_TRANSITIONS,
    Safety,
    TurnState,
)
from wakeline.models.turns import write_history
from wakeline.models.turns.journal import load_steps
from wakeline.models.turns.locking import LockedTurn
from wakeline.models.turns.scheduler import reschedule_conversations
from wakeline.providers import json_codec

MAX_CRASH_COUNT = 5
MAX_REASON_LENGTH = 2000


class IllegalTransitionError(Exception):
    """`TURN_TRANSITIONS` does not permit a requested state change, which is a bug in the caller."""


@dataclass
class _UnknownWrite:
    tool: str
    arguments: bytes
    safety: Safety


async def transition_turn(
    tx: Transaction,
    turn: LockedTurn,
    state: TurnState,
    reason: str | None = None,
    *,
    output: Any = None,
    has_unconfirmed_write: bool = False,
    delay: timedelta = timedelta(0),
    active_seconds: float = 0,
) -> TurnState:
    """Put `turn` in `state`, emit its event, and reschedule its conversation.

    Return the resulting state. It is `cancelled` instead if a stop is pending, and `uncertain` if
    the turn would end with a write in doubt.
    """
    if turn.stop_reason and state in (TurnState.QUEUED, TurnState.WAITING):
        state, reason = TurnState.CANCELLED, turn.stop_reason
    is_aborted = state in (TurnState.UNCERTAIN, TurnState.FAILED, TurnState.CANCELLED)
    write = await _mark_inflight_write_unknown(tx, turn) if is_aborted else None
    if write and state is not TurnState.UNCERTAIN and not _is_poison_call(turn, write):
        state, reason = TurnState.UNCERTAIN, f"{reason} It is not known if {write.tool} happened."
    if state not in TURN_TRANSITIONS[turn.state]:
        raise IllegalTransitionError(f"Turn {turn.id} cannot go from {turn.state} to {state}.")

    is_finished = state in FINISHED_TURN_STATES
    # A first attempt that completes has left no unsent call.
    if is_finished and (state is not TurnState.COMPLETED or turn.attempt > 1):
        await _delete_unsent_calls(tx, turn)
    if is_finished and state is not TurnState.COMPLETED:
        steps = await load_steps(tx, turn.id, turn.run)
        has_unconfirmed_write = write_history.has_unconfirmed_write(steps)
    reason = reason and json_codec.sanitize_text(reason[:MAX_REASON_LENGTH])
    await tx.run(
        """
        UPDATE turns SET
            state = %(state)s, reason = %(reason)s, output = %(output)s, lease_until = NULL,
            has_unconfirmed_write = %(has_unconfirmed_write)s, not_before = now() + %(delay)s,
            active_seconds = active_seconds + %(active_seconds)s,
            failing_server = CASE WHEN %(state)s = 'queued' THEN failing_server END,
            stop_reason = CASE WHEN NOT %(is_finished)s THEN stop_reason END,
            finished_at = CASE WHEN %(is_finished)s THEN clock_timestamp() END
        WHERE id = %(id)s
        """,
        id=turn.id,
        state=state,
        reason=reason,
        output=json_codec.dump(output) if state is TurnState.COMPLETED else None,
        has_unconfirmed_write=has_unconfirmed_write,
        delay=delay,
        active_seconds=float(active_seconds),
        is_finished=is_finished,
    )
    turn.state = state
    if state is TurnState.COMPLETED:
        usage = {"input_tokens": turn.input_tokens, "output_tokens": turn.output_tokens}
        await emit_turn_event(tx, turn, "turn.completed", output=output, **usage, cost=turn.cost)
    elif state is TurnState.FAILED:
        await emit_turn_event(tx, turn, "turn.failed", reason=reason)
    elif state is TurnState.UNCERTAIN:
        call = {"tool": write.tool, "arguments": json_codec.parse(write.arguments)} if write else {}
        await emit_turn_event(tx, turn, "turn.uncertain", reason=reason, **call)
    await reschedule_conversations(tx, [turn.conversation_id])
    return state


async def emit_turn_event(
    tx: Transaction, turn: LockedTurn, event_type: SystemEventType, **details: Any
) -> None:
    body = {
        "turn_id": turn.id,
        "trigger": turn.trigger,
        "agent": turn.agent,
        "source": turn.source,
        "conversation": turn.conversation,
        "conversation_id": turn.conversation_id,
    }
    await emit_event(
        tx,
        event_type,
        turn.id,
        body | details,
        origin=turn.source,
        conversation=turn.conversation,
        hops=turn.hops + 1,
    )


async def stop_turn(tx: Transaction, turn: LockedTurn, reason: str) -> None:
    """Cancel `turn`. If it has a call in flight, it is cancelled once that call has returned."""
    await tx.run(
        "UPDATE turns SET stop_reason = %(reason)s WHERE id = %(id)s", id=turn.id, reason=reason
    )
    has_call_in_flight = turn.state is TurnState.RUNNING and await tx.value(
        "SELECT true FROM steps WHERE turn_id = %(id)s AND run = %(run)s AND state = 'sent'",
        id=turn.id,
        run=turn.run,
    )
    if not has_call_in_flight:
        await transition_turn(tx, turn, TurnState.CANCELLED, reason)


async def begin_next_run(tx: Transaction, turn: LockedTurn) -> None:
    """Abandon the current journal. The next run has a new one, and new idempotency keys."""
    await _delete_unsent_calls(tx, turn)
    await tx.run(
        """
        WITH abandoned AS (
            UPDATE steps SET fingerprint = NULL WHERE turn_id = %(id)s AND settled_at IS NULL
        )
        UPDATE turns SET run = run + 1, snapshot_digest = NULL, prompt = NULL, agent_version = NULL,
                         started_at = NULL, withheld = NULL, journal_bytes = 0
        WHERE id = %(id)s
        """,
        id=turn.id,
    )


def _is_poison_call(turn: LockedTurn, write: _UnknownWrite) -> bool:
    """A repeatable call that crashes every worker is the only one in doubt that can fail a turn."""
    return turn.crash_count >= MAX_CRASH_COUNT and write.safety != Safety.UNSAFE


async def _mark_inflight_write_unknown(tx: Transaction, turn: LockedTurn) -> _UnknownWrite | None:
    row = await tx.one(
        """
        UPDATE steps SET state = 'unknown'
        WHERE turn_id = %(id)s AND run = %(run)s AND state IN ('sent', 'unknown')
          AND safety <> 'read_only'
        RETURNING tool, arguments, safety
        """,
        id=turn.id,
        run=turn.run,
    )
    return _UnknownWrite(**row) if row else None


async def _delete_unsent_calls(tx: Transaction, turn: LockedTurn) -> None:
    """Later turns must not see these calls as pending. A retry requests approval again."""
    await tx.run(
        """
        WITH deleted AS (
            DELETE FROM steps WHERE turn_id = %(id)s AND state IN ('waiting', 'ready')
        )
        UPDATE approvals SET state = 'cancelled', decided_at = now()
        WHERE turn_id = %(id)s AND state = 'pending'
        """,
        id=turn.id,
    )
