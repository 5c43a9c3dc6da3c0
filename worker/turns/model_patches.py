"""Cache the work that Pydantic AI would repeat for each request. The request is unchanged."""

from collections import deque
from copy import deepcopy
from dataclasses import replace

from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.tools import ToolDefinition

_MAX_CACHED_TOOL_LISTS = 64


def patch_model(model: Model) -> None:
    """Cache the translation of tool schemas into the provider's dialect."""
    customize = model.customize_request_parameters
    cache = deque[tuple[list[ToolDefinition], list[ToolDefinition]]](maxlen=_MAX_CACHED_TOOL_LISTS)

    def customize_with_cache(parameters: ModelRequestParameters) -> ModelRequestParameters:
        # Compared with a copy, because an agent's own hooks may mutate a definition.
        tools = parameters.function_tools
        translated = next((result for original, result in cache if original == tools), None)
        if translated is None:
            originals = [
                replace(tool, parameters_json_schema=deepcopy(tool.parameters_json_schema))
                for tool in tools
            ]
            cache.appendleft((originals, translated := customize(parameters).function_tools))
        without_tools = customize(replace(parameters, function_tools=[]))
        return replace(without_tools, function_tools=list(translated))

    model.customize_request_parameters = customize_with_cache  # type: ignore[assignment]
