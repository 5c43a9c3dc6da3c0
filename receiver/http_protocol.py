"""Timeouts, size limits and a connection limit, so that clients cannot exhaust the receiver.

One periodic sweep checks the timeouts of all connections, which avoids a timer per request.

This module overrides undocumented methods of uvicorn's `HttpToolsProtocol` and reads its `cycle`,
`flow` and `pipeline`. Run tests/sources/test_limits.py before raising the version bound on uvicorn.
"""

import asyncio
import heapq
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from enum import StrEnum
from typing import Any

from httptools import HttpParserError
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from wakeline.core.periodic import run_periodically
from wakeline.providers.presets.base import MIB
from wakeline.receiver.problem_details import build_problem_response
from wakeline.receiver.webhooks.ingress import WEBHOOK_PATH_PREFIX


class WaitState(StrEnum):
    """What a connection is waiting for its client to do."""

    HEADERS = "headers"  # send the request headers
    BODY = "body"  # send the request body
    WRITE = "write"  # read the response, so that the write buffer drains
    KEEP_ALIVE = "keep-alive"  # start the next request


TIMEOUT_SECONDS: dict[WaitState, float] = {
    WaitState.HEADERS: 10,
    WaitState.BODY: 30,
    WaitState.WRITE: 30,
    WaitState.KEEP_ALIVE: 75,  # exceeds a load balancer's idle timeout, so that it closes first
}
SWEEP_INTERVAL_SECONDS = 1.0
MAX_HEADER_BYTES = 64 * 1024
MAX_API_BODY_BYTES = 5 * MIB
MAX_WEBHOOK_BODY_BYTES = 64 * MIB  # on the wire, with chunk framing and trailers
MAX_CONNECTIONS = 20_000
_RESERVED_FILE_DESCRIPTORS = 128


class _CoalescingTransport:
    """Sends the head and body of a 200 response in one write, where uvicorn uses two.

    Each write is about 10% of a webhook's CPU time.
    """

    __slots__ = ("_buffered_head", "_transport")

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._buffered_head = b""

    def write(self, data: bytes) -> None:
        if not self._buffered_head and data.startswith(STATUS_LINE[200]):
            self._buffered_head = data
        else:
            self._transport.write(self._buffered_head + data)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class LimitedHttpProtocol(HttpToolsProtocol):
    """One HTTP/1.1 connection. Ignores `Upgrade` headers and enforces this module's limits."""

    _counted_scope: Any = None  # the ASGI scope of the request that `_request_bytes` counts
    _request_bytes = 0
    _is_upgrade_request = False
    _last_snapshot: object = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._last_progress_at = time.monotonic()
        descriptor_limit = (
            resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _RESERVED_FILE_DESCRIPTORS
        )
        connection_limit = min(MAX_CONNECTIONS, max(descriptor_limit, _RESERVED_FILE_DESCRIPTORS))
        if len(self.connections) > connection_limit:
            self._evict_connections()

    def on_headers_complete(self) -> None:
        # httptools skips the body of a request with `Upgrade`, which Java sends on plain HTTP.
        parser = self.parser
        if parser.should_upgrade() and parser.should_keep_alive():
            self._is_upgrade_request = parser.get_method() != b"CONNECT"
        if self._is_upgrade_request:
            return
        super().on_headers_complete()
        if self.scope.get("path", "").startswith(WEBHOOK_PATH_PREFIX):  # its 200 always has a body
            self.cycle.transport = _CoalescingTransport(self.transport)  # type: ignore[assignment]

    def on_message_complete(self) -> None:
        if not self._is_upgrade_request:
            super().on_message_complete()
            self.cycle.more_body = False  # uvicorn leaves it True after an early response

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # skip uvicorn's keep-alive timer: the sweep enforces that timeout
            self.flow.resume_reading()

    def _unsupported_upgrade_warning(self) -> None:
        """Reparse the request head without `Upgrade`. uvicorn calls this before the body."""
        if self._is_upgrade_request:
            self._is_upgrade_request = False
            request_line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
            header_lines = (
                b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"
            )
            self.parser.feed_data(request_line + b"".join(header_lines) + b"\r\n")

    def data_received(self, data: bytes | memoryview) -> None:
        try:
            super().data_received(data)
        except HttpParserError:  # raised by the reparse in `_unsupported_upgrade_warning`
            self.send_400_response("Invalid HTTP request received.")
        if self.scope is not self._counted_scope:
            self._counted_scope, self._request_bytes = self.scope, 0
            return
        self._request_bytes += len(data)
        if self.cycle is None or self.cycle.scope is not self.scope:
            if self._request_bytes > MAX_HEADER_BYTES:
                self._abort_with_error(
                    431, f"The request headers exceed the limit of {MAX_HEADER_BYTES // 1024} KiB."
                )
        elif self._request_bytes > MAX_API_BODY_BYTES:
            # `BodyBuffer` limits the body itself. This also counts chunk framing and trailers.
            is_webhook = self.scope["path"].startswith(WEBHOOK_PATH_PREFIX)
            limit = MAX_WEBHOOK_BODY_BYTES if is_webhook else MAX_API_BODY_BYTES
            if self._request_bytes > limit:
                self._abort_with_error(
                    413, f"The request body exceeds the limit of {limit // MIB} MiB."
                )

    def enforce_timeout(self, now: float) -> None:
        """Abort the connection if, at monotonic time `now`, its wait state has timed out."""
        state = self._get_wait_state()
        # Any change in the write buffer restarts the timeout, so a long download is not aborted.
        unsent_bytes = self.transport.get_write_buffer_size() if state is WaitState.WRITE else 0
        snapshot = (state, self.cycle, unsent_bytes)
        if snapshot != self._last_snapshot:
            self._last_snapshot, self._last_progress_at = snapshot, now
        elif state and now - self._last_progress_at > TIMEOUT_SECONDS[state]:
            self._abort_with_error(
                408, f"The {state} timeout of {TIMEOUT_SECONDS[state]:g} s expired."
            )

    def _get_wait_state(self) -> WaitState | None:
        """Return the wait state, or None while the application is processing a request."""
        if self.flow.write_paused or self.transport.is_closing():
            return WaitState.WRITE
        if self.cycle and not self.cycle.response_complete:
            return WaitState.BODY if self.cycle.more_body and not self.pipeline else None
        if not self.cycle or self.cycle.scope is not self.scope:
            return WaitState.HEADERS
        return WaitState.BODY if self.cycle.more_body else WaitState.KEEP_ALIVE

    def _evict_connections(self) -> None:
        """Abort up to 10% of the connections, those that have waited longest for their clients."""
        waiting = [
            other
            for other in self.connections
            if isinstance(other, LimitedHttpProtocol) and other._get_wait_state()
        ]
        eviction_count = len(self.connections) // 10 + 1
        for other in heapq.nsmallest(
            eviction_count, waiting, lambda other: other._last_progress_at
        ):
            other.transport.abort()

    def _abort_with_error(self, status: int, detail: str) -> None:
        """Send a problem response if a request is awaiting one, then abort the connection."""
        # A client that preconnected would read an unsolicited error as its first response.
        is_response_pending = self.scope and not (
            self.cycle and self.cycle.scope is self.scope and self.cycle.response_started
        )
        if is_response_pending and not self.transport.is_closing():
            response = build_problem_response(status, detail)
            response.headers["connection"] = "close"
            head = b"".join(b"%s: %s\r\n" % header for header in response.raw_headers)
            self.transport.write(STATUS_LINE[status] + head + b"\r\n" + response.body)
        self.transport.abort()


@asynccontextmanager
async def enforce_connection_limits(server: ServerState) -> AsyncIterator[None]:
    """Raise the file descriptor limit, and enforce `TIMEOUT_SECONDS` while the block runs."""

    async def sweep_connections() -> None:
        now = time.monotonic()
        for connection in list(server.connections):
            if isinstance(connection, LimitedHttpProtocol):
                connection.enforce_timeout(now)

    # A single client can exhaust the usual default of 1,024 file descriptors.
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):
        desired_limit = max(
            soft_limit, min(hard_limit, MAX_CONNECTIONS + _RESERVED_FILE_DESCRIPTORS)
        )
        resource.setrlimit(resource.RLIMIT_NOFILE, (desired_limit, hard_limit))
    async with run_periodically(SWEEP_INTERVAL_SECONDS, sweep_connections):
        yield
