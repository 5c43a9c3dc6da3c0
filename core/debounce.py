"""Coalescing a burst of requests into few calls, without delaying the first."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

# The interval between two calls. It doubles while a burst lasts.
_MIN_INTERVAL_SECONDS = 0.004
_MAX_INTERVAL_SECONDS = 0.032
_BURST_GAP_SECONDS = 0.008  # an idle period of this length ends a burst


class Debouncer:
    """Calls `callback`, which must not raise, at least once after each `request_call`."""

    def __init__(self, callback: Callable[[], Awaitable[None]]) -> None:
        self._callback = callback
        self._requested = asyncio.Event()
        self._task = asyncio.create_task(self._run_loop())

    def request_call(self) -> None:
        self._requested.set()

    def cancel(self) -> None:
        self._task.cancel()

    async def _run_loop(self) -> None:
        interval, ready_at = _MIN_INTERVAL_SECONDS, -math.inf
        # An exception in the callback's clean-up may replace the CancelledError.
        while not self._task.cancelling() and await self._requested.wait():
            self._requested.clear()
            in_burst = time.monotonic() - ready_at < _BURST_GAP_SECONDS
            doubled_interval = min(2 * interval, _MAX_INTERVAL_SECONDS)
            interval = doubled_interval if in_burst else _MIN_INTERVAL_SECONDS
            await self._callback()
            await asyncio.sleep(interval)
            ready_at = time.monotonic()
