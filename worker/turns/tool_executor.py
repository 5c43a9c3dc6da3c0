"""Execute one tool call: commit its intent, send it, and journal the outcome.

A write that is neither idempotent nor keyed is sent at most once.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import timedelta
from typing import Any

from wakeline.models.config.store import ConfigStore
from wakeline.models.spec.agent import DEFAULT_KEY_WINDOW, PYTHON_SERVER
from wakeline.models.tables.turn_states import Safety, StepState
from wakeline.models.turns.agent_state import acquire_call_slot
from wakeline.models.turns.endings import (
    ApprovalNeededError,
    DependencyUnavailableError,
    OutcomeUnknownError,
    RequeueError,
)
from wakeline.models.turns.journal import ReusedKey, Step, StepIndex
from wakeline.models.turns.provider_approvals import emit_provider_approval
from wakeline.models.turns.write_history import WriteHistory
from wakeline.providers import json_codec
from wakeline.providers.tool_errors import Effect
from wakeline.worker.mcp_client.circuit_breaker import CircuitOpenError
from wakeline.worker.mcp_client.connection import ServerUnreachableError
from wakeline.worker.mcp_client.outcome import ToolCallError, truncate_text
from wakeline.worker.mcp_client.servers import Servers
from wakeline.worker.turns.journal import Journal, get_current_config, retry_on_database_error
from wakeline.worker.turns.operation_lookup import lookup_operation
from wakeline.worker.turns.step_results import get_result_text, to_done_step, to_error_step
from wakeline.worker.turns.tool_policy import Permission, ToolPolicy

MAX_WRITE_SENDS = 5  # of a write that is safe to repeat, while its responses are lost
MAX_READ_SENDS = 3
MAX_LOOKUPS = 7  # of an operation that is still pending; about a minute with the backoff
_MAX_INLINE_DELAY = timedelta(seconds=2)  # for a longer rate limit delay, the turn is requeued
_MAX_READ_DELAY = timedelta(minutes=1)
_MAX_REPORTED_ERRORS = 10

_WITHDRAWN = "This tool is no longer available, so the call was not made."
_PENDING_ELSEWHERE = (
    "An equal call is already pending or made in this conversation, so this one was not sent."
)
_PENDING_AT_PROVIDER = (
    "This call already waits for approval at the provider, so it was not sent again."
)
_INVALID_ARGUMENTS = "The call was not made, because its arguments do not match the tool's schema:"
_DUPLICATE = "Not sent: an equal call succeeded earlier in this turn."

# Takes the step in state `sent`. Returns it in state `done`, or the error of the call.
type Send = Callable[[Step], Awaitable[Step | ToolCallError]]


class ApprovalRequestedError(Exception):
    """Raised by `send` if the tool itself requested approval, before it acted."""


class ToolExecutor:
    def __init__(self, config_store: ConfigStore, servers: Servers, journal: Journal) -> None:
        self._config_store = config_store
        self._servers = servers
        self._journal = journal

    async def execute_call(
        self, index: StepIndex, policy: ToolPolicy, arguments: dict[str, Any], send: Send
    ) -> Step:
        """Return the settled step, or raise the `AttemptEndedError` that ends this attempt."""
        journal = self._journal
        journaled = journal.visit_step(index, policy.name)
        step = journaled or Step(
            *index, StepState.READY, policy.name, policy.safety, json_codec.dump(arguments)
        )
        if step.is_settled:
            return step
        writes = journal.get_write_history(index, policy.name, step.parsed_arguments)
        if step.state is StepState.WAITING:
            raise _build_approval_error(policy, writes)
        if settled := await self._settle_by_lookup(step):
            return settled
        if step.is_in_doubt and step.safety is Safety.UNSAFE:
            raise _build_unknown_error(step, "It has no idempotency_key, so it was not resent.")
        if step.is_executing:
            raise DependencyUnavailableError(f"{step.tool} is still executing, past its timeout.")

        journal.raise_if_stopped()
        if journaled is None:
            if not policy.allows_duplicates and writes.find_original():
                return await self._settle(to_error_step(step, StepState.DUPLICATE, _DUPLICATE))
            journal.check_call_limit()
        if not step.is_in_doubt and (error := self._find_refusal(step, policy)):
            return await self._refuse(step, error)
        if step.is_write:
            await journal.restart_if_superseded()
        # The turn's tools were fixed when it started, but a permission can be revoked at any time.
        config = await get_current_config(self._config_store, journal.attempt)
        permission = policy.get_permission(config, journal.attempt)
        may_act_twice = writes.find_unconfirmed() is not None and not writes.is_safe_resend()
        needs_approval = (permission is Permission.ASK or may_act_twice) and not step.approved
        if _is_write_in_doubt(step) and (permission is None or needs_approval):
            raise _build_unknown_error(step, "The agent may no longer repeat it.")
        if permission is None:
            return await self._refuse(step, _WITHDRAWN)
        if needs_approval:
            return await self._request_approval(step, policy, writes)
        key = ReusedKey(writes.get_key_origin(), await self._prepare_server(policy))
        async with self._pass_circuit_breaker(policy, send) as monitored_send:
            return await self._send(step, policy, writes, key, monitored_send)

    async def refuse_approved_call(self, index: StepIndex, policy: ToolPolicy, error: str) -> None:
        """Settle an approved call whose edited arguments the tool does not accept."""
        step = self._journal.visit_step(index, policy.name)
        if step and step.state is StepState.READY:
            await self._refuse(step, error)

    def _find_refusal(self, step: Step, policy: ToolPolicy) -> str | None:
        """Return why an unsent call must not be sent, if there is a reason."""
        if errors := policy.find_argument_errors(step.parsed_arguments):
            return f"{_INVALID_ARGUMENTS} {'; '.join(errors[:_MAX_REPORTED_ERRORS])}"
        for earlier in self._journal.list_calls(policy.name):
            if (
                earlier.state is StepState.REFUSED
                and earlier.parsed_arguments == step.parsed_arguments
                and self._servers.get_profile(policy.server).is_awaiting_approval(
                    get_result_text(earlier.result)
                )
            ):
                return _PENDING_AT_PROVIDER
        return None

    async def _request_approval(self, step: Step, policy: ToolPolicy, writes: WriteHistory) -> Step:
        result = await self._journal.save_intent(replace(step, state=StepState.WAITING))
        if result.has_duplicate_call:
            return await self._refuse(step, _PENDING_ELSEWHERE)
        raise _build_approval_error(policy, writes)

    async def _send(
        self, previous: Step, policy: ToolPolicy, writes: WriteHistory, key: ReusedKey, send: Send
    ) -> Step:
        """`previous` is the step before this send: `ready`, or in doubt from an earlier send."""
        journal = self._journal
        sent = replace(previous, state=StepState.SENT, send_count=previous.send_count + 1)
        relies_on_key = previous.safety is Safety.KEYED and (
            previous.is_in_doubt or (key.first_use != previous.index and not previous.approved)
        )
        result = await journal.save_intent(sent, key if relies_on_key else None)
        if result.has_duplicate_call:
            return await self._refuse(previous, _PENDING_ELSEWHERE)
        if result.is_key_expired and previous.is_in_doubt:
            reason = "Its idempotency key is older than the server's key_window."
            raise _build_unknown_error(previous, reason)
        if result.is_key_expired:
            return await self._request_approval(previous, policy, writes)
        # This process may have been suspended since the commit, and the turn claimed by another.
        if not journal.lease.is_valid:
            await journal.save_outcome(previous)
            raise RequeueError("Its lease expired just before a call, so it will resume.")
        try:
            outcome = await send(sent)
        except ApprovalRequestedError:
            if _is_write_in_doubt(previous):
                raise _build_unknown_error(previous, "Its resend requested approval.") from None
            return await self._request_approval(previous, policy, writes)
        if isinstance(outcome, Step):
            return await self._settle(outcome)
        return await self._handle_error(previous, sent, policy, outcome)

    async def _handle_error(
        self, previous: Step, sent: Step, policy: ToolPolicy, error: ToolCallError
    ) -> Step:
        if not sent.is_write and self._is_final_for_read(sent, error):
            return await self._refuse(sent, error.text)
        if error.effect is Effect.UNSENT:
            await self._journal.save_outcome(previous)
            raise _build_unavailable_error(policy, "could not be sent", error)
        if error.classification and error.classification.awaits_approval:
            # Before the step is settled, so that a crash between the two cannot lose the URL.
            db, attempt = self._journal.db, self._journal.attempt
            url = error.classification.approval_url
            await retry_on_database_error(lambda: emit_provider_approval(db, attempt, sent, url))
            return await self._refuse(sent, error.text)
        # An error result for a resend does not prove that the first send failed.
        has_response = error.effect is not Effect.UNKNOWN
        if has_response and not _is_write_in_doubt(previous):
            state = StepState.REFUSED if error.effect is Effect.REFUSED else StepState.UNCONFIRMED
            return await self._settle(to_error_step(sent, state, error.text))

        unknown = to_error_step(sent, StepState.UNKNOWN, error.text)
        await self._journal.save_outcome(unknown)
        if settled := await self._settle_by_lookup(unknown):
            return settled
        if sent.safety is Safety.UNSAFE or sent.send_count >= MAX_WRITE_SENDS or has_response:
            raise _build_unknown_error(sent, f"The last response was: {error.text}")
        raise _build_unavailable_error(policy, "has an unknown outcome, and will be resent", error)

    def _is_final_for_read(self, sent: Step, error: ToolCallError) -> bool:
        """Return whether the model gets the error of a read, which is otherwise sent again."""
        if error.effect is Effect.UNKNOWN:
            return sent.send_count >= MAX_READ_SENDS
        # A status in an error result may be that of any URL that a customer had the tool fetch.
        if error.effect is Effect.UNSENT and error.classification:
            is_exhausted = self._journal.attempt.retry_count + 1 >= MAX_READ_SENDS
            return is_exhausted or error.status != 429 or error.retry_after > _MAX_READ_DELAY
        return error.is_permanent

    async def _settle_by_lookup(self, step: Step) -> Step | None:
        """If the provider reports the status of a write, use that instead of resending it."""
        if not step.is_write or not (status := await lookup_operation(self._servers, step)):
            return None
        if status.effect is Effect.DONE:
            return await self._settle(to_done_step(step, status.response))
        if status.effect is Effect.REFUSED:
            return await self._refuse(step, truncate_text(f"The call failed: {status.response}"))
        reason = f"Its operation {status.operation_id} has no final status: {status.response[:500]}"
        if self._journal.attempt.retry_count + 1 >= MAX_LOOKUPS:
            raise _build_unknown_error(step, reason)
        raise DependencyUnavailableError(f"{step.tool} is being looked up. {reason}")

    async def _prepare_server(self, policy: ToolPolicy) -> timedelta:
        """Connect and wait for the rate limit. Return the server's `key_window`.

        All waiting precedes the intent, to shorten the time in which a crash leaves doubt.
        """
        if policy.server == PYTHON_SERVER:
            return DEFAULT_KEY_WINDOW
        try:
            server = self._servers[policy.server]
            await server.connect()
        except ServerUnreachableError as cause:
            error = ToolCallError(Effect.UNSENT, str(cause))
            raise _build_unavailable_error(policy, "could not be sent", error) from None
        db, rate = self._journal.db, server.spec.rate
        while rate and (
            delay := await retry_on_database_error(lambda: acquire_call_slot(db, server.name, rate))
        ):
            if delay > _MAX_INLINE_DELAY:
                raise RequeueError(f"It waits for the rate limit of {server.name}.", delay)
            await asyncio.sleep(delay.total_seconds())
            self._journal.raise_if_stopped()
        return server.spec.key_window

    @asynccontextmanager
    async def _pass_circuit_breaker(self, policy: ToolPolicy, send: Send) -> AsyncIterator[Send]:
        """Wait until the server may get another write. Yield a `send` that reports its outcome."""
        if policy.server == PYTHON_SERVER or policy.safety is Safety.READ_ONLY:
            yield send
            return
        try:
            breaker = self._servers[policy.server].circuit_breaker
            turn_id, is_unsafe = self._journal.attempt.id, policy.safety is Safety.UNSAFE
            while not (
                permit := await breaker.acquire_permit(policy.name, turn_id, is_unsafe=is_unsafe)
            ):
                self._journal.raise_if_stopped()
        except (CircuitOpenError, ServerUnreachableError) as cause:
            error = ToolCallError(Effect.UNSENT, str(cause))
            raise _build_unavailable_error(policy, "could not be sent", error) from None

        async def send_and_report(step: Step) -> Step | ToolCallError:
            outcome = await send(step)
            effect = Effect.DONE if isinstance(outcome, Step) else outcome.effect
            if effect is Effect.UNKNOWN:
                breaker.record_unknown(permit)
            elif effect is not Effect.UNSENT:
                breaker.record_response(permit)
            return outcome

        try:
            yield send_and_report
        finally:
            breaker.release_permit(permit)

    async def _refuse(self, step: Step, error: str) -> Step:
        return await self._settle(to_error_step(step, StepState.REFUSED, error))

    async def _settle(self, step: Step) -> Step:
        await self._journal.save_outcome(step)
        return step


def _is_write_in_doubt(step: Step) -> bool:
    return step.is_in_doubt and step.is_write


def _build_unavailable_error(
    policy: ToolPolicy, problem: str, error: ToolCallError
) -> DependencyUnavailableError:
    summary = error.classification.summary if error.classification else error.text
    return DependencyUnavailableError(
        f"{policy.name} {problem}: {error.text}",
        error.retry_after,
        server=None if policy.server == PYTHON_SERVER else policy.server,
        alert=f"{policy.name} {problem}: {summary}",
    )


def _build_approval_error(policy: ToolPolicy, writes: WriteHistory) -> ApprovalNeededError:
    reason, earlier_error = f"{policy.name} waits for approval.", None
    if unconfirmed := writes.find_unconfirmed():
        earlier_error = get_result_text(unconfirmed.result)
        reason += f" An earlier call may have taken effect, and returned: {earlier_error}"
    return ApprovalNeededError(reason, list(policy.bound_arguments), policy.schema, earlier_error)


def _build_unknown_error(step: Step, detail: str) -> OutcomeUnknownError:
    return OutcomeUnknownError(
        f"It is not known if {step.tool} happened. {detail} Find out, then resolve."
    )
