"""Recovery from a Python agent that blocks the event loop, such as by a loop in an async tool.

After `RELIEF_SECONDS`, a thread routes events and hands the neighbouring turns to other workers.
After `INTERRUPT_SECONDS`, the blocking code gets an exception. If that has no effect, the process
exits, so that its supervisor replaces it.
"""

import asyncio
import os
import signal
import threading
import time
from collections.abc import Collection
from contextlib import AsyncExitStack
from types import FrameType
from typing import Self

import structlog

from wakeline.core.database import Database
from wakeline.core.periodic import log_error, run_periodically
from wakeline.models.config.store import ConfigStore
from wakeline.models.restores.detection import RestoreDetector
from wakeline.models.routing.router import Router
from wakeline.models.services import Services
from wakeline.models.stats.worker_heartbeats import list_live_workers
from wakeline.models.turns.attempts import requeue_unless_writing
from wakeline.worker.leases import Lease, current_lease

RELIEF_SECONDS = 5
INTERRUPT_SECONDS = 60  # the default timeout of a Python tool
_MAX_SECONDS_AFTER_STOP_SIGNAL = 10
_EXIT_SECONDS = 10  # after the first interruption
_TICK_SECONDS = 0.5

_REQUEUE_REASON = "Another turn blocked its worker's event loop, so it will resume on another."

log = structlog.get_logger()


class BlockedLoopError(Exception):
    def __init__(self, seconds: int) -> None:
        super().__init__(
            f"The code blocked the worker's event loop for {seconds} s. "
            "Make it a `def` tool, or move the work to `asyncio.to_thread`."
        )


class BlockedLoopGuard:
    def __init__(self, services: Services, worker_name: str, leases: set[Lease]) -> None:
        self._services = services
        self._worker_name = worker_name
        self._leases = leases
        self._ticked_at = time.monotonic()
        # Alarms are counted instead of time, so that a suspended process does not appear blocked.
        self._alarm_count = 0
        self._max_alarm_count: float = INTERRUPT_SECONDS
        self._has_alarm = threading.current_thread() is threading.main_thread()
        self._stop = threading.Event()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        self._loop = asyncio.get_running_loop()
        if self._has_alarm:
            # The event loop still gets the stop signals, through its wake-up file descriptor.
            signal.signal(signal.SIGALRM, self._handle_alarm)
            for signal_number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signal_number, self._handle_stop_signal)
            self._stack.callback(signal.setitimer, signal.ITIMER_REAL, 0)
        await self._stack.enter_async_context(run_periodically(_TICK_SECONDS, self._record_tick))
        threading.Thread(target=self._watch_loop, name="blocked-loop", daemon=True).start()
        return self

    async def __aexit__(self, *_: object) -> None:
        self._stop.set()
        await self._stack.aclose()

    async def _record_tick(self) -> None:
        self._ticked_at, self._alarm_count = time.monotonic(), 0
        if self._has_alarm:
            signal.setitimer(signal.ITIMER_REAL, 1, 1)

    def _handle_stop_signal(self, signal_number: int, frame: FrameType | None) -> None:
        seconds = min(self._services.settings.shutdown_seconds, _MAX_SECONDS_AFTER_STOP_SIGNAL)
        self._max_alarm_count = min(self._max_alarm_count, self._alarm_count + max(seconds, 2))

    def _handle_alarm(self, signal_number: int, frame: FrameType | None) -> None:
        """Runs inside the blocking code, once a second."""
        self._alarm_count += 1
        if self._alarm_count >= self._max_alarm_count + _EXIT_SECONDS:
            os.write(2, b'{"event": "the event loop is blocked: exiting", "level": "error"}\n')
            os._exit(1)
        if self._alarm_count >= self._max_alarm_count and current_lease.get():
            raise BlockedLoopError(self._alarm_count)

    def _watch_loop(self) -> None:
        while not self._stop.wait(1):
            if blocking := self._find_blocking_lease():
                log.warning("a turn blocks the event loop", turn_id=str(blocking.attempt.id))
                try:
                    asyncio.run(self._relieve_loop(blocking))
                except Exception as error:
                    log_error("relieving a blocked event loop", error)

    def _find_blocking_lease(self) -> Lease | None:
        if time.monotonic() - self._ticked_at < RELIEF_SECONDS:
            return None
        task = asyncio.current_task(self._loop)
        return task.get_context().get(current_lease) if task else None

    async def _relieve_loop(self, blocking: Lease) -> None:
        """Runs on this thread's own event loop, until the worker's is free again."""
        async with self._services.create_pool(size=1) as db:
            detector = RestoreDetector(db)
            detector.mark = self._services.restore_detector.mark
            router = Router(db, ConfigStore(db, self._services.settings.cipher), detector)
            while self._find_blocking_lease() is blocking:
                if any(other.name != self._worker_name for other in await list_live_workers(db)):
                    await self._requeue_turns(db, self._leases.copy() - {blocking})
                if not (await router.route_batch()).has_more:
                    await asyncio.sleep(1)

    async def _requeue_turns(self, db: Database, leases: Collection[Lease]) -> None:
        for lease in leases:
            if lease.is_valid and await requeue_unless_writing(db, lease.attempt, _REQUEUE_REASON):
                lease.valid_until = 0
                self._loop.call_soon_threadsafe(lease.on_lost)
