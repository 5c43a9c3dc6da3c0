"""The context of one MCP request: its principal, dialect, parameters and services."""

import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from mcp.server.context import HandlerResult, ServerRequestContext

from wakeline.core.http.webhook_client import WebhookClient
from wakeline.core.principal import Principal, Scope
from wakeline.models.auth import api_keys
from wakeline.models.deliveries.event_filter import Selection
from wakeline.models.services import Services
from wakeline.models.spec.config import Config
from wakeline.models.subscriptions import cursors, log_reader
from wakeline.models.subscriptions.cursors import ReadStart
from wakeline.models.subscriptions.log_reader import EventPage
from wakeline.providers import json_codec
from wakeline.providers.mcp_events import Dialect, EventsError, get_declared_dialect
from wakeline.receiver.mcp.log_poller import LogPoller

type Json = dict[str, Any]
SdkContext = ServerRequestContext[Any, Any]

_CLIENT_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"


@dataclass
class McpRequest:
    services: Services
    webhook_client: WebhookClient
    log_poller: LogPoller
    sdk_context: SdkContext

    @property
    def principal(self) -> Principal:
        assert self.sdk_context.request is not None
        principal: Principal = self.sdk_context.request.user
        return principal

    @property
    def params(self) -> Mapping[str, Any]:
        return self.sdk_context.params or {}

    @cached_property
    def dialect(self) -> Dialect:
        """The key's dialect, else the declared one (optional, and beta only), else `draft`."""
        capabilities = json_codec.get_path(self.params, "_meta", _CLIENT_CAPABILITIES_KEY)
        declared = get_declared_dialect(capabilities) if isinstance(capabilities, dict) else None
        return self.principal.dialect or declared or "draft"

    def require_scope(self, *accepted_scopes: Scope) -> None:
        if self.principal.scopes.isdisjoint(accepted_scopes):
            scope_names = " or ".join(map(repr, accepted_scopes))
            message = f"This method requires a key with the {scope_names} scope."
            raise EventsError("forbidden", message, required=accepted_scopes[0])

    async def load_config(self) -> Config:
        await self.services.config_store.refresh()
        return self.services.config_store.config

    async def follow_log(
        self,
        selection: Selection,
        start: ReadStart,
        get_timeout_seconds: Callable[[], float],
        limit: int,
    ) -> AsyncGenerator[EventPage]:
        """Yield pages of up to `limit` events from `start`, until the receiver stops.

        Waits at most `get_timeout_seconds()` for the log to change, so a page may be empty.
        Raises `EventsError` if the key is revoked or loses a source of `selection`.
        """
        db = self.services.db
        while True:
            change_token = self.log_poller.change_token
            page = await log_reader.read_page(db, selection, start, limit)
            # Checked after the read, so that no event stored after a revocation is sent.
            await api_keys.require_active_key(db, self.principal, selection)
            yield page
            if self.log_poller.stop.is_set():
                return
            if not page.has_more:
                await self.log_poller.wait_for_change(change_token, get_timeout_seconds())
            # Revalidate the cursor, because a failover can rewind the log during a stream.
            start = await cursors.resolve_start(db, selection, str(page.through))


type Handler = Callable[[McpRequest], Awaitable[HandlerResult]]
type HandlersByMethod = dict[str, Handler]


class Deadline:
    def __init__(self, timeout_seconds: float) -> None:
        self._timeout_seconds = timeout_seconds
        self.restart()

    def restart(self) -> None:
        self._expires_at = time.monotonic() + self._timeout_seconds

    def get_remaining_seconds(self) -> float:
        return max(0, self._expires_at - time.monotonic())
