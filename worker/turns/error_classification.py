"""Classify exceptions: by a tool call's effect, and by how they end the attempt."""

from collections.abc import Iterator
from datetime import timedelta

import structlog
from mcp import MCPError
from pydantic_ai import ModelRetry
from pydantic_ai.exceptions import (
    AgentRunError,
    ToolFailed,
    ToolFailedError,
    ToolRetriesExceeded,
    ToolRetryError,
    UnexpectedModelBehavior,
)
from pydantic_ai.tools import ToolDefinition

from wakeline.core.encryption import DecryptionError
from wakeline.core.errors import iter_leaf_errors
from wakeline.models.turns.attempts import MAX_STALL_DURATION
from wakeline.models.turns.endings import (
    AgentOutageError,
    AttemptEndedError,
    DependencyUnavailableError,
    TurnFailedError,
)
from wakeline.providers.tool_errors import Effect, ErrorResult, classify_error_result
from wakeline.worker.mcp_client.outcome import ToolCallError
from wakeline.worker.turns.model_errors import ModelFailure, classify_model_error
from wakeline.worker.turns.tool_policy import is_from_mcp_toolset

_REFUSAL_ERRORS = (ModelRetry, ToolFailed, ToolRetryError, ToolFailedError)
_MAX_CAUSE_DEPTH = 20

log = structlog.get_logger()


class ModelRefusalError(Exception):
    """The model, or its content filter, refused to reply. The refusal is journaled."""


class ModelRequestError(Exception):
    """A model request failed. With fallback models, there is one error for each."""

    def __init__(self, error: Exception) -> None:
        super().__init__(_describe_errors(error))
        self.errors = [(leaf, classify_model_error(leaf)) for leaf in iter_leaf_errors(error)]
        self.failures = {failure for _, failure in self.errors}

    def to_ending(self) -> AttemptEndedError:
        """Return how the attempt ends, once its input cannot be reduced any further."""
        outages = [error for error, failure in self.errors if failure is ModelFailure.OUTAGE]
        if not outages:
            return TurnFailedError(str(self))
        delays = [getattr(outage, "retry_after", None) or 0 for outage in outages]
        delay = timedelta(seconds=min(*delays, MAX_STALL_DURATION.total_seconds()))
        reason = f"The model is not answering: {_describe_errors(outages[0])}"
        # If another model is up and rejected only this turn, the agent's other turns can run.
        is_total = len(outages) == len(self.errors)
        return (AgentOutageError if is_total else DependencyUnavailableError)(reason, delay)


def classify_tool_exception(
    error: BaseException, tool: ToolDefinition, untrusted: object = None
) -> ToolCallError:
    """Classify what a tool raised. Only a deliberate refusal shows that nothing happened."""
    if isinstance(error, ToolCallError):
        return error
    causes = list(_iter_causes(error))
    # Another tool's retries do not count: a sub-agent may have written before it failed.
    is_refusal = isinstance(error, _REFUSAL_ERRORS) or (
        isinstance(error, ToolRetriesExceeded) and error.tool_name == tool.name
    )
    # Pydantic AI also raises ModelRetry for a tool's timeout and for a lost MCP connection,
    if not is_refusal or any(isinstance(cause, TimeoutError | MCPError) for cause in causes):
        return ToolCallError(Effect.UNKNOWN, _describe_errors(error))
    messages = (cause.message for cause in causes if isinstance(cause, ModelRetry | ToolFailed))
    message = next(messages, str(error))
    # and for every error result of the agent's own MCP toolsets.
    if is_from_mcp_toolset(tool):
        classification = classify_error_result(ErrorResult(message, untrusted=untrusted))
        return ToolCallError.from_error_result(message, classification)
    return ToolCallError(Effect.REFUSED, message)


def to_ending(error: Exception) -> AttemptEndedError:
    match error:
        case AttemptEndedError():
            return error
        case ModelRequestError():
            return error.to_ending()
        case DecryptionError():  # another worker may have the key
            return DependencyUnavailableError(str(error))
        case ModelRefusalError():
            return TurnFailedError(str(error))
    if not all(isinstance(leaf, AgentRunError) for leaf in iter_leaf_errors(error)):
        log.error("turn raised", exc_info=error)
    is_caused_by_reply = isinstance(error, UnexpectedModelBehavior)
    return TurnFailedError(_describe_errors(error), discard_replies=is_caused_by_reply)


def _iter_causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(_MAX_CAUSE_DEPTH):
        if error is None:
            return
        yield error
        error = error.__cause__ or error.__context__


def _describe_errors(error: BaseException) -> str:
    return "; ".join(
        f"{type(leaf).__name__.lstrip('_')}: {leaf}".removesuffix(": ")
        for leaf in iter_leaf_errors(error)
    )
