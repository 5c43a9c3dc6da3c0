"""The job of each queue in a worker. It runs on a wake-up from this process or from Redis."""

import asyncio
from collections.abc import Awaitable, Callable

from wakeline.core.database import DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error
from wakeline.core.debounce import Debouncer
from wakeline.core.periodic import log_error
from wakeline.core.wakeups import Queue

_RETRY_SECONDS = 0.5


class Job:
    """Calls `function`, never concurrently. A function that blocks marks this worker as busy."""

    def __init__(self, queue: Queue, function: Callable[[], Awaitable[None]]) -> None:
        self.queue = queue
        self.problem: str | None = None  # why the latest run failed
        self._function = function
        self._lock = asyncio.Lock()
        self._debouncer = Debouncer(self.run)

    def request_run(self) -> bool:
        """Schedule a run. Return False if it must wait for the current one."""
        self._debouncer.request_call()
        return not self._lock.locked()

    def cancel(self) -> None:
        self._debouncer.cancel()

    async def run(self) -> None:
        async with self._lock:
            try:
                await self._function()
                self.problem = None
            except Exception as error:
                log_error(self.queue.value, error)  # the sweep requests another run
                self.problem = f"Its {self.queue} job fails: {_describe_error(error)}"
                await asyncio.sleep(_RETRY_SECONDS)


def _describe_error(error: Exception) -> str:
    if isinstance(error, DATABASE_ERRORS):
        return f"{classify_database_error(error)}."
    return f"{type(error).__name__}. Its log has the traceback."
