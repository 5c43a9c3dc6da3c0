"""One connection to an MCP server, over stdio or Streamable HTTP."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any

import anyio
import httpx2
import structlog
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.streamable_http import streamable_http_client

from wakeline.core.errors import iter_leaf_errors
from wakeline.models.spec.agent import Server
from wakeline.providers import json_codec
from wakeline.worker.response_limits import MAX_MESSAGE_BYTES, ResponseLimiter

_CONNECT_TIMEOUT_SECONDS = 60  # `npx` may have a package to fetch first
_RECONNECT_DELAY_SECONDS = 0.5
_EVENT_METHOD_PREFIX = "notifications/events/"

# Receives the method and params of each MCP Events notification.
type Tap = Callable[[str, dict[str, Any]], Awaitable[None]]

log = structlog.get_logger()


class ServerUnreachableError(Exception):
    """There is no connection, so nothing was sent."""


@dataclass
class HttpExchange:
    """The HTTP response to one MCP request. The SDK reports 401, 429 and 503 alike as -32603."""

    status: int | None = None
    retry_after: str | None = None
    error_body: str = ""  # the body of a 400, which the SDK drops unless it is JSON-RPC


_exchange: ContextVar[HttpExchange | None] = ContextVar("exchange", default=None)

_extra_headers: ContextVar[Mapping[str, str] | None] = ContextVar("extra_headers", default=None)


def find_oauth_error(error: BaseException | None) -> OAuthError | None:
    """Return the OAuth error that caused `error`. Such a request was not executed."""
    while error and not isinstance(error, OAuthError):
        error = error.__cause__
    return error if isinstance(error, OAuthError) else None


def needs_login(error: BaseException) -> bool:
    return isinstance(find_oauth_error(error), AuthorizationRequiredError)


def describe_oauth_error(error: OAuthError, server: str) -> str:
    remedy = f" Run `wakeline login {server}`." if needs_login(error) else ""
    return f"The sign-in to {server} does not work: {error}.{remedy}"


@contextmanager
def add_request_headers(headers: Mapping[str, str]) -> Iterator[None]:
    """The SDK has no way to add headers to one request."""
    token = _extra_headers.set(headers)
    try:
        yield
    finally:
        _extra_headers.reset(token)


@contextmanager
def capture_http_exchange() -> Iterator[HttpExchange]:
    token = _exchange.set(exchange := HttpExchange())
    try:
        yield exchange
    finally:
        _exchange.reset(token)


async def _prepare_request(request: httpx2.Request) -> None:
    if request.method == "POST":
        request.headers.update(_extra_headers.get() or {})
        # After a 401 it is sent again with a new token, and the 401 says nothing about the resend.
        if exchange := _exchange.get():
            exchange.status = exchange.retry_after = None


async def _record_response(response: httpx2.Response) -> None:
    # The SDK sends each request in its caller's context.
    if (exchange := _exchange.get()) and response.request.method == "POST":
        exchange.status = response.status_code
        exchange.retry_after = response.headers.get("retry-after")
        if response.status_code == 400:
            exchange.error_body = (await response.aread())[:2000].decode(errors="replace")


def _patch_lone_surrogate_parsing() -> None:
    """The SDK drops a message with a lone surrogate, which would make its call's outcome unknown.

    Both transports parse through this adapter, and the SDK has no hook for it.
    """
    adapter: Any = types.jsonrpc_message_adapter
    validate_json = adapter.validate_json

    def repair_and_validate(data: str | bytes, **options: Any) -> Any:
        text = data if isinstance(data, str) else data.decode(errors="replace")
        return validate_json(json_codec.repair_surrogate_escapes(text), **options)

    adapter.validate_json = repair_and_validate


_patch_lone_surrogate_parsing()


class Connection:
    """The SDK's client must be entered and left in one task, so each connection has its own."""

    def __init__(
        self, name: str, spec: Server, auth: httpx2.Auth | None = None, tap: Tap | None = None
    ) -> None:
        self.listeners: set[asyncio.Event] = set()  # each is set when a resource has changed
        self._name = name
        self._spec = spec
        self._auth = auth
        self._tap = tap
        self._client: Client | None = None
        self._cause: OAuthError | None = None
        self._failure = "The connection closed."
        self._failed_at: float | None = None
        self._limiter = ResponseLimiter()
        self._retired = False
        self._active_request_count = 0
        self._connect_finished = asyncio.Event()
        self._close_requested = asyncio.Event()
        self.task = asyncio.create_task(self._run(), context=Context())

    async def close(self) -> None:
        self._close_requested.set()
        if self._client is None:
            self.task.cancel()
        await asyncio.wait([self.task], timeout=5)

    @property
    def needs_replacement(self) -> bool:
        """A connection failure is cached briefly, so that a backlog starts only one process."""
        if self._failed_at is not None:
            return time.monotonic() - self._failed_at > _RECONNECT_DELAY_SECONDS
        return self._retired

    async def wait_until_ready(self) -> None:
        await self._connect_finished.wait()
        if self._client is None:
            raise ServerUnreachableError(self._failure) from self._cause

    @contextmanager
    def acquire_client(self) -> Iterator[Client]:
        if self._client is None:
            raise ServerUnreachableError(self._failure)
        self._active_request_count += 1
        try:
            with self._limiter.limit_responses():
                yield self._client
        finally:
            self._active_request_count -= 1
            self._close_if_unused()

    def retire(self) -> None:
        """Accept no more calls, and close once those in flight have returned."""
        self._retired = True
        self._close_if_unused()

    def _close_if_unused(self) -> None:
        if self._retired and not self._active_request_count:
            self._close_requested.set()

    async def _run(self) -> None:
        transport = self._open_http_transport() if self._spec.url else self._open_stdio_transport()
        options: dict[str, Any] = {"cache": None, "message_handler": self._on_message}
        try:
            with capture_http_exchange() as exchange, self._limiter.limit_responses():
                async with (
                    asyncio.timeout(_CONNECT_TIMEOUT_SECONDS) as deadline,
                    # A result that does not fit its schema still means that the call was made.
                    Client(transport, validate_tool_results=False, **options) as self._client,
                ):
                    deadline.reschedule(None)
                    self._connect_finished.set()
                    await self._close_requested.wait()
        except Exception as error:
            cause = next(iter_leaf_errors(error))
            is_http_error = exchange.status is not None and exchange.status >= 400
            detail = (
                f"HTTP {exchange.status}" if is_http_error else f"{type(cause).__name__}: {cause}"
            )
            self._failure = f"The server {self._name} cannot be reached: {detail}"
            if oauth_error := find_oauth_error(cause):
                self._failure, self._cause = (
                    describe_oauth_error(oauth_error, self._name),
                    oauth_error,
                )
            log.warning("MCP connection failed", server=self._name, error=detail)
            if not self._connect_finished.is_set():
                self._failed_at = time.monotonic()
        finally:
            self._client, self._retired = None, True
            self._connect_finished.set()

    async def _on_message(self, message: object) -> None:
        if isinstance(message, types.ResourceUpdatedNotification):
            for listener in self.listeners:
                listener.set()

    @asynccontextmanager
    async def _open_http_transport(self) -> AsyncIterator[Any]:
        token = self._spec.token
        authorization = {"authorization": f"Bearer {token}"} if token else {}
        async with (
            httpx2.AsyncClient(
                # The SDK follows a redirect only within the origin, so no other one gets these.
                headers=self._spec.headers | authorization,
                timeout=httpx2.Timeout(None, connect=10),  # each call has its own deadline
                # Close idle connections before the server does, which could lose a response.
                limits=httpx2.Limits(max_keepalive_connections=100, keepalive_expiry=1.5),
                auth=self._auth,
                event_hooks={"request": [_prepare_request], "response": [_record_response]},
            ) as http,
            streamable_http_client(
                self._spec.url or "",
                http_client=http,
                max_sse_event_size=MAX_MESSAGE_BYTES,
                keep_open_on_network_error=True,
            ) as direct,
            self._relay_messages(*direct) if self._tap else nullcontext(direct) as streams,
        ):
            yield streams

    @asynccontextmanager
    async def _open_stdio_transport(self) -> AsyncIterator[Any]:
        program, *arguments = self._spec.command or []
        parameters = StdioServerParameters(command=program, args=arguments, env=self._spec.env)
        async with stdio_client(parameters) as streams, self._relay_messages(*streams) as relayed:
            yield relayed

    @asynccontextmanager
    async def _relay_messages(self, read: Any, write: Any) -> AsyncIterator[Any]:
        relay, relayed = anyio.create_memory_object_stream[Any]()

        async def relay_until_exit(messages: Any) -> None:
            # Detecting the process's exit prevents the next call from being sent to it.
            async with relay:
                try:
                    async for message in messages:
                        inner: Any = getattr(message, "message", None)
                        if self._tap and getattr(inner, "method", "").startswith(
                            _EVENT_METHOD_PREFIX
                        ):
                            await self._tap(inner.method, inner.params or {})
                        else:
                            await relay.send(message)
                except anyio.BrokenResourceError, anyio.ClosedResourceError:
                    pass
                self.retire()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(relay_until_exit, read)
            yield relayed, write
            tasks.cancel_scope.cancel()
