"""The context of a feed reader: its lease, its MCP server, its rate limit and its writes."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from typing import Any, Self

from wakeline.core.database import Database
from wakeline.core.expression_budget import evaluate_within_budget
from wakeline.core.wakeups import Queue
from wakeline.models.events.log import NewEvent
from wakeline.models.events.parsing import parse_feed_item
from wakeline.models.feeds import checkpoints, registrations
from wakeline.models.feeds.checkpoints import Checkpoint
from wakeline.models.feeds.desired_state import FeedKind
from wakeline.models.feeds.leases import FeedLease
from wakeline.models.feeds.registrations import ProviderRegistration
from wakeline.models.services import Services
from wakeline.models.spec.fields import Quota
from wakeline.models.spec.source import Source
from wakeline.models.turns.agent_state import acquire_call_slot
from wakeline.providers.mcp_events import Mode
from wakeline.worker.feeds.errors import FeedError, report_failure
from wakeline.worker.mcp_client.servers import Server, Servers


@dataclass
class Feed:
    """One claimed feed. Every method that writes raises `LeaseLostError` if `lease` is lost."""

    services: Services
    servers: Servers
    db: Database
    lease: FeedLease
    source: Source
    server: Server
    registration: ProviderRegistration | None
    cursor: str | None = None
    cursor_fingerprint: str | None = None  # committed with the cursor
    default_rate: Quota | None = None  # the provider's documented limit, if `rate` is not set

    @property
    def hook_url(self) -> str:
        return self.source.url or self.services.settings.get_hook_url(self.lease.source)

    @property
    def rate_limit(self) -> Quota | None:
        """Half of the server's rate, so that a backlog cannot starve the agents' tool calls."""
        server_rate = self.server.spec.rate or self.default_rate
        return server_rate and Quota(max(1, server_rate.limit // 2), server_rate.period)

    async def commit_checkpoint(
        self,
        mode: Mode,
        items: Sequence[Any] = (),
        cursor: Any = None,
        *,
        behind_since: datetime | None = None,
        expires_at: datetime | None = None,
        gap_reason: str | None = None,
        error: FeedError | None = None,
    ) -> None:
        """Store the server's `items` as events, with the `cursor` that follows them.

        The current cursor is kept unless `cursor` is a string. `error` is a failure to report that
        does not stop the reader.
        """
        events = await self._parse_items(items) if items else []
        if isinstance(cursor, str):
            self.cursor = cursor
        checkpoint = Checkpoint(
            mode,
            self.cursor,
            self.cursor_fingerprint,
            behind_since=behind_since,
            expires_at=expires_at,
            gap_reason=gap_reason,
            is_healthy=error is None,
        )
        if await checkpoints.commit_checkpoint(
            self.db, self.lease, events, checkpoint, self.services.settings.lease_seconds
        ):
            self.services.wakeups.send(Queue.ROUTE)
        if error:
            await self.report_failure(error)

    async def report_failure(self, error: FeedError) -> None:
        await report_failure(self.services, self.db, self.lease, error)

    async def save_registration(self, **changes: Any) -> ProviderRegistration:
        """Store and return the registration, updated with `changes` and the current specs."""
        specs = {"source": self.source, "server": self.server.spec}
        registration = ProviderRegistration(**dict(self.registration or {}) | specs | changes)
        await self._store_registration(registration)
        return registration

    async def clear_registration(self) -> None:
        await self._store_registration(None)

    @contextmanager
    def use_previous_server(self, registration: ProviderRegistration) -> Iterator[Self]:
        """Yield a copy of this feed with the server and credentials stored in `registration`."""
        name = registration.source.server or ""
        # An OAuth grant is looked up by server name. Without OAuth, an unconfigured name selects
        # the stored credentials instead of the current ones.
        name = name if registration.server.oauth else f"former {name}"
        with self.servers.get_or_recreate(name, registration.server) as server:
            yield replace(
                self, source=registration.source, server=server, registration=registration
            )

    async def wait_for_rate_limit(self) -> None:
        """Acquire one call from the feeds' rate limit, and one from the server's."""
        if feed_rate := self.rate_limit:
            await self._wait_for_call_slot(f"{self.server.name} feeds", feed_rate)
        if server_rate := self.server.spec.rate:
            await self._wait_for_call_slot(self.server.name, server_rate)

    async def _wait_for_call_slot(self, window_name: str, rate: Quota) -> None:
        while delay := await acquire_call_slot(self.db, window_name, rate):  # noqa: ASYNC110
            await asyncio.sleep(delay.total_seconds())

    async def _store_registration(self, registration: ProviderRegistration | None) -> None:
        cipher = self.services.settings.cipher
        await registrations.save_registration(self.db, cipher, self.lease, registration)
        self.registration = registration

    async def _parse_items(self, items: Sequence[Any]) -> list[NewEvent]:
        # Changing a source's expressions does not restart its feeds. Use the current ones, as the
        # receiver does, or one message could get two different ids.
        source_name, config_store = self.lease.source, self.services.config_store
        await config_store.refresh()
        source = config_store.config.sources.get(source_name)
        if source is None or source.provider != self.source.provider:
            source = self.source
        subscription_id = self.lease.id if self.lease.kind is FeedKind.SUBSCRIPTION else None
        parse = partial(parse_feed_item, source_name, source, subscription=subscription_id)
        return [await evaluate_within_budget(partial(parse, item)) for item in items]
