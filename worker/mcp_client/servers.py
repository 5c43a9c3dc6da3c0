"""The worker's MCP servers: one long-lived connection to each, replaced when it breaks."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self
from urllib.parse import urlsplit

from mcp import Client, types
from pydantic_ai.messages import BinaryContent

from wakeline.core.periodic import run_periodically
from wakeline.models.auth.oauth_client_store import OAuthClientStore
from wakeline.models.config.store import ConfigStore
from wakeline.models.services import CONFIG_POLL_SECONDS
from wakeline.models.spec.agent import Server as ServerSpec
from wakeline.models.turns.tool_listings import ToolListingStore
from wakeline.providers.tool_errors import Effect, ErrorResult, classify_error_result
from wakeline.providers.tool_servers import GENERIC_PROFILE, ServerProfile, find_profile
from wakeline.worker.leases import current_lease
from wakeline.worker.mcp_client.circuit_breaker import CircuitBreaker
from wakeline.worker.mcp_client.connection import (
    Connection,
    ServerUnreachableError,
    Tap,
    capture_http_exchange,
)
from wakeline.worker.mcp_client.errors import classify_request_error, is_session_lost
from wakeline.worker.mcp_client.listings import ListingCache, ToolListing, Tools, fetch_all_tools
from wakeline.worker.mcp_client.outcome import ToolCallError
from wakeline.worker.mcp_client.results import convert_result, get_result_text

_PROBE_TIMEOUT_SECONDS = 5


class Server:
    def __init__(
        self,
        name: str,
        spec: ServerSpec,
        config_store: ConfigStore,
        oauth_store: OAuthClientStore,
        open_connections: set[Connection],
        listing_store: ToolListingStore | None = None,
    ) -> None:
        self.name = name
        self.spec = spec
        self._config_store = config_store
        self._auth = (
            oauth_store.create_auth(name, spec.url, spec.headers)
            if spec.oauth and spec.url
            else None
        )
        self._open_connections = open_connections
        self._reported_name: str | None = None
        self._connection: Connection | None = None
        self._listings = ListingCache(name, spec, self._fetch_tools, listing_store)
        self.circuit_breaker = CircuitBreaker(self._probe_server)

    @property
    def profile(self) -> ServerProfile:
        """Whose server this is: by its `provider`, its sources, or else its address and names."""
        spec, sources = self.spec, self._config_store.config.sources.values()
        return find_profile(
            [
                spec.provider,
                *(source.provider for source in sources if source.server == self.name),
                urlsplit(spec.url or "").hostname,
                self._reported_name,
                self.name,
            ]
        )

    async def connect(self) -> Connection:
        if self._connection is None or self._connection.needs_replacement:
            self._connection = self.open_connection()
        connection = self._connection
        await connection.wait_until_ready()
        return connection

    def open_connection(self, tap: Tap | None = None) -> Connection:
        """Open a separate connection, which the caller closes."""
        connection = Connection(self.name, self.spec, self._auth, tap)
        self._open_connections.add(connection)
        connection.task.add_done_callback(lambda _: self._open_connections.remove(connection))
        return connection

    def retire(self) -> None:
        if self._connection:
            self._connection.retire()

    async def list_tools(self) -> ToolListing:
        return await self._listings.get_listing()

    async def call_for_model(
        self, tool: str, arguments: dict[str, Any], untrusted: object
    ) -> str | list[str | BinaryContent]:
        """Return the result in the form that the model gets, or raise `ToolCallError`."""
        try:
            result = await self.call_tool(tool, arguments, untrusted=untrusted)
        except ToolCallError as request_error:
            raise self._apply_trust(request_error) from request_error.__cause__
        if result.is_error:
            text = get_result_text(result)
            error = self.classify_error(ErrorResult(text, result.structured_content, untrusted))
            if error.effect is not Effect.DONE:
                raise error
        return convert_result(result)

    def classify_error(self, error: ErrorResult) -> ToolCallError:
        if classification := self.profile.classify_error(error):
            return ToolCallError.from_error_result(error.full_text, classification)
        classification = classify_error_result(error)
        return self._apply_trust(ToolCallError.from_error_result(error.full_text, classification))

    def _apply_trust(self, error: ToolCallError) -> ToolCallError:
        """`trust_errors` covers the errors that the server returns, and not a lost response."""
        is_ambiguous = error.effect in (Effect.UNCONFIRMED, Effect.UNKNOWN)
        if self.spec.trust_errors and error.classification and is_ambiguous:
            return replace(error, effect=Effect.REFUSED)
        return error

    async def fit_arguments(self, tool: str, arguments: Mapping[str, Any]) -> dict[str, Any] | None:
        """Return the non-null `arguments` that `tool` declares, or None if it does not exist."""
        if (definition := (await self.list_tools()).tools.get(f"{self.name}.{tool}")) is None:
            return None
        declared = definition.parameters_json_schema.get("properties") or {}
        return {name: v for name, v in arguments.items() if v is not None and name in declared}

    async def call_tool(
        self,
        tool: str,
        arguments: dict[str, Any],
        extra_timeout: timedelta = timedelta(0),
        untrusted: object = None,
    ) -> types.CallToolResult:
        """Return the raw result, even an error. `extra_timeout` is for a tool that long-polls."""
        return await self.request(
            lambda client: client.call_tool(tool, arguments), extra_timeout, untrusted
        )

    async def request[T](
        self,
        send: Callable[[Client], Awaitable[T]],
        extra_timeout: timedelta = timedelta(0),
        untrusted: object = None,
    ) -> T:
        """Call `send`. If there is no result, raise `ToolCallError` from the SDK's error."""
        for is_last_attempt in (False, True):
            try:
                connection = await self.connect()
            except ServerUnreachableError as error:
                raise ToolCallError(Effect.UNSENT, str(error)) from error
            if (lease := current_lease.get()) and not lease.is_valid:
                raise ToolCallError(
                    Effect.UNSENT, "The lease expired while the server was reconnected."
                )
            with connection.acquire_client() as client, capture_http_exchange() as exchange:
                try:
                    async with asyncio.timeout((self.spec.timeout + extra_timeout).total_seconds()):
                        return await send(client)
                except Exception as error:
                    if is_session_lost(error, exchange):
                        connection.retire()
                        if not is_last_attempt:
                            continue
                    raise classify_request_error(error, exchange, self.name, untrusted) from error
        raise AssertionError("the last attempt returns or raises")

    async def _fetch_tools(self) -> Tools:
        connection = await self.connect()
        try:
            with connection.acquire_client() as client, capture_http_exchange() as exchange:
                async with asyncio.timeout(self.spec.timeout.total_seconds()):
                    tools = await fetch_all_tools(client, self.name)
                self._reported_name = client.server_info.name if client.server_info else None
        except Exception as error:
            connection.retire()
            detail = classify_request_error(error, exchange, self.name).text
            raise ServerUnreachableError(
                f"The server {self.name} did not list its tools: {detail}"
            ) from error
        return tools

    async def _probe_server(self) -> bool:
        with suppress(ServerUnreachableError, TimeoutError):
            async with asyncio.timeout(_PROBE_TIMEOUT_SECONDS):
                await self._fetch_tools()
                return True
        return False


class Servers:
    """The configured servers. One that is changed or removed finishes its calls, then closes."""

    def __init__(
        self,
        config_store: ConfigStore,
        oauth_store: OAuthClientStore,
        listing_store: ToolListingStore | None = None,
    ) -> None:
        self._listing_store = listing_store
        self._oauth_store = oauth_store
        self._config_store = config_store
        self._servers: dict[str, Server] = {}
        self._open_connections: set[Connection] = set()  # the retired ones too
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._stack.enter_async_context(
            run_periodically(CONFIG_POLL_SECONDS, self._drop_outdated_servers)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()
        await asyncio.gather(*(connection.close() for connection in self._open_connections))

    def __getitem__(self, name: str) -> Server:
        self._drop_if_outdated(name)
        if name not in self._servers:
            if (spec := self._config_store.config.servers.get(name)) is None:
                raise ServerUnreachableError(
                    f"The server {name} was removed from the config, or is unreadable."
                )
            self._servers[name] = Server(
                name,
                spec,
                self._config_store,
                self._oauth_store,
                self._open_connections,
                self._listing_store,
            )
        return self._servers[name]

    def get_profile(self, name: str) -> ServerProfile:
        return self[name].profile if name in self._config_store.config.servers else GENERIC_PROFILE

    @contextmanager
    def get_or_recreate(self, name: str, previous_spec: ServerSpec) -> Iterator[Server]:
        """Yield the server `name`, or a temporary one for `previous_spec` if it has changed."""
        current = self._config_store.config.servers.get(name)
        if current and (current.url, current.command) == (previous_spec.url, previous_spec.command):
            yield self[name]
            return
        server = Server(
            name, previous_spec, self._config_store, self._oauth_store, self._open_connections
        )
        try:
            yield server
        finally:
            server.retire()

    async def _drop_outdated_servers(self) -> None:
        for name in list(self._servers):
            self._drop_if_outdated(name)

    def _drop_if_outdated(self, name: str) -> None:
        server = self._servers.get(name)
        if server and server.spec is not self._config_store.config.servers.get(name):
            self._servers.pop(name).retire()
