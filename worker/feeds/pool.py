"""Claim feeds, run each one's reader under its lease, and record failures."""

from contextlib import AsyncExitStack, suppress
from datetime import timedelta
from typing import Self

from wakeline.core.database import TRANSIENT_DATABASE_ERRORS, Database
from wakeline.core.leases import LeaseLostError
from wakeline.core.periodic import log_error, run_periodically
from wakeline.core.task_pool import TaskPool
from wakeline.models.feeds import leases
from wakeline.models.feeds.desired_state import FeedKind, get_desired_feeds
from wakeline.models.feeds.leases import FeedLease
from wakeline.models.feeds.registrations import ProviderRegistration, decrypt_registration
from wakeline.models.services import Services
from wakeline.worker.feeds import botozap, endpoint_registration, polymorfa, subscriptions
from wakeline.worker.feeds.context import Feed
from wakeline.worker.feeds.errors import FeedError, report_failure, to_feed_error
from wakeline.worker.mcp_client.servers import Servers

_MAX_POLL_INTERVAL_SECONDS = 1
_MIN_RENEWALS_PER_LEASE = 5
_SHUTDOWN_TIMEOUT_SECONDS = 5
_DATABASE_POOL_SIZE = 4
_DEREGISTRATION_TIMEOUT = timedelta(days=1)
_NO_DELAY = timedelta(0)

_STREAM_READERS = {"botozap": botozap.follow_stream, "polymorfa": polymorfa.follow_stream}


class FeedPool:
    """Runs feeds while its `async with` block is open."""

    def __init__(self, services: Services, servers: Servers, worker_name: str) -> None:
        self._services = services
        self._servers = servers
        self._worker_name = worker_name
        self._tasks = TaskPool[FeedLease]()
        self._version_without_feeds: int | None = None  # a config version
        self._reader_db: Database | None = None  # opened when the first feed exists
        self._resources = AsyncExitStack()

    async def __aenter__(self) -> Self:
        renewal_seconds = self._services.settings.lease_seconds / _MIN_RENEWALS_PER_LEASE
        interval_seconds = min(_MAX_POLL_INTERVAL_SECONDS, renewal_seconds)
        self._polling = run_periodically(interval_seconds, self._poll_feeds)
        await self._polling.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._polling.__aexit__(None, None, None)
        await self._tasks.drain((self._tasks.cancel_task, _SHUTDOWN_TIMEOUT_SECONDS))
        await self._resources.aclose()

    async def _poll_feeds(self) -> None:
        """Renew this worker's leases, cancel the tasks that must stop, and claim the due feeds."""
        services = self._services
        db, lease_seconds = services.db, services.settings.lease_seconds
        # Only a config change creates a feed, so without feeds there is one query per version.
        version = services.config_store.version
        if version == self._version_without_feeds:
            return
        if not self._tasks and not await leases.has_feeds(db):
            self._version_without_feeds = version
            return
        if self._reader_db is None:
            # WAKELINE_PUBLIC_URL may have changed, which is detectable only at process start.
            await leases.recheck_webhook_feeds(db)
            self._reader_db = await self._resources.enter_async_context(
                services.create_pool(_DATABASE_POOL_SIZE)
            )
        if self._tasks:
            for lease in await leases.renew_feed_leases(db, list(self._tasks), lease_seconds):
                self._tasks.cancel_task(lease)
        if await services.config_store.is_missing_key(db):
            return
        log_mark = services.restore_detector.mark
        for lease in await leases.claim_feeds(db, self._worker_name, lease_seconds, log_mark):
            self._tasks.start_task(lease, self._run_and_release(self._reader_db, lease))

    async def _run_and_release(self, db: Database, lease: FeedLease) -> None:
        delay = _NO_DELAY
        # If the release fails, the lease expires and the feed is claimed again.
        with suppress(LeaseLostError, *TRANSIENT_DATABASE_ERRORS):
            try:
                delay = await self._run_feed(db, lease)
            except LeaseLostError:
                raise
            except TRANSIENT_DATABASE_ERRORS as error:
                log_error("following a feed", error)
            except Exception as error:
                delay = await self._handle_failure(db, lease, to_feed_error(error))
            finally:
                await leases.release_feed(db, lease, delay)

    async def _run_feed(self, db: Database, lease: FeedLease) -> timedelta:
        """Run the feed's reader, and return the delay until the feed is due again.

        A polling or streaming reader runs until it fails, is disconnected or is cancelled.
        """
        services = self._services
        await services.config_store.refresh()
        registration = decrypt_registration(services.settings.cipher, lease.encrypted_registration)
        if lease.removed_at:
            if registration:
                await self._deregister_feed(db, lease, registration)
            await leases.delete_feed(db, lease)
            return _NO_DELAY
        source = services.config_store.config.sources.get(lease.source)
        desired = get_desired_feeds(lease.source, source).get(lease.id)
        if not (desired and source and source.server):
            return _NO_DELAY  # removed from the config since the claim
        feed = Feed(
            services,
            self._servers,
            db,
            lease,
            source,
            self._servers[source.server],
            registration,
            cursor=None if lease.cursor is None else lease.cursor.decode(),
            cursor_fingerprint=lease.cursor_fingerprint,
        )
        if desired.subscription:
            return await subscriptions.follow_subscription(feed, desired.subscription)
        if desired.kind is FeedKind.ENDPOINT:
            return await endpoint_registration.reconcile_endpoint(feed)
        return await _STREAM_READERS[source.provider](feed)

    async def _deregister_feed(
        self, db: Database, lease: FeedLease, registration: ProviderRegistration
    ) -> None:
        """Delete `registration` at the provider, even if its server is no longer configured."""
        source = registration.source
        with self._servers.get_or_recreate(source.server or "", registration.server) as server:
            feed = Feed(self._services, self._servers, db, lease, source, server, registration)
            if subscription := get_desired_feeds(lease.source, source)[lease.id].subscription:
                await subscriptions.remove_subscription(feed, subscription)
            else:
                await endpoint_registration.remove_endpoint(feed, registration)

    async def _handle_failure(self, db: Database, lease: FeedLease, error: FeedError) -> timedelta:
        """Report `error`, and return the delay before the next attempt."""
        if lease.removed_at:
            error = error.replace_reason(
                f"The {lease.kind} was not removed at the provider; delete it there. {error}"
            )
        delay = await report_failure(self._services, db, lease, error)
        if lease.removed_at and lease.claimed_at - lease.removed_at > _DEREGISTRATION_TIMEOUT:
            await leases.delete_feed(db, lease)
        return delay
