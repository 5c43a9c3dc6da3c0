"""An attempt's view of its journal: replay the stored steps, then append new ones."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from typing import Any
from uuid import uuid5

from wakeline.core.database import TRANSIENT_DATABASE_ERRORS, Database
from wakeline.core.leases import LeaseLostError
from wakeline.models.config.store import ConfigStore
from wakeline.models.spec.config import Config
from wakeline.models.tables.turn_states import StepState
from wakeline.models.turns import attempts, journal
from wakeline.models.turns.endings import (
    AttemptEndedError,
    Completed,
    Ending,
    RequeueError,
    SupersededError,
    TurnFailedError,
)
from wakeline.models.turns.journal import JournalWriteResult, ReusedKey, Step, StepIndex, Usage
from wakeline.models.turns.lost_steps import save_lost_steps
from wakeline.models.turns.scheduler import Attempt
from wakeline.models.turns.write_history import WriteHistory
from wakeline.worker.leases import Lease
from wakeline.worker.turns.admission import JOURNAL_BYTES_FACTOR, Allocation

MAX_MODEL_REQUESTS = 25
MAX_TOOL_CALLS = 100
_DATABASE_RETRY_SECONDS = 300
_RENEWAL_WAIT_SECONDS = 1
_OUT_OF_MEMORY = "Its worker reached WAKELINE_MAX_TURN_MEMORY_MB, so it will resume."

# A replay may end without visiting a step in one of these states.
_SKIPPABLE_STATES = (StepState.WAITING, StepState.READY, StepState.DISCARDED)


async def retry_on_database_error[T](statement: Callable[[], Awaitable[T]]) -> T:
    """Retry `statement` during an outage, since it may record a paid reply or a sent call.

    Raise `LeaseLostError` after `_DATABASE_RETRY_SECONDS`.
    """
    deadline = time.monotonic() + _DATABASE_RETRY_SECONDS
    while True:
        try:
            return await statement()
        except TRANSIENT_DATABASE_ERRORS as error:
            if time.monotonic() > deadline:
                raise LeaseLostError from error
            await asyncio.sleep(0.25)


async def get_current_config(config_store: ConfigStore, attempt: Attempt) -> Config:
    """Return a config that includes every change committed before the attempt's last write."""
    if config_store.version < attempt.config_version:
        await retry_on_database_error(config_store.refresh)
    return config_store.config


class Journal:
    def __init__(self, db: Database, lease: Lease, allocation: Allocation) -> None:
        self._allocation = allocation
        self.db = db
        self.lease = lease
        self.attempt = lease.attempt
        self.steps: dict[StepIndex, Step] = {}
        self.fatal_error: AttemptEndedError | LeaseLostError | None = None
        self._request = self._request_count = 0
        self._visited: set[StepIndex] = set()
        self._pending_stop: AttemptEndedError | None = None

    @property
    def has_written(self) -> bool:
        return any(step.is_write for step in self.steps.values())

    def rewind(self) -> None:
        self._request = self._request_count = 0
        self._visited.clear()

    def advance_to_next_request(self) -> StepIndex:
        """Return the index of the next model request, skipping discarded replies."""
        self._request += 1
        while (step := self.steps.get(StepIndex(self._request))) and (
            step.state is StepState.DISCARDED
        ):
            self._request += 1
        self._request_count += 1
        if self._request_count > MAX_MODEL_REQUESTS:
            raise TurnFailedError(
                f"The turn reached the limit of {MAX_MODEL_REQUESTS} model requests."
            )
        return StepIndex(self._request)

    def check_call_limit(self) -> None:
        """Raise `TurnFailedError` if a new tool call would exceed `MAX_TOOL_CALLS`."""
        states = [step.state for step in self.steps.values() if step.tool]
        if len(states) - states.count(StepState.DUPLICATE) >= MAX_TOOL_CALLS:
            raise TurnFailedError(f"The turn reached the limit of {MAX_TOOL_CALLS} tool calls.")

    def get_write_history(self, index: StepIndex, tool: str, arguments: Any) -> WriteHistory:
        return WriteHistory(self.steps, index, tool, arguments)

    def derive_key(self, index: StepIndex) -> str:
        """Return the idempotency key of the call at `index`. It is equal in every attempt."""
        attempt, step = self.attempt, f"{index.request}/{index.call}"
        if attempt.key_namespace:
            return str(uuid5(attempt.key_namespace, step))
        return str(uuid5(attempt.id, f"{attempt.run}/{step}"))

    def visit_step(self, index: StepIndex, tool: str | None = None) -> Step | None:
        """Return the journaled step at `index`, if any. Raise if it is not a call of `tool`."""
        self._visited.add(index)
        step = self.steps.get(index)
        if step and step.tool != tool:
            raise _build_replay_mismatch_error(step)
        return step

    def list_calls(self, tool: str) -> list[Step]:
        """Return only the calls replayed so far, so that a replay branches as the first run did."""
        steps = (self.steps.get(index) for index in sorted(self._visited))
        return [step for step in steps if step and step.tool == tool]

    def has_steps_after(self, index: StepIndex) -> bool:
        steps = self.steps.values()
        return any(step.index > index and step.state is not StepState.DISCARDED for step in steps)

    def stop_at_next_step(self, stop: AttemptEndedError) -> None:
        self._pending_stop = self._pending_stop or stop

    def add_memory(self, size_bytes: int) -> None:
        self._allocation.add_bytes(size_bytes)
        if self._allocation.must_release:
            self.stop_at_next_step(RequeueError(_OUT_OF_MEMORY, timedelta(seconds=1)))

    def raise_if_stopped(self) -> None:
        """Raise if a stop is pending or a journaled step was not replayed.

        Call this before each live model request or tool call.
        """
        self._check_fully_replayed()
        if self._pending_stop:
            raise self._pending_stop

    @contextmanager
    def capture_fatal_error(self) -> Iterator[None]:
        """Remember an error that ends the attempt, and raise it again if the agent catches it."""
        if self.fatal_error:
            raise self.fatal_error
        try:
            yield
        except (AttemptEndedError, LeaseLostError) as error:
            self.fatal_error = error
            raise

    async def close(self) -> None:
        with self.capture_fatal_error():
            self._check_fully_replayed()
            await self.restart_if_superseded()

    async def repair(self, ending: Ending) -> None:
        """Before the release, journal the steps again that a restore or a failover has lost.

        A turn that completed with no stop pending is not held, and does not pay for the query.
        """
        is_plain_completion = isinstance(ending, Completed) and not self._pending_stop
        if self.steps and not (is_plain_completion or isinstance(ending, SupersededError)):
            await save_lost_steps(self.db, self.attempt, self.steps.values())

    async def restart_if_superseded(self) -> None:
        if self.attempt.restarts_left and not self.has_written:
            await retry_on_database_error(
                lambda: attempts.restart_if_superseded(self.db, self.attempt)
            )

    async def save_reply(self, step: Step, usage: Usage) -> None:
        result = await retry_on_database_error(
            lambda: journal.save_reply(self.db, self.attempt, step, usage)
        )
        self._record_step(step, result)

    async def save_outcome(self, step: Step) -> None:
        result = await retry_on_database_error(
            lambda: journal.save_outcome(self.db, self.attempt, step)
        )
        self._record_step(step, result)

    async def save_intent(
        self, step: Step, reused_key: ReusedKey | None = None
    ) -> JournalWriteResult:
        """Commit `step`, unless the result reports a duplicate call or an expired key."""
        is_new = step.index not in self.steps
        save = partial(
            journal.save_intent, self.db, self.attempt, step, is_new=is_new, reused_key=reused_key
        )
        while True:
            await self.lease.wait_for_renewal()
            valid_until = self.lease.valid_until
            try:
                result = await retry_on_database_error(save)
                break
            except LeaseLostError as error:
                # After a database outage, the lease has expired but may still be this worker's.
                if error.__cause__ or time.monotonic() < valid_until:
                    raise
        if stop := _to_stop(result):
            raise stop
        if not (result.has_duplicate_call or result.is_key_expired):
            self.steps[step.index] = step
        # After an outage, the database may have the renewal a moment before this process does.
        if not self.lease.is_valid:
            with suppress(TimeoutError, LeaseLostError):  # the caller checks the lease itself
                await asyncio.wait_for(self.lease.wait_for_renewal(), _RENEWAL_WAIT_SECONDS)
        return result

    def _record_step(self, step: Step, result: JournalWriteResult) -> None:
        self.steps[step.index] = step
        self.add_memory(JOURNAL_BYTES_FACTOR * step.size_bytes)
        if step.is_settled:
            self.attempt.crash_count = self.attempt.retry_count = 0
        if stop := _to_stop(result):
            self.stop_at_next_step(stop)

    def _check_fully_replayed(self) -> None:
        for index, step in self.steps.items():
            if index not in self._visited and step.state not in _SKIPPABLE_STATES:
                raise _build_replay_mismatch_error(step)


def _to_stop(result: JournalWriteResult) -> RequeueError | None:
    # `transition_turn` cancels a turn that is requeued with a stop reason.
    if result.stop_reason or result.paused:
        return RequeueError(result.stop_reason or "Its conversation or its agent is paused.")
    return None


def _build_replay_mismatch_error(step: Step) -> TurnFailedError:
    return TurnFailedError(
        f"The replay diverged from the journal at {step.tool or 'model request'} "
        f"(step {step.request}.{step.call}). The agent's code has changed, or is not "
        'deterministic. Restore the code and retry, or retry with "fresh".'
    )
