"""Limits on the memory that responses of models and tool servers use, over HTTP and stdio.

Neither the MCP SDK nor the model SDKs have such an option, so this module wraps the two functions
through which they all read. HTTP requests outside `limit_responses` are not affected.
"""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import AsyncExitStack, aclosing, contextmanager
from contextvars import ContextVar

import anyio
import httpx2
from anyio.streams.text import TextReceiveStream
from mcp.client import stdio

from wakeline.providers.presets.base import MIB

MAX_MESSAGE_BYTES = 64 * MIB
_LARGE_MESSAGE_BYTES = 256 * 1024
_CONCURRENT_LARGE_MESSAGES = 2  # for each peer. The others wait in its socket buffers.

_EVENT_END = re.compile(rb"\n\r?\n")
_TOO_LARGE = f"The response exceeded the limit of {MAX_MESSAGE_BYTES // MIB} MiB, and was cut off."


class ResponseLimiter:
    """One peer's responses: those of a tool server, or of an agent's models."""

    def __init__(self) -> None:
        self.large_message_slots = asyncio.Semaphore(_CONCURRENT_LARGE_MESSAGES)

    @contextmanager
    def limit_responses(self) -> Iterator[None]:
        with _current_limiter.set(self):
            yield


_current_limiter: ContextVar[ResponseLimiter | None] = ContextVar("limiter", default=None)
_iter_unlimited_bytes = httpx2.Response.aiter_bytes


def _iter_bytes(self: httpx2.Response, chunk_size: int | None = None) -> AsyncGenerator[bytes]:
    chunks = _iter_unlimited_bytes(self, chunk_size)
    if (limiter := _current_limiter.get()) is None:
        return chunks
    is_event_stream = self.headers.get("content-type", "").startswith("text/event-stream")
    return _limit_chunks(chunks, limiter, is_event_stream)


async def _limit_chunks(
    chunks: AsyncGenerator[bytes], limiter: ResponseLimiter, is_event_stream: bool
) -> AsyncGenerator[bytes]:
    """Yield `chunks`, which are decompressed. In an event stream, each event is one message."""
    size_bytes = 0
    async with aclosing(chunks), AsyncExitStack() as slot:
        async for chunk in chunks:
            if is_event_stream and _EVENT_END.search(chunk):
                size_bytes = 0
                await slot.aclose()
            else:
                if size_bytes <= _LARGE_MESSAGE_BYTES < size_bytes + len(chunk):
                    await slot.enter_async_context(limiter.large_message_slots)
                if (size_bytes := size_bytes + len(chunk)) > MAX_MESSAGE_BYTES:
                    raise httpx2.StreamError(_TOO_LARGE)
            yield chunk


class _LimitedLineStream(TextReceiveStream):
    """A stdio server's output. A line over the limit ends the connection."""

    _line_length = 0

    async def receive(self) -> str:
        text = await super().receive()
        _, newline, tail = text.rpartition("\n")
        self._line_length = len(tail) + (0 if newline else self._line_length)
        if self._line_length > MAX_MESSAGE_BYTES:
            raise anyio.BrokenResourceError(_TOO_LARGE)
        return text


httpx2.Response.aiter_bytes = _iter_bytes  # type: ignore[method-assign]
stdio.TextReceiveStream = _LimitedLineStream  # type: ignore[attr-defined]
