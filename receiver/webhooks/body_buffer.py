"""Reading request bodies under one memory limit.

An incomplete body is unverified, so any client can fill the buffer. Evicting the oldest body,
instead of rejecting the newest, keeps stalled uploads from blocking a sender that makes progress.
"""

import asyncio
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from starlette.types import Message, Receive

from wakeline.providers.presets.base import MIB
from wakeline.providers.signatures import RequestRejectedError

MAX_BUFFERED_BYTES = 256 * MIB  # total of all incomplete request bodies


class BodyEvictedError(RequestRejectedError):
    def __init__(self, size_bytes: int) -> None:
        super().__init__(
            "evicted",
            "The buffer for incomplete request bodies is full, and this one was the oldest. "
            f"It was dropped after {size_bytes} bytes. Send the request again.",
            503,
        )


@dataclass(eq=False, slots=True)
class _Upload:
    timeout: asyncio.Timeout  # has no deadline until an eviction interrupts the reader with it
    chunks: list[bytes] = field(default_factory=list)
    size_bytes: int = 0


class BodyBuffer:
    def __init__(self) -> None:
        self._uploads: OrderedDict[_Upload, None] = OrderedDict()  # oldest first
        self._buffered_bytes = 0

    async def read_body(self, headers: dict[str, str], receive: Receive, max_bytes: int) -> bytes:
        """Return the body. The HTTP protocol enforces the read timeout.

        Raises `RequestRejectedError` if it exceeds `max_bytes`, is incomplete, or is evicted.
        """
        if int(headers.get("content-length") or 0) > max_bytes:
            raise _build_too_large_error(max_bytes)
        message = await receive()
        if message.get("more_body") is False and len(message["body"]) <= max_bytes:
            body: bytes = message["body"]
            return body
        return await self._read_chunks(message, receive, max_bytes)

    async def _read_chunks(self, message: Message, receive: Receive, max_bytes: int) -> bytes:
        """Return the body that starts with `message`, counting it against the buffer's limit."""
        upload = _Upload(asyncio.timeout(None))
        self._uploads[upload] = None
        try:
            with suppress(TimeoutError):
                async with upload.timeout:
                    # A chunk can arrive between an eviction and the expiry of `upload.timeout`.
                    while upload in self._uploads:
                        self._append_chunk(upload, message, max_bytes)
                        if not message["more_body"]:
                            return b"".join(upload.chunks)
                        self._evict_oldest_uploads()
                        message = await receive()
        finally:
            self._release_upload(upload)
        raise BodyEvictedError(upload.size_bytes)

    def _append_chunk(self, upload: _Upload, message: Message, max_bytes: int) -> None:
        if message["type"] == "http.disconnect":
            raise RequestRejectedError(
                "incomplete",
                f"The sender disconnected or timed out after {upload.size_bytes} bytes "
                "of the body.",
                408,
            )
        upload.chunks.append(chunk := message["body"])
        upload.size_bytes += len(chunk)
        self._buffered_bytes += len(chunk)
        if upload.size_bytes > max_bytes:
            raise _build_too_large_error(max_bytes)

    def _evict_oldest_uploads(self) -> None:
        while self._buffered_bytes > MAX_BUFFERED_BYTES:
            oldest = next(iter(self._uploads))
            self._release_upload(oldest)
            oldest.timeout.reschedule(0)

    def _release_upload(self, upload: _Upload) -> None:
        """Free the chunks of `upload`. Idempotent."""
        if upload in self._uploads:
            del self._uploads[upload]
            self._buffered_bytes -= upload.size_bytes
            upload.chunks.clear()


def _build_too_large_error(max_bytes: int) -> RequestRejectedError:
    return RequestRejectedError(
        "too_large", f"The request body exceeds the limit of {max_bytes // MIB} MiB.", 413
    )
