"""Renewing turn leases in a separate thread, so that a busy event loop does not lose them."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Self

from wakeline.core.database import Database
from wakeline.core.leases import LeaseLostError, Renewal
from wakeline.core.periodic import run_periodically
from wakeline.core.settings import Settings
from wakeline.models.turns.scheduler import TURN_LEASES, Attempt

RENEWALS_PER_LEASE = 5
_RENEWAL_TIMEOUT_SECONDS = 5  # a connection to a primary that has vanished gives no error


@dataclass(eq=False)
class Lease:
    """Its times are of `time.monotonic`."""

    attempt: Attempt
    valid_until: float  # never later than the expiry in the database, and 0 once it is lost
    renew_until: float  # after this the turn counts as stuck, and another worker may claim it
    on_lost: Callable[[], None] = lambda: None

    @property
    def is_valid(self) -> bool:
        return time.monotonic() < self.valid_until

    async def wait_for_renewal(self) -> None:
        """Wait until a lapsed lease is valid again. Raise `LeaseLostError` if it never will be."""
        while not self.is_valid:
            if not self.valid_until or time.monotonic() > self.renew_until:
                raise LeaseLostError
            await asyncio.sleep(0.05)


# The lease of the turn that the current task belongs to.
current_lease: ContextVar[Lease | None] = ContextVar("current_lease", default=None)


class LeaseKeeper:
    def __init__(self, settings: Settings) -> None:
        self.leases: set[Lease] = set()
        self._lease_seconds = settings.lease_seconds
        self._database_url = settings.get_required("database_url")
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=lambda: asyncio.run(self._renew_until_stopped()), name="leases", daemon=True
        )

    async def __aenter__(self) -> Self:
        self._owner_loop = asyncio.get_running_loop()
        self._thread.start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop.set()
        await asyncio.to_thread(self._thread.join, 3)

    async def _renew_until_stopped(self) -> None:
        async with (
            Database(self._database_url, size=1, timeout_seconds=2) as self._db,
            run_periodically(self._lease_seconds / RENEWALS_PER_LEASE, self._renew_leases),
        ):
            await asyncio.to_thread(self._stop.wait)

    async def _renew_leases(self) -> None:
        requested_at = time.monotonic()
        leases = [lease for lease in self.leases.copy() if requested_at < lease.renew_until]
        if not leases:
            return
        tokens = [(lease.attempt.id, lease.attempt.attempt) for lease in leases]
        async with asyncio.timeout(_RENEWAL_TIMEOUT_SECONDS):
            renewals = await TURN_LEASES.renew_leases(self._db, tokens, self._lease_seconds)
        for lease, renewal in zip(leases, renewals, strict=True):
            if renewal is Renewal.RENEWED and lease.valid_until:
                lease.valid_until = requested_at + self._lease_seconds
            elif renewal is Renewal.LOST:
                lease.valid_until = 0
                self._owner_loop.call_soon_threadsafe(lease.on_lost)
