"""A fake model server that implements four protocols, and returns scripted replies."""

import asyncio
import itertools
import re

from aiohttp import web

from tests.harness.event_loop import HttpServer
from tests.harness.model_replies import (
    INPUT_TOKENS,
    OUTPUT_TOKENS,
    GatewayFault,
    ProviderError,
    Reply,
    Status,
    StopReason,
    build_call,
)
from tests.harness.model_requests import Image, ModelRequest
from tests.harness.protocols import anthropic_messages, gemini, openai_chat, openai_responses
from tests.harness.protocols.gateway import render_fault

__all__ = [
    "CURRENT_MODELS",
    "INPUT_TOKENS",
    "OUTPUT_TOKENS",
    "PROTOCOLS",
    "GatewayFault",
    "Image",
    "Model",
    "ModelRequest",
    "ModelServer",
    "ProviderError",
    "Reply",
    "Status",
    "StopReason",
    "build_call",
]

# Both tables are keyed by Pydantic AI's provider prefix.
PROTOCOLS = {
    "openai": openai_responses,
    "openai-chat": openai_chat,
    "anthropic": anthropic_messages,
    "google": gemini,
}
CURRENT_MODELS = {
    "openai": "openai:gpt-6.1-terra",
    "openai-chat": "openai-chat:gpt-4.1",  # GPT-6 models reject tools over this protocol
    "anthropic": "anthropic:claude-sonnet-5-6",
    "google": "google:gemini-3.8-flash",
}

_BYTES_PER_TOKEN = 4


class Model:
    """`respond(request)` runs in a thread and may block.

    It returns text, None, calls, a `Reply`, a `Status`, a `ProviderError` or a `GatewayFault`. It
    is not called for a request that the provider would reject. A request body larger than
    `max_request_bytes` is rejected with `overflow_error`.
    """

    def __init__(self, name):
        self.name = name
        self.requests = []  # including the rejected ones
        self.respond = lambda request: "Done."
        self.max_request_bytes = 2**28
        self.overflow_error = ProviderError.CONTEXT_OVERFLOW

    @property
    def rejections(self):
        return [request.rejection for request in self.requests if request.rejection]

    def set_replies(self, *replies):
        """Script each turn: `replies` in order, then "Done.". A callable gets the request."""

        def respond(request):
            reply = replies[request.step] if request.step < len(replies) else "Done."
            return reply(request) if callable(reply) else reply

        self.respond = respond


class ModelServer(HttpServer):
    def __init__(self):
        super().__init__()
        self._models = {}
        self._model_numbers = itertools.count(1)

    def get_environment(self):
        """Return the variables that point every provider's SDK at this server."""
        urls = ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL")
        keys = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GOOGLE_API_KEY")
        return dict.fromkeys(urls, self.url) | dict.fromkeys(keys, "unused")

    def create_model(self, name=None):
        """Serve `name`, such as "openai:gpt-6.1-terra", in place of any earlier model of that name.

        The default prefix is "openai-chat". The prefix only sets `Model.name`: the model is served
        over whichever protocol a request uses.
        """
        prefix, _, model_name = (name or f"fake{next(self._model_numbers)}").rpartition(":")
        self._models[model_name] = Model(f"{prefix or 'openai-chat'}:{model_name}")
        return self._models[model_name]

    async def handle(self, request):
        for protocol in PROTOCOLS.values():
            if match := re.fullmatch(protocol.PATH_PATTERN, request.path):
                body = await request.json()
                model_name = match.groupdict().get("model") or body["model"]
                return await self._generate(protocol, model_name, body, len(await request.read()))
        return web.Response(status=501, text=f"The fake model server has no path {request.path}.")

    async def _generate(self, protocol, model_name, body, body_bytes):
        model = self._models.get(model_name)
        if model is None:
            return protocol.render_error(
                ProviderError.UNKNOWN_MODEL, model_name, 0, 0
            ).to_response()
        request = protocol.parse_request(body)
        request.rejection = next(protocol.find_violations(request), None)
        if body_bytes > model.max_request_bytes:
            request.rejection = model.overflow_error
        model.requests.append(request)

        match reply := request.rejection or await asyncio.to_thread(model.respond, request):
            case Status():
                return reply.to_response()
            case ProviderError():
                token_count = body_bytes // _BYTES_PER_TOKEN
                token_limit = model.max_request_bytes // _BYTES_PER_TOKEN
                return protocol.render_error(
                    reply, model_name, token_count, token_limit
                ).to_response()
            case GatewayFault():
                return render_fault(reply, protocol, request, model_name)
            case list():
                reply = Reply(calls=reply)
            case str() | None:
                reply = Reply(reply)
        return protocol.render_reply(reply, request, model_name)
