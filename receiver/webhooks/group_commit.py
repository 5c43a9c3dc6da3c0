"""Group commit: concurrent requests share one INSERT."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from psycopg import OperationalError
from psycopg.errors import ReadOnlySqlTransaction
from psycopg_pool import PoolTimeout

from wakeline.core.database import DATABASE_ERRORS, Database
from wakeline.core.database_faults import DatabaseFault, classify_database_error
from wakeline.core.errors import UnavailableError
from wakeline.core.periodic import log_error
from wakeline.models.events.log import NewEvent, append_events
from wakeline.providers.presets.base import MIB

MAX_QUEUED_BYTES = 256 * MIB
TARGET_GROUP_BYTES = 4 * MIB
COMMIT_TIMEOUT_SECONDS = 10


@dataclass(slots=True)
class _PendingWrite:
    events: list[NewEvent]
    size_bytes: int
    committed: asyncio.Future[list[bool]]


class GroupCommitWriter:
    """Batches without a timer: a group is the requests queued during the previous commit."""

    def __init__(self, db: Database, on_commit: Callable[[], None]) -> None:
        self._db = db
        self._on_commit = on_commit
        self._queue: deque[_PendingWrite] = deque()
        self._queued_bytes = 0
        self._logged_fault: DatabaseFault | None = None  # since the last commit
        self._writer_task: asyncio.Task[None] | None = None

    def store(self, events: list[NewEvent], size_bytes: int) -> asyncio.Future[list[bool]]:
        """Queue `events`, which came from a request body of `size_bytes`.

        The future resolves after the commit, to one flag per event: True if it was inserted, False
        if it was a duplicate. Raises `UnavailableError` if `MAX_QUEUED_BYTES` would be exceeded.
        """
        if self._queued_bytes + size_bytes > MAX_QUEUED_BYTES:
            raise UnavailableError("The database write queue is full. Retry the request later.")
        loop = asyncio.get_running_loop()
        pending = _PendingWrite(events, size_bytes, loop.create_future())
        self._queue.append(pending)
        self._queued_bytes += size_bytes
        if self._writer_task is None:
            self._writer_task = loop.create_task(self._write_until_empty())
        return pending.committed

    async def _write_until_empty(self) -> None:
        try:
            while self._queue:
                await self._write_group(self._dequeue_group(TARGET_GROUP_BYTES))
        finally:
            self._writer_task = None

    def _dequeue_group(self, target_bytes: float) -> list[_PendingWrite]:
        group: list[_PendingWrite] = []
        size_bytes = 0
        while self._queue and size_bytes < target_bytes:
            group.append(self._queue.popleft())
            size_bytes += group[-1].size_bytes
        self._queued_bytes -= size_bytes
        return group

    async def _write_group(self, group: list[_PendingWrite]) -> None:
        try:
            async with asyncio.timeout(COMMIT_TIMEOUT_SECONDS):
                inserted = await self._append_with_retry([*pending.events for pending in group])
        except DATABASE_ERRORS as error:
            if (fault := classify_database_error(error)) is not self._logged_fault:
                log_error("storing events", error)
                self._logged_fault = fault
            # Fail the queued requests too: each group would wait as long for the same error.
            _fail_group(group + self._dequeue_group(MAX_QUEUED_BYTES), error)
        except Exception as error:
            if len(group) == 1:
                _fail_group(group, error)
                return
            for pending in group:  # an invalid request must not fail the rest of its group
                await self._write_group([pending])
        else:
            start, self._logged_fault = 0, None
            for pending in group:
                end = start + len(pending.events)
                if not pending.committed.done():
                    pending.committed.set_result(inserted[start:end])
                start = end
            if any(inserted):
                self._on_commit()

    async def _append_with_retry(self, events: list[NewEvent]) -> list[bool]:
        try:
            return await append_events(self._db, events)
        except PoolTimeout:
            raise
        except OperationalError, ReadOnlySqlTransaction:
            # The pooled connection may be stale, and some senders never retry a 503.
            return await append_events(self._db, events)


def _fail_group(group: list[_PendingWrite], error: Exception) -> None:
    for pending in group:
        if not pending.committed.done():
            pending.committed.set_exception(error)
