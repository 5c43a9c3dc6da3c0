"""A turn's journal: each model reply and tool call, written under the attempt's lease.

Every write is idempotent, so it can be repeated if the connection breaks during the commit.
"""

from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple
from uuid import UUID

from wakeline.core.database import DURABLE_COMMIT, Queries
from wakeline.core.leases import LeaseLostError
from wakeline.models.db.ids import hash_parts
from wakeline.models.restores.detection import IS_HELD
from wakeline.models.tables.turn_states import (
    IN_DOUBT_STEP_STATES,
    SETTLED_STEP_STATES,
    Safety,
    StepState,
)
from wakeline.models.turns.scheduler import CONFIG_VERSION, OWNED_BY_ATTEMPT, TODAY, Attempt
from wakeline.providers import json_codec


class StepIndex(NamedTuple):
    request: int
    call: int = 0  # 0 is the model's reply, and its tool calls count from 1


@dataclass
class Step:
    request: int
    call: int
    state: StepState
    tool: str | None = None
    safety: Safety | None = None
    arguments: bytes | None = None
    approved: bool = False
    send_count: int = 0
    result: bytes | None = None
    rich_result: bytes | None = None  # `result` with its attachments, if it has any
    is_executing: bool = False  # a thread still runs the call, past its timeout

    def __post_init__(self) -> None:
        self.state = StepState(self.state)
        self.safety = self.safety and Safety(self.safety)

    @cached_property
    def parsed_arguments(self) -> Any:
        return json_codec.parse(self.arguments or b"{}")

    @property
    def index(self) -> StepIndex:
        return StepIndex(self.request, self.call)

    @property
    def size_bytes(self) -> int:
        return sum(len(data or b"") for data in (self.arguments, self.result, self.rich_result))

    @property
    def is_write(self) -> bool:
        return self.tool is not None and self.safety is not Safety.READ_ONLY

    @property
    def is_settled(self) -> bool:
        return self.state in SETTLED_STEP_STATES

    @property
    def is_in_doubt(self) -> bool:
        return self.state in IN_DOUBT_STEP_STATES


class ReusedKey(NamedTuple):
    """An idempotency key that has been sent before."""

    first_use: StepIndex
    window: timedelta  # how long the server remembers a key


@dataclass
class Usage:
    input_tokens: int = 0
    output_tokens: int = 0
    cost: Decimal | None = None


@dataclass
class JournalWriteResult:
    """The conditions, read by a journal write, that forbid the turn's next step."""

    stop_reason: str | None
    paused: bool
    has_duplicate_call: bool = False  # another turn has an equal call whose result this one lacks
    is_key_expired: bool = False


_IS_PAUSED = f"""(
    (SELECT paused FROM conversations WHERE id = t.conversation_id)
    OR EXISTS (SELECT FROM agents WHERE name = t.agent AND paused) OR {IS_HELD})"""

# A settled step is progress, which resets the counters that would fail the turn.
_RECORD_PROGRESS = """
    crash_count = 0, retry_count = 0, stalled_since = NULL, failing_server = NULL,
    journal_bytes = journal_bytes + octet_length(%(result)b::bytea)"""

_COMMON_COLUMNS = f"stop_reason, paused, {CONFIG_VERSION}, {DURABLE_COMMIT}"


async def load_steps(db: Queries, turn_id: UUID, run: int) -> dict[StepIndex, Step]:
    rows = await db.all(
        """
        SELECT request, call, state, tool, safety, arguments, approved, send_count, result,
               rich_result, (executing_until > clock_timestamp()) IS TRUE AS is_executing
        FROM steps WHERE turn_id = %(id)s AND run = %(run)s
        """,
        id=turn_id,
        run=run,
    )
    return {StepIndex(row["request"], row["call"]): Step(**row) for row in rows}


async def save_reply(db: Queries, attempt: Attempt, step: Step, usage: Usage) -> JournalWriteResult:
    """Journal a model reply, add `usage` to the turn and the agent, and end the agent's outage."""
    return await _execute_write(
        db,
        attempt,
        step,
        f"""
        WITH unsaved AS (
            SELECT %(input_tokens)s::bigint AS input, %(output_tokens)s::bigint AS output,
                   %(cost)s::numeric AS cost
            WHERE NOT EXISTS (
                SELECT FROM steps WHERE turn_id = %(id)s AND run = %(run)s
                AND request = %(request)s AND call = %(call)s)
        ), turn AS (
            UPDATE turns t SET {_RECORD_PROGRESS},
                input_tokens = input_tokens + coalesce((SELECT input FROM unsaved), 0),
                output_tokens = output_tokens + coalesce((SELECT output FROM unsaved), 0),
                cost = (SELECT sum(cost) FROM (SELECT cost FROM unsaved UNION ALL SELECT t.cost) c)
            WHERE {OWNED_BY_ATTEMPT} RETURNING id, agent, stop_reason, {_IS_PAUSED} AS paused
        ), saved AS (
            INSERT INTO steps (turn_id, run, request, call, state, result, settled_at)
            SELECT id, %(run)s, %(request)s, %(call)s, %(state)s, %(result)b, clock_timestamp()
            FROM turn, unsaved
        ), agent_usage AS (
            INSERT INTO agents AS a (name, day, tokens)
            SELECT agent, {TODAY}, input + output FROM turn, unsaved
            ON CONFLICT (name) DO UPDATE SET
                tokens = excluded.tokens + CASE WHEN a.day = excluded.day THEN a.tokens ELSE 0 END,
                day = excluded.day, failures = 0, failure = NULL, alert_sent = false
        )
        SELECT {_COMMON_COLUMNS} FROM turn
        """,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cost=usage.cost,
    )


async def save_intent(
    db: Queries, attempt: Attempt, step: Step, *, is_new: bool, reused_key: ReusedKey | None = None
) -> JournalWriteResult:
    """Commit `step` in state `sent` or `waiting`.

    Write nothing if the turn is paused or cancelled, a duplicate call exists, or the window of
    `reused_key` has expired. Raise `LeaseLostError` if the lease has expired.
    """
    first_use, key_window = reused_key or (step.index, None)
    return await _execute_write(
        db,
        attempt,
        step,
        f"""
        WITH turn AS (
            SELECT id, stop_reason, {_IS_PAUSED} AS paused,
                %(is_new)s AND EXISTS (
                    SELECT FROM steps WHERE fingerprint = %(fingerprint)b AND turn_id <> t.id
                    AND (settled_at IS NULL
                         OR state IN ('done', 'unconfirmed') AND settled_at > t.started_at)
                ) AS has_duplicate_call,
                EXISTS (
                    SELECT FROM steps WHERE turn_id = t.id AND run = %(run)s
                    AND request = %(key_request)s AND call = %(key_call)s
                    AND first_sent_at + %(key_window)s::interval < clock_timestamp()
                ) AS is_key_expired
            FROM turns t WHERE {OWNED_BY_ATTEMPT} AND lease_until > clock_timestamp()
            FOR NO KEY UPDATE
        ), saved AS (
            INSERT INTO steps AS s (
                turn_id, run, request, call, state, tool, safety, arguments, fingerprint,
                send_count, first_sent_at)
            SELECT id, %(run)s, %(request)s, %(call)s, %(state)s, %(tool)s, %(safety)s,
                   %(arguments)b, %(fingerprint)b, %(send_count)s,
                   CASE WHEN %(state)s = 'sent' THEN clock_timestamp() END
            FROM turn
            WHERE stop_reason IS NULL AND NOT (paused OR has_duplicate_call OR is_key_expired)
            ON CONFLICT (turn_id, run, request, call) DO UPDATE SET
                state = excluded.state, send_count = excluded.send_count,
                fingerprint = excluded.fingerprint,
                first_sent_at = coalesce(s.first_sent_at, excluded.first_sent_at)
        )
        SELECT has_duplicate_call, is_key_expired, {_COMMON_COLUMNS} FROM turn
        """,
        is_new=is_new,
        key_request=first_use.request,
        key_call=first_use.call,
        key_window=key_window,
        fingerprint=_compute_fingerprint(attempt, step),
    )


async def save_outcome(db: Queries, attempt: Attempt, step: Step) -> JournalWriteResult:
    """Journal a call in a settled state, as `unknown`, or as `ready` if it was never sent."""
    return await _execute_write(
        db,
        attempt,
        step,
        f"""
        WITH turn AS (
            UPDATE turns t SET {_RECORD_PROGRESS if step.is_settled else "attempt = attempt"}
            WHERE {OWNED_BY_ATTEMPT} RETURNING id, stop_reason, {_IS_PAUSED} AS paused
        ), saved AS (
            INSERT INTO steps AS s (
                turn_id, run, request, call, state, tool, safety, arguments, send_count, result,
                rich_result, settled_at)
            SELECT id, %(run)s, %(request)s, %(call)s, %(state)s, %(tool)s, %(safety)s,
                   %(arguments)b, %(send_count)s, %(result)b, %(rich_result)b,
                   {"clock_timestamp()" if step.is_settled else "NULL"}
            FROM turn
            ON CONFLICT (turn_id, run, request, call) DO UPDATE SET
                state = excluded.state, send_count = excluded.send_count, result = excluded.result,
                rich_result = excluded.rich_result, settled_at = excluded.settled_at,
                first_sent_at = CASE WHEN excluded.send_count > 0 THEN s.first_sent_at END
        )
        SELECT {_COMMON_COLUMNS} FROM turn
        """,
    )


def _compute_fingerprint(attempt: Attempt, step: Step) -> bytes | None:
    """Hash a write, so that an equal one in the same conversation can be found."""
    if not (step.is_write and step.tool and step.arguments):
        return None
    arguments = json_codec.to_canonical_json(step.parsed_arguments)
    return hash_parts(str(attempt.conversation_id), step.tool, arguments)


async def _execute_write(
    db: Queries, attempt: Attempt, step: Step, sql: str, **params: Any
) -> JournalWriteResult:
    """Run `sql` with the fields of `step` as parameters. No row means that the lease is lost."""
    row = await db.one(
        sql, id=attempt.id, attempt=attempt.attempt, run=attempt.run, **vars(step), **params
    )
    if row is None:
        raise LeaseLostError
    del row["set_config"]
    attempt.config_version = row.pop("config_version")
    return JournalWriteResult(**row)
