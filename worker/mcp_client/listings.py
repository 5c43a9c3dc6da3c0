"""A server's tool list, cached so that a server that is down holds only the turns that call it."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass

from mcp import Client, types
from pydantic import BaseModel
from pydantic_ai.tools import ToolAnnotations, ToolDefinition

from wakeline.core.database import TRANSIENT_DATABASE_ERRORS
from wakeline.core.encryption import DecryptionError
from wakeline.models.spec.agent import Server as ServerSpec
from wakeline.models.turns.tool_listings import ToolListingStore
from wakeline.worker.mcp_client.connection import ServerUnreachableError

_TTL_SECONDS = 60
_REFRESH_WAIT_SECONDS = 2  # then callers use the previous listing, and the refresh continues
_MAX_PAGES = 100

type Tools = dict[str, ToolDefinition]  # by "server.tool"


@dataclass(eq=False)
class ToolListing:
    tools: Tools


class _StoredListing(BaseModel):
    url: str | None
    command: list[str] | None
    tools: Tools


class ListingCache:
    def __init__(
        self,
        name: str,
        spec: ServerSpec,
        fetch_tools: Callable[[], Awaitable[Tools]],
        store: ToolListingStore | None,
    ) -> None:
        self._name = name
        self._spec = spec
        self._fetch_tools = fetch_tools
        self._store = store
        self._listing: ToolListing | None = None
        self._refresh: asyncio.Task[ServerUnreachableError | None] | None = None
        self._refresh_started_at = 0.0

    async def get_listing(self) -> ToolListing:
        """Raise `ServerUnreachableError` only if no worker has ever listed the tools."""
        refresh, now = self._refresh, time.monotonic()
        is_stale = not self._listing or now - self._refresh_started_at > _TTL_SECONDS
        if refresh is None or (refresh.done() and is_stale):
            refresh = self._refresh = asyncio.create_task(self._update_listing(), context=Context())
            self._refresh_started_at = now
        wait_seconds = self._refresh_started_at + _REFRESH_WAIT_SECONDS - now
        if not refresh.done() and wait_seconds > 0:
            await asyncio.wait([refresh], timeout=wait_seconds)
        if not self._listing and (stored := await self._load_listing()):
            self._listing = self._listing or stored
        if not self._listing and (error := await asyncio.shield(refresh)):
            raise error
        assert self._listing
        return self._listing

    async def _update_listing(self) -> ServerUnreachableError | None:
        try:
            tools = await self._fetch_tools()
        except ServerUnreachableError as error:
            return error
        if self._listing and self._listing.tools == tools:
            return None
        self._listing = ToolListing(tools)
        if self._store:
            stored = _StoredListing(url=self._spec.url, command=self._spec.command, tools=tools)
            with suppress(*TRANSIENT_DATABASE_ERRORS):
                await self._store.save_listing(self._name, stored.model_dump_json().encode())
        return None

    async def _load_listing(self) -> ToolListing | None:
        with suppress(DecryptionError, *TRANSIENT_DATABASE_ERRORS):
            if self._store and (data := await self._store.load_listing(self._name)):
                stored = _StoredListing.model_validate_json(data)
                if (stored.url, stored.command) == (self._spec.url, self._spec.command):
                    return ToolListing(stored.tools)
        return None


async def fetch_all_tools(client: Client, server: str) -> Tools:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(_MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if (cursor := page.next_cursor) is None:
            break
    return {f"{server}.{tool.name}": _to_definition(tool) for tool in tools}


def _to_definition(tool: types.Tool) -> ToolDefinition:
    annotations = tool.annotations or types.ToolAnnotations()
    return ToolDefinition(
        name=tool.name,
        description=tool.description,
        parameters_json_schema=tool.input_schema,
        annotations=ToolAnnotations(
            read_only=annotations.read_only_hint, idempotent=annotations.idempotent_hint
        ),
    )
