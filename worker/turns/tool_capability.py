"""The Pydantic AI capability that passes an agent's tool calls through the `ToolExecutor`."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities.abstract import (
    RawToolArgs,
    ValidatedToolArgs,
    WrapOutputProcessHandler,
    WrapToolExecuteHandler,
    WrapToolValidateHandler,
)
from pydantic_ai.exceptions import ApprovalRequired, ToolFailed
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import AbstractToolset

from wakeline.models.spec.agent import PYTHON_SERVER
from wakeline.models.tables.turn_states import StepState
from wakeline.models.turns.attempts import save_withheld_tools
from wakeline.models.turns.endings import TurnFailedError
from wakeline.models.turns.journal import Step, StepIndex
from wakeline.models.turns.tool_arguments import Arguments
from wakeline.providers import json_codec
from wakeline.worker.deps import TurnDeps
from wakeline.worker.mcp_client.outcome import ToolCallError
from wakeline.worker.turns.bound_tools import BoundTools
from wakeline.worker.turns.capability import JournaledRequests
from wakeline.worker.turns.error_classification import classify_tool_exception
from wakeline.worker.turns.journal import Journal, retry_on_database_error
from wakeline.worker.turns.messages import describe_failure, list_untrusted_values
from wakeline.worker.turns.model_input import ModelInput
from wakeline.worker.turns.resources import TurnResources
from wakeline.worker.turns.step_results import decode_result, to_done_step
from wakeline.worker.turns.tool_executor import ApprovalRequestedError, ToolExecutor
from wakeline.worker.turns.tool_policy import KEY_ARGUMENT, ToolPolicy, build_output_policy
from wakeline.worker.turns.tool_threads import ThreadTrackingToolset, track_threads

PYTHON_TOOL_TIMEOUT_SECONDS = 60


@dataclass
class _ValidatedCall:
    arguments: Arguments  # the model's, with the bound values
    validated: ValidatedToolArgs  # after conversion and defaults, without the idempotency key
    validate_with_key: Callable[[str], Awaitable[ValidatedToolArgs]]


class JournaledAgent(JournaledRequests):
    """Journals tool calls and output functions, as well as model requests."""

    def __init__(
        self,
        journal: Journal,
        tools: BoundTools,
        executor: ToolExecutor,
        deps: TurnDeps,
        model_input: ModelInput,
        resources: TurnResources,
    ) -> None:
        super().__init__(journal, tools, resources.model_monitor)
        self._executor = executor
        self._deps = deps
        self._model_input = model_input
        self._late_calls = resources.late_calls
        self._calls: dict[StepIndex, _ValidatedCall] = {}
        self._saved_withheld_tools: set[str] = set()

    def get_wrapper_toolset(self, toolset: AbstractToolset[TurnDeps]) -> AbstractToolset[TurnDeps]:
        return ThreadTrackingToolset(toolset)

    async def prepare_tools(
        self, ctx: RunContext[TurnDeps], tool_defs: list[ToolDefinition]
    ) -> list[ToolDefinition]:
        journal, withheld = self._journal, self._tools.withheld
        with journal.capture_fatal_error():
            definitions = self._tools.filter_definitions(tool_defs)
            if withheld.keys() != self._saved_withheld_tools:
                self._saved_withheld_tools, reasons = set(withheld), sorted(withheld.values())
                await retry_on_database_error(
                    lambda: save_withheld_tools(journal.db, journal.attempt, reasons)
                )
            for tool in self._tools.required:
                if tool in withheld:
                    raise TurnFailedError(f"A required tool is withheld. {withheld[tool]}")
        return definitions

    async def wrap_tool_validate(
        self,
        ctx: RunContext[TurnDeps],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: RawToolArgs,
        handler: WrapToolValidateHandler,
    ) -> ValidatedToolArgs:
        index, policy = self.get_call_index(call.tool_call_id), self._tools.policies[tool_def.name]
        bound_values = self._tools.bound_values.get(policy.name, {})
        requested = policy.build_arguments(_parse_arguments(args), bound_values)
        step = self._journal.steps.get(index)
        # A journaled call has the arguments that were approved, or already sent.
        arguments = json_codec.parse(step.arguments) if step and step.arguments else requested

        def validate_with_key(key: str) -> Awaitable[ValidatedToolArgs]:
            return handler(arguments | policy.build_hidden_arguments(key))

        try:
            validated = await validate_with_key(self._journal.derive_key(index))
        except (ValidationError, ModelRetry) as error:
            if step and step.approved:
                with self._journal.capture_fatal_error():
                    await self._executor.refuse_approved_call(index, policy, str(error))
            raise
        comparable = {name: value for name, value in validated.items() if name != KEY_ARGUMENT}
        self._calls[index] = _ValidatedCall(requested, comparable, validate_with_key)
        return validated

    async def wrap_tool_execute(
        self,
        ctx: RunContext[TurnDeps],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: ValidatedToolArgs,
        handler: WrapToolExecuteHandler,
    ) -> Any:
        index, policy = self.get_call_index(call.tool_call_id), self._tools.policies[tool_def.name]
        has_no_timeout = policy.server == PYTHON_SERVER and tool_def.timeout is None
        arguments = self._normalize_arguments(index, policy)

        async def send(step: Step) -> Step | ToolCallError:
            # All calls of a reply are validated before the first is sent, so only now is it known
            # whether this one repeats an unconfirmed call, and needs that call's key.
            writes = self._journal.get_write_history(index, policy.name, step.parsed_arguments)
            origin = writes.get_key_origin()
            key = self._deps.key = self._journal.derive_key(origin)
            keyed = args if origin == index else await self._calls[index].validate_with_key(key)
            ctx.tool_call_approved = step.approved
            try:
                async with (
                    self._track_call(step, policy),
                    asyncio.timeout(PYTHON_TOOL_TIMEOUT_SECONDS if has_no_timeout else None),
                ):
                    value = await handler(keyed)
                return to_done_step(step, value, _describe_edits(step, arguments))
            except Exception as error:
                if isinstance(error, ApprovalRequired) and not step.approved:
                    raise ApprovalRequestedError from None
                untrusted = list_untrusted_values(ctx, step.parsed_arguments)
                return classify_tool_exception(error, tool_def, untrusted)

        with self._journal.capture_fatal_error():
            step = await self._executor.execute_call(index, policy, arguments, send)
        result = self._model_input.get_result(self._resolve_duplicate(step))
        if step.state in (StepState.REFUSED, StepState.UNCONFIRMED):
            raise ToolFailed(describe_failure(step, str(result)))
        return result

    async def wrap_output_process(
        self,
        ctx: RunContext[TurnDeps],
        *,
        output_context: OutputContext,
        output: Any,
        handler: WrapOutputProcessHandler,
    ) -> Any:
        if not output_context.has_function:
            return await handler(output)
        policy, call = build_output_policy(output_context.function_name), output_context.tool_call
        index = self.get_call_index(call.tool_call_id if call else "")
        live_values = []

        async def send(step: Step) -> Step | ToolCallError:
            self._deps.key = self._journal.derive_key(index)
            try:
                async with self._track_call(step, policy):
                    live_values.append(await handler(output))
            except Exception as error:
                return classify_tool_exception(error, policy.definition)
            return to_done_step(step, live_values[0])

        with self._journal.capture_fatal_error():
            step = await self._executor.execute_call(index, policy, {"output": output}, send)
        result = decode_result(self._resolve_duplicate(step).result)
        if step.state is StepState.REFUSED:
            raise ModelRetry(str(result))
        return live_values[0] if live_values else getattr(result, "return_value", result)

    def _normalize_arguments(self, index: StepIndex, policy: ToolPolicy) -> Arguments:
        """Give a Python call the arguments of an earlier one that validated to equal values.

        `5` and `"5"`, or a default and its omission, are then recognized as duplicates.
        """
        call = self._calls[index]
        if policy.server == PYTHON_SERVER:
            for step in self._journal.list_calls(policy.name):
                earlier = self._calls.get(step.index)
                if step.index < index and earlier and earlier.validated == call.validated:
                    return dict(step.parsed_arguments)
        return call.arguments

    @asynccontextmanager
    async def _track_call(self, step: Step, policy: ToolPolicy) -> AsyncIterator[None]:
        """If a Python write ends while one of its threads runs, pass it on to `LateCalls`."""
        if policy.server != PYTHON_SERVER:
            yield
            return
        with track_threads() as threads:
            try:
                yield
            except BaseException:
                if step.is_write and threads.is_executing:
                    attempt = self._journal.attempt
                    await self._late_calls.follow_call(attempt, step, policy.definition, threads)
                raise

    def _resolve_duplicate(self, step: Step) -> Step:
        """Return the step whose result the model gets: for a duplicate, the original call."""
        if step.state is not StepState.DUPLICATE or step.tool is None:
            return step
        writes = self._journal.get_write_history(step.index, step.tool, step.parsed_arguments)
        return writes.find_original() or step


def _parse_arguments(args: RawToolArgs) -> Arguments:
    try:
        value = json_codec.parse(args.encode() or b"{}") if isinstance(args, str) else args
    except ValueError as error:
        raise ModelRetry(f"The arguments are not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelRetry("The arguments must be a JSON object.")
    return value


def _describe_edits(step: Step, requested: Arguments) -> str | None:
    """The model must learn of an operator's edits, or it would report the call that it made."""
    sent = step.parsed_arguments if step.approved else {}
    edits = {name: value for name, value in sent.items() if value != requested.get(name)}
    return f"A person changed the call first: {json_codec.dump(edits).decode()}" if edits else None
