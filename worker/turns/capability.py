"""The Pydantic AI capability that passes an agent's model requests through the journal."""

from pydantic_ai import ModelRetry, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.capabilities.abstract import WrapModelRequestHandler
from pydantic_ai.exceptions import ContentFilterError, FallbackExceptionGroup, ModelAPIError
from pydantic_ai.messages import ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestContext

from wakeline.models.tables.turn_states import StepState
from wakeline.models.turns.endings import TurnFailedError
from wakeline.models.turns.journal import Step, StepIndex, Usage
from wakeline.providers import json_codec
from wakeline.worker.deps import TurnDeps
from wakeline.worker.turns.bound_tools import BoundTools
from wakeline.worker.turns.error_classification import ModelRefusalError, ModelRequestError
from wakeline.worker.turns.journal import Journal
from wakeline.worker.turns.messages import decode_reply, encode_reply
from wakeline.worker.turns.model_errors import (
    ModelFailure,
    check_reply_complete,
    describe_refusal,
    is_empty,
    is_refusal,
)
from wakeline.worker.turns.model_monitor import ModelMonitor
from wakeline.worker.turns.step_results import get_result_text

_MODEL_ERRORS = (ModelAPIError, ContentFilterError, FallbackExceptionGroup)
# Set in the metadata of an empty reply. Format 1 has no such mark, and prompted the model again.
_FINAL_MARK = "wakeline_final"
_TRUNCATED = (
    "The model's reply was truncated at its token limit, and was not used. Retry the turn, or "
    'raise max_tokens in the agent\'s settings and retry it with "fresh".'
)


class EmptyReplyError(Exception):
    """Ends a run whose model has nothing to add. Pydantic AI would prompt it until it says more."""

    def __init__(self, messages: list[ModelMessage]) -> None:
        self.messages = messages


class JournaledRequests(AbstractCapability[TurnDeps]):
    def __init__(self, journal: Journal, tools: BoundTools, monitor: ModelMonitor) -> None:
        self._monitor = monitor
        self._journal = journal
        self._tools = tools
        self._request = 0
        self._call_indexes: dict[str, StepIndex] = {}  # of the latest reply, by tool call id
        self._model_error: Exception | None = None

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_call_index(self, tool_call_id: str) -> StepIndex:
        """A call that another tool makes on the model's behalf follows the reply's own calls."""
        next_index = StepIndex(self._request, len(self._call_indexes) + 1)
        return self._call_indexes.setdefault(tool_call_id, next_index)

    async def wrap_model_request(
        self,
        ctx: RunContext[TurnDeps],
        *,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> ModelResponse:
        journal = self._journal
        with journal.capture_fatal_error():
            index = journal.advance_to_next_request()
            if (step := journal.visit_step(index)) is None:
                journal.raise_if_stopped()
                step = await self._request_reply(index, request_context, handler)
        if step.state is StepState.REFUSED:
            raise ModelRetry(get_result_text(step.result))
        # A live reply is decoded from its journaled form too, so that a replay cannot differ.
        reply = decode_reply(step.result or b"")
        # An agent with structured output is still prompted for it, as Pydantic AI does.
        if ctx.agent and ctx.agent.output_type is str and self._is_final_empty_reply(index, reply):
            raise EmptyReplyError(list(ctx.messages))
        self._request = index.request
        self._call_indexes = {
            call.tool_call_id: StepIndex(index.request, number)
            for number, call in enumerate(reply.tool_calls, start=1)
        }
        return reply

    async def on_model_request_error(
        self, ctx: RunContext[TurnDeps], *, request_context: ModelRequestContext, error: Exception
    ) -> ModelResponse:
        """Record that the model layer raised `error`, and not one of the agent's own hooks."""
        self._model_error = error
        raise error

    async def _request_reply(
        self,
        index: StepIndex,
        request_context: ModelRequestContext,
        handler: WrapModelRequestHandler,
    ) -> Step:
        """Send a live request and journal its reply. Raise if that is refused or truncated."""
        try:
            with self._monitor.track_request(self._journal.attempt.agent):
                reply = await handler(request_context)
            check_reply_complete(reply)
        except ModelRetry as retry:  # one of the agent's own hooks rejected the reply
            step = Step(*index, StepState.REFUSED, result=json_codec.dump(retry.message))
            await self._journal.save_reply(step, Usage())
            return step
        except Exception as error:
            if error is not self._model_error and not isinstance(error, _MODEL_ERRORS):
                raise
            if (failure := ModelRequestError(error)).failures != {ModelFailure.REFUSED}:
                raise failure from error
            model_name = request_context.model.model_name
            reply = ModelResponse([], model_name=model_name, finish_reason="content_filter")
        if is_empty(reply):
            reply.metadata = (reply.metadata or {}) | {_FINAL_MARK: True}
        is_truncated = reply.finish_reason == "length"
        state = StepState.DISCARDED if is_truncated or is_refusal(reply) else StepState.DONE
        step = Step(*index, state, result=encode_reply(reply, self._tools.aliases))
        usage = Usage(reply.usage.input_tokens, reply.usage.output_tokens, reply.usage.cost)
        await self._journal.save_reply(step, usage)
        if is_refusal(reply):
            raise ModelRefusalError(describe_refusal(reply))
        if is_truncated:
            raise TurnFailedError(_TRUNCATED)
        return step

    def _is_final_empty_reply(self, index: StepIndex, reply: ModelResponse) -> bool:
        if not is_empty(reply) or reply.finish_reason == "error":
            return False
        return _FINAL_MARK in (reply.metadata or {}) or not self._journal.has_steps_after(index)
