"""Periodic background tasks, scoped to an `async with` block."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

import structlog

from wakeline.core.database import DATABASE_ERRORS, TRANSIENT_DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error

log = structlog.get_logger()


@asynccontextmanager
async def run_periodically(
    interval_seconds: float, callback: Callable[[], Awaitable[object]]
) -> AsyncIterator[None]:
    """Call `callback` until the block exits, sleeping `interval_seconds` after each call.

    Only the first of consecutive failures is logged.
    """

    async def run_loop() -> None:
        is_failing = False
        while True:
            try:
                await callback()
                is_failing = False
            except Exception as error:
                if not is_failing:
                    log_error(getattr(callback, "__qualname__", "a periodic task"), error)
                is_failing = True
            if task.cancelling():  # an exception during cleanup replaced the CancelledError
                return
            await asyncio.sleep(interval_seconds)

    task = asyncio.create_task(run_loop())
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def flush_periodically(flush: Callable[[], Awaitable[None]]) -> AsyncIterator[None]:
    """Call `flush` every second, and once more when the block exits."""
    async with run_periodically(1, flush):
        yield
    with suppress(*TRANSIENT_DATABASE_ERRORS):  # shutdown does not wait for a database outage
        async with asyncio.timeout(1):
            await flush()


def log_error(operation: str, error: BaseException) -> None:
    """Log a database fault by its cause, and any other `error` with its traceback."""
    if isinstance(error, DATABASE_ERRORS):
        # Only the first line, because the details of an error can quote a row.
        cause = classify_database_error(error).value
        log.warning(cause, work=operation, error=str(error).partition("\n")[0])
    else:
        log.error("unexpected error", work=operation, exc_info=error)
