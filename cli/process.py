"""Setup for every long-running command: logging, signal handlers and the event loop."""

import asyncio
import gc
import os
import signal
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import uvloop

from wakeline.cli.logging_config import configure_logging, log_loop_exception
from wakeline.core.settings import Settings

# Set for a child of `wakeline run`, whose standard input closes when that process exits.
SUPERVISED_VARIABLE = "WAKELINE_SUPERVISED"

# Allocations between young collections. At the default of 2,000, the objects of every request and
# turn in flight are traversed many times and promoted, which takes up to a quarter of the CPU.
GC_THRESHOLD = 50_000


@contextmanager
def freeze_gc_after_imports() -> Iterator[None]:
    """Disable garbage collection in the block, then freeze its objects: imports are permanent."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def run_until_stopped(
    settings: Settings, serve: Callable[[asyncio.Event], Awaitable[None]]
) -> None:
    """Run `serve`, and set its event on a stop signal or when the supervising process exits."""

    async def main() -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.set_exception_handler(log_loop_exception)

        def handle_parent_exit() -> None:
            loop.remove_reader(0)
            stop.set()

        for signal_number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (
                signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN
            ):  # nohup
                loop.add_signal_handler(signal_number, stop.set)
        if os.environ.pop(SUPERVISED_VARIABLE, None):
            loop.add_reader(0, handle_parent_exit)
        await serve(stop)

    configure_logging(settings)
    gc.set_threshold(GC_THRESHOLD)
    uvloop.run(main())
