"""Start and finish turn attempts, and apply the resulting state transition."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from datetime import timedelta
from uuid import UUID

from wakeline.core.backoff import compute_backoff_seconds
from wakeline.core.database import Database, Queries, Transaction
from wakeline.core.leases import LeaseLostError
from wakeline.models.events.log import EVENT_COLUMNS, Event
from wakeline.models.spec.fields import Quota
from wakeline.models.tables.turn_states import StepState, TurnState
from wakeline.models.turns import agent_state
from wakeline.models.turns.approvals import request_approval
from wakeline.models.turns.batches import merge_next_turn, split_turn
from wakeline.models.turns.conversations import set_conversation_paused
from wakeline.models.turns.endings import (
    AgentOutageError,
    ApprovalNeededError,
    AttemptEndedError,
    BatchTooLargeError,
    Completed,
    DependencyUnavailableError,
    Ending,
    LoopDetectedError,
    RequeueError,
    SupersededError,
    TurnFailedError,
)
from wakeline.models.turns.journal import load_steps
from wakeline.models.turns.locking import LockedTurn, lock_turn
from wakeline.models.turns.scheduler import OWNED_BY_ATTEMPT, Attempt
from wakeline.models.turns.transitions import transition_turn
from wakeline.providers import json_codec

MAX_STALL_DURATION = timedelta(hours=24)
# It exceeds the agent's maximum, so other turns are claimed before one that fails repeatedly.
_MAX_TURN_BACKOFF_SECONDS = 60


async def load_turn_events(db: Queries, attempt: Attempt) -> list[Event]:
    rows = await db.all(
        f"""
        SELECT {EVENT_COLUMNS} FROM events e
        WHERE id = ANY(ARRAY(SELECT event_id FROM trigger_matches WHERE turn_id = %(id)s))
        ORDER BY position
        """,
        id=attempt.id,
    )
    return [Event(**row) for row in rows]


# In a loop, turns and events alternate. If no turn started between the previous turn's event and
# this turn's, both were already waiting, so this turn is backlog: it is neither counted nor paused.
_BEGIN_RUN = f"""
WITH classified AS (
    SELECT EXISTS (
        SELECT FROM (
            SELECT first_event_at FROM turns
            WHERE conversation_id = %(conversation_id)s AND id <> %(id)s AND started_at IS NOT NULL
            ORDER BY started_at DESC LIMIT 1
        ) previous
        WHERE first_event_at IS NOT NULL AND NOT EXISTS (
            SELECT FROM turns WHERE conversation_id = %(conversation_id)s
            AND started_at BETWEEN previous.first_event_at AND %(first_event_at)s)
    ) AS is_backlog
), exceeded AS (
    SELECT ordinal FROM conversations c, unnest(%(limits)s::int[], %(periods)s::interval[])
        WITH ORDINALITY AS quota (max_count, duration, ordinal)
    WHERE c.id = %(conversation_id)s AND NOT (TABLE classified) AND max_count <= (
        SELECT count(*) FROM turns WHERE conversation_id = c.id AND id <> %(id)s
        AND started_at > greatest(now() - duration, c.resumed_at) AND NOT is_backlog)
), started AS (
    UPDATE turns SET
        agent_version = %(agent_version)s, snapshot_digest = %(snapshot_digest)s,
        prompt = %(prompt)b, journal_bytes = octet_length(%(prompt)b::bytea),
        started_at = clock_timestamp(), first_event_at = %(first_event_at)s,
        is_backlog = (TABLE classified),
        -- Two feeds can give distinct events one id, and their turns must not share keys.
        key_namespace = CASE WHEN NOT EXISTS (
            SELECT FROM events WHERE external_id = %(external_id)s
            AND (source = %(event_source)s AND id < %(event_id)s) IS TRUE
        ) THEN %(key_namespace)s::uuid END
    WHERE {OWNED_BY_ATTEMPT} AND NOT EXISTS (SELECT FROM exceeded)
    RETURNING started_at, key_namespace
)
SELECT started.*, (SELECT min(ordinal) FROM exceeded) AS exceeded
FROM (SELECT) AS one_row LEFT JOIN started ON true
"""


async def begin_run(
    db: Queries,
    attempt: Attempt,
    first_event: Event,
    *,
    key_namespace: UUID | None,
    agent_version: str,
    snapshot_digest: str,
    prompt: bytes,
    turn_limits: Sequence[Quota],
) -> None:
    """Record the agent snapshot, the prompt and the key namespace of the turn's current run.

    Raise `LoopDetectedError`, and record nothing, if the conversation exceeds one of `turn_limits`.
    """
    [row] = await db.all(
        _BEGIN_RUN,
        id=attempt.id,
        attempt=attempt.attempt,
        conversation_id=attempt.conversation_id,
        agent_version=agent_version,
        snapshot_digest=snapshot_digest,
        prompt=prompt,
        first_event_at=first_event.received_at,
        event_id=first_event.id,
        event_source=first_event.source,
        external_id=first_event.external_id,
        key_namespace=key_namespace,
        limits=[quota.limit for quota in turn_limits],
        periods=[quota.period for quota in turn_limits],
    )
    if row["exceeded"]:
        raise LoopDetectedError(
            f"The conversation exceeded {turn_limits[row['exceeded'] - 1]} turns, which looks like "
            "a loop. Resume it, or raise the agent's turn_limits."
        )
    if not row["started_at"]:
        raise LeaseLostError
    attempt.snapshot_digest, attempt.prompt = snapshot_digest, prompt
    attempt.started_at, attempt.key_namespace = row["started_at"], row["key_namespace"]


async def save_withheld_tools(db: Queries, attempt: Attempt, reasons: Sequence[str]) -> None:
    await db.run(
        f"UPDATE turns SET withheld = %(reasons)s WHERE {OWNED_BY_ATTEMPT}",
        id=attempt.id,
        attempt=attempt.attempt,
        reasons=[json_codec.sanitize_text(reason) for reason in reasons],
    )


async def restart_if_superseded(db: Database, attempt: Attempt) -> None:
    """If a newer event continues the turn's burst, requeue the turn and raise `SupersededError`."""
    superseded = SupersededError("A newer message arrived, so it starts over.")
    async with _lock_owned_turn(db, attempt) as (tx, turn):
        if (debounce := await merge_next_turn(tx, turn)) is None:
            return
        await transition_turn(tx, turn, TurnState.QUEUED, superseded.reason, delay=debounce)
    raise superseded


async def requeue_unless_writing(db: Database, attempt: Attempt, reason: str) -> bool:
    """End an attempt from outside its task, unless that would make a write's outcome unknown."""
    with suppress(LeaseLostError):
        async with _lock_owned_turn(db, attempt) as (tx, turn):
            steps = await load_steps(tx, turn.id, turn.run)
            if not any(step.is_write and step.state is StepState.SENT for step in steps.values()):
                await transition_turn(tx, turn, TurnState.QUEUED, reason)
                return True
    return False


async def release_turn(
    db: Database, attempt: Attempt, ending: Ending, active_seconds: float
) -> timedelta:
    """End the attempt as `ending` says. Return the delay until a requeued turn is due."""
    if isinstance(ending, SupersededError):
        return timedelta(0)
    async with _lock_owned_turn(db, attempt) as (tx, turn):
        if isinstance(ending, DependencyUnavailableError):
            return await _requeue_with_backoff(tx, attempt, turn, ending)
        if not isinstance(ending, Completed):
            return await _end_incomplete_attempt(tx, turn, ending, active_seconds)
        await transition_turn(
            tx,
            turn,
            TurnState.COMPLETED,
            output=ending.output,
            has_unconfirmed_write=ending.has_unconfirmed_write,
            active_seconds=active_seconds,
        )
        return timedelta(0)


async def _end_incomplete_attempt(
    tx: Transaction, turn: LockedTurn, ending: AttemptEndedError, active_seconds: float
) -> timedelta:
    match ending:
        case LoopDetectedError():
            await set_conversation_paused(tx, turn.conversation_id, ending.reason, turn.hops)
        case BatchTooLargeError():
            await split_turn(tx, turn)
        case TurnFailedError(discard_replies=True):
            await _discard_trailing_replies(tx, turn)
    delay = ending.delay if isinstance(ending, RequeueError) else timedelta(0)
    state = await transition_turn(
        tx, turn, ending.next_state, ending.reason, delay=delay, active_seconds=active_seconds
    )
    if isinstance(ending, ApprovalNeededError) and state is TurnState.WAITING:
        await request_approval(tx, turn, ending)
    return delay


async def _requeue_with_backoff(
    tx: Transaction, attempt: Attempt, turn: LockedTurn, error: DependencyUnavailableError
) -> timedelta:
    if turn.stalled_for and turn.stalled_for > MAX_STALL_DURATION:
        reason = f"It made no progress for 24 h. {error.reason}"
        await transition_turn(tx, turn, TurnState.FAILED, reason)
        return timedelta(0)
    is_lasting = agent_state.is_lasting_failure(attempt.retry_count + 1, error.delay)
    await tx.run(
        """
        UPDATE turns SET
            retry_count = retry_count + 1, stalled_since = coalesce(stalled_since, now()),
            failing_server = CASE
                WHEN %(is_lasting)s OR failing_server = %(server)s THEN %(server)s::text END
        WHERE id = %(id)s
        """,
        id=turn.id,
        is_lasting=is_lasting,
        server=error.server,
    )
    backoff_seconds = compute_backoff_seconds(attempt.retry_count, _MAX_TURN_BACKOFF_SECONDS)
    backoff, requested = timedelta(seconds=backoff_seconds), min(error.delay, MAX_STALL_DURATION)
    delay, alert = max(backoff, requested), error.alert or error.reason
    if isinstance(error, AgentOutageError):
        await _reset_start_if_journal_empty(tx, turn)
        # The requested delay is stored on the agent, so that resuming it releases all its turns.
        await transition_turn(tx, turn, TurnState.QUEUED, error.reason, delay=backoff)
        await agent_state.back_off_agent(tx, turn, error.reason, requested)
    else:
        await transition_turn(tx, turn, TurnState.QUEUED, error.reason, delay=delay)
        if is_lasting:
            await agent_state.emit_hourly_alert(tx, turn, "agent", turn.agent, alert, delay)
    if is_lasting and error.server:
        await agent_state.emit_hourly_alert(tx, turn, "server", error.server, alert, delay)
    return delay


async def _discard_trailing_replies(tx: Transaction, turn: LockedTurn) -> None:
    """Mark the model replies after the last tool call, so that a retry makes a new request."""
    await tx.run(
        """
        UPDATE steps SET state = 'discarded'
        WHERE turn_id = %(id)s AND run = %(run)s AND request > (
            SELECT coalesce(max(request), 0) FROM steps
            WHERE turn_id = %(id)s AND run = %(run)s AND tool IS NOT NULL)
        """,
        id=turn.id,
        run=turn.run,
    )


async def _reset_start_if_journal_empty(tx: Transaction, turn: LockedTurn) -> None:
    """Let a turn with no steps start again on the current config, which may end the outage."""
    await tx.run(
        """
        UPDATE turns SET snapshot_digest = NULL, prompt = NULL, started_at = NULL, withheld = NULL
        WHERE id = %(id)s AND NOT EXISTS (SELECT FROM steps WHERE turn_id = %(id)s)
        """,
        id=turn.id,
    )


@asynccontextmanager
async def _lock_owned_turn(
    db: Database, attempt: Attempt
) -> AsyncIterator[tuple[Transaction, LockedTurn]]:
    async with db.transaction() as tx:
        turn = await lock_turn(tx, attempt.id)
        if not turn or turn.state is not TurnState.RUNNING or turn.attempt != attempt.attempt:
            raise LeaseLostError
        yield tx, turn
