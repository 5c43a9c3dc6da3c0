"""Run one attempt at a turn, from its claim to its release."""

import asyncio
import time
from datetime import timedelta
from typing import cast
from zoneinfo import ZoneInfo

import structlog
from pydantic_ai import ModelSettings, UsageLimits
from pydantic_ai.messages import ModelMessage
from pydantic_ai.tool_manager import ToolManager

from wakeline.core.expression_budget import evaluate_within_budget
from wakeline.core.leases import LeaseLostError
from wakeline.core.periodic import log_error
from wakeline.core.wakeups import Queue
from wakeline.models.events.log import Event
from wakeline.models.spec.agent import Agent
from wakeline.models.tables.turn_states import StepState
from wakeline.models.turns import attempts
from wakeline.models.turns.endings import (
    AgentOutageError,
    AttemptEndedError,
    BatchTooLargeError,
    Completed,
    DependencyUnavailableError,
    Ending,
    RequeueError,
    TurnFailedError,
)
from wakeline.models.turns.history import EarlierTurn, load_history
from wakeline.models.turns.journal import Step, load_steps
from wakeline.models.turns.write_history import has_unconfirmed_write
from wakeline.worker.deps import TurnDeps
from wakeline.worker.leases import Lease, current_lease
from wakeline.worker.turns.admission import JOURNAL_BYTES_FACTOR, Allocation
from wakeline.worker.turns.agent_snapshots import AgentSnapshot
from wakeline.worker.turns.bound_tools import BoundTools
from wakeline.worker.turns.capability import EmptyReplyError
from wakeline.worker.turns.error_classification import (
    ModelRefusalError,
    ModelRequestError,
    to_ending,
)
from wakeline.worker.turns.journal import Journal, retry_on_database_error
from wakeline.worker.turns.messages import render_prompt
from wakeline.worker.turns.model_errors import ModelFailure
from wakeline.worker.turns.model_input import ModelInput
from wakeline.worker.turns.resources import TurnResources
from wakeline.worker.turns.step_results import get_result_text
from wakeline.worker.turns.tool_capability import JournaledAgent
from wakeline.worker.turns.tool_executor import ToolExecutor
from wakeline.worker.turns.tracing import AttemptSpan

MAX_ACTIVE_SECONDS = 600

_TIME_LIMIT_ERROR = TurnFailedError(
    f"The turn exceeded the active time limit of {MAX_ACTIVE_SECONDS} s. "
    "Retry it to resume from the journal."
)
_NO_USAGE_LIMITS = UsageLimits(request_limit=None)  # the journal counts requests

log = structlog.get_logger()


class TurnRunner:
    def __init__(self, resources: TurnResources, lease: Lease, allocation: Allocation) -> None:
        self.lease = lease
        self.attempt = lease.attempt
        self._resources = resources
        self._services = resources.services
        self._db = resources.db
        self._journal = Journal(resources.db, lease, allocation)
        self._span = AttemptSpan(resources.services.tracer)
        self._deadline: asyncio.Timeout | None = None
        self._spec: Agent | None = None
        self._interruption: AttemptEndedError = _TIME_LIMIT_ERROR
        lease.on_lost = lambda: self.interrupt(RequeueError("The lease was lost."))

    def stop_at_next_step(self, stop: AttemptEndedError) -> None:
        self._journal.stop_at_next_step(stop)

    def interrupt(self, stop: AttemptEndedError) -> None:
        """Cancel the model request or tool call in flight, and end the attempt with `stop`."""
        if self._deadline and not self._deadline.expired():
            self._interruption = stop
            self._deadline.reschedule(0)

    async def run(self) -> None:
        structlog.contextvars.bind_contextvars(
            turn_id=str(self.attempt.id),
            attempt=self.attempt.attempt,
            conversation_id=str(self.attempt.conversation_id),
            agent=self.attempt.agent,
        )
        current_lease.set(self.lease)
        started_at = time.monotonic()
        try:
            with self._span:
                ending = await self._run_with_deadline()
                self._span.record_ending(ending)
            active_seconds = time.monotonic() - started_at
            delay = await retry_on_database_error(lambda: self._release(ending, active_seconds))
        except LeaseLostError:
            log.info("turn was cancelled or taken by another worker")
        except Exception as error:
            log_error("releasing a turn", error)  # its lease expires, and the sweep requeues it
        else:
            log.info("attempt ended", ending=ending.label, seconds=round(active_seconds, 3))
            self._services.wakeups.send(Queue.TURNS)
            self._services.wakeups.send_after(delay.total_seconds(), Queue.TURNS)

    async def _release(self, ending: Ending, active_seconds: float) -> timedelta:
        await self._journal.repair(ending)
        return await attempts.release_turn(self._db, self.attempt, ending, active_seconds)

    async def _run_with_deadline(self) -> Ending:
        deadline = asyncio.timeout(max(MAX_ACTIVE_SECONDS - self.attempt.active_seconds, 0))
        try:
            async with deadline as self._deadline:
                return await self._run_turn()
        except Exception as error:
            if deadline.expired():
                return self._interruption
            # The agent's own hooks may have replaced the journal's error with another.
            cause = self._journal.fatal_error or error
            if isinstance(cause, LeaseLostError):
                raise cause from None
            return self._downgrade_outage_if_model_changed(to_ending(cause))
        finally:
            self._deadline = None

    def _downgrade_outage_if_model_changed(self, ending: AttemptEndedError) -> AttemptEndedError:
        """An outage of a model or setting that the agent no longer uses delays only this turn."""
        agent = self._services.config_store.config.agents.get(self.attempt.agent)
        if not (isinstance(ending, AgentOutageError) and agent and self._spec):
            return ending
        is_current = (self._spec.model, self._spec.settings) == (agent.model, agent.settings)
        return ending if is_current else DependencyUnavailableError(ending.reason)

    async def _run_turn(self) -> Completed:
        attempt, db = self.attempt, self._db
        events = await retry_on_database_error(lambda: attempts.load_turn_events(db, attempt))
        if any(event.content is None for event in events):
            # Its journal was erased too, so a retry could repeat its writes.
            raise TurnFailedError("Its events were erased, so it cannot run again.")
        self._span.start(attempt, events)
        snapshot = await self._start_or_resume(events)
        spec = self._spec = snapshot.spec
        history = await retry_on_database_error(lambda: load_history(db, attempt, spec.history))
        self._journal.add_memory(_estimate_context_bytes(attempt.prompt or b"", history))
        model_input = ModelInput((attempt.prompt or b"").decode(), history, ZoneInfo(spec.timezone))
        while True:
            try:
                output = await self._run_agent(snapshot, events, model_input)
                if attempt.key_namespace:
                    self._resources.key_namespaces.record_completion(
                        attempt.scope, attempt.run, events, attempt.key_namespace
                    )
                return Completed(output, has_unconfirmed_write(self._journal.steps))
            except ModelRefusalError:
                if not model_input.drop_unanswered_history():
                    raise
            except ModelRequestError as error:
                if not self._reduce_input(model_input, error, len(events)):
                    raise
            self._journal.rewind()

    def _reduce_input(
        self, model_input: ModelInput, error: ModelRequestError, event_count: int
    ) -> bool:
        """Remove the least valuable input that may have caused `error`. Return False if none."""
        steps = self._journal.steps.values()
        if ModelFailure.TOO_LARGE in error.failures:
            if (
                model_input.drop_history_attachments()
                or model_input.halve_history()
                or model_input.drop_attachments(steps)
                or model_input.halve_results(steps)
            ):
                return True
            if event_count > 1 and not self._journal.has_written:
                raise BatchTooLargeError("Its events exceed one model request, so it is split.")
            return model_input.halve_events()
        return bool(error.failures & {ModelFailure.ATTACHMENT, ModelFailure.REJECTED}) and (
            model_input.drop_history_attachments()
            or model_input.drop_attachments(steps)
            or model_input.collapse_failed_turns()
            or model_input.halve_history()
        )

    async def _start_or_resume(self, events: list[Event]) -> AgentSnapshot:
        attempt, db = self.attempt, self._db
        if attempt.snapshot_digest:
            self._journal.steps = await retry_on_database_error(
                lambda: load_steps(db, attempt.id, attempt.run)
            )
            attachment_bytes = sum(len(s.rich_result or b"") for s in self._journal.steps.values())
            self._journal.add_memory(JOURNAL_BYTES_FACTOR * attachment_bytes)
            return await self._resources.snapshots.get_stored(attempt.snapshot_digest)
        snapshot = await self._resources.snapshots.get_current(attempt)
        prompt = render_prompt(events, ZoneInfo(snapshot.spec.timezone)).encode()
        key_namespace = await self._resources.key_namespaces.choose_namespace(
            attempt.scope, attempt.run, events
        )
        await retry_on_database_error(
            lambda: attempts.begin_run(
                db,
                attempt,
                events[0],
                key_namespace=key_namespace,
                agent_version=snapshot.version,
                snapshot_digest=snapshot.digest,
                prompt=prompt,
                turn_limits=snapshot.spec.turn_limits,
            )
        )
        return snapshot

    async def _run_agent(
        self, snapshot: AgentSnapshot, events: list[Event], model_input: ModelInput
    ) -> object:
        """Replay the journal, continue live until the final reply, and return the output."""
        journal = self._journal
        tools = await evaluate_within_budget(lambda: BoundTools(snapshot, events))
        deps = TurnDeps.from_attempt(self.attempt, events)
        executor = ToolExecutor(self._services.config_store, self._resources.servers, journal)
        capabilities = [
            JournaledAgent(journal, tools, executor, deps, model_input, self._resources),
            *self._span.build_capabilities(tools),
            *snapshot.capabilities,
        ]

        async def send_prompt(
            prompt: str, history: list[ModelMessage]
        ) -> tuple[object, list[ModelMessage]]:
            """Return the output, which is None after an empty reply, and all messages."""
            try:
                with ToolManager.parallel_execution_mode("sequential"):
                    result = await snapshot.agent.run(
                        prompt,
                        message_history=history,
                        model=snapshot.model,
                        model_settings=cast(ModelSettings, snapshot.spec.settings) or None,
                        instructions=snapshot.instructions,
                        deps=deps,
                        toolsets=[snapshot.toolset],
                        capabilities=capabilities,
                        usage_limits=_NO_USAGE_LIMITS,
                        infer_name=False,
                    )
            except EmptyReplyError as empty:
                return None, empty.messages
            return result.output, result.all_messages()

        def list_uncalled_tools() -> str:
            uncalled = [tool for tool in tools.required if not journal.list_calls(tool)]
            return ", ".join(tools.aliases.get(tool, tool) for tool in uncalled)

        output, messages = await send_prompt(model_input.prompt, model_input.build_history())
        if uncalled := list_uncalled_tools():
            reminder = f"You have not called {uncalled}, which this turn requires."
            output, _ = await send_prompt(reminder, messages)
        if uncalled := list_uncalled_tools():
            reason = f"The model was reminded, and still did not call {uncalled}."
            raise TurnFailedError(reason, discard_replies=True)
        for tool in tools.required:
            _check_call_succeeded(journal.list_calls(tool))
        await journal.close()
        return output


def _estimate_context_bytes(prompt: bytes, history: list[EarlierTurn | Event]) -> int:
    return JOURNAL_BYTES_FACTOR * len(prompt) + sum(
        entry.memory_bytes if isinstance(entry, Event) else JOURNAL_BYTES_FACTOR * entry.size_bytes
        for entry in history
    )


def _check_call_succeeded(calls: list[Step]) -> None:
    """Fail the turn, with the tool's error, unless one of a required tool's `calls` is done."""
    if any(call.state is StepState.DONE for call in calls):
        return
    unconfirmed = [call for call in calls if call.state is StepState.UNCONFIRMED]
    call = (unconfirmed or calls)[-1]
    verdict = "returned an error, but may have taken effect" if unconfirmed else "did not succeed"
    reason = f"The required call of {call.tool} {verdict}: {get_result_text(call.result)}"
    raise TurnFailedError(reason, discard_replies=True)
