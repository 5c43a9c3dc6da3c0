"""Evaluating users' expressions without blocking the event loop.

JMESPath is interpreted in Python, and one filter over a 5 MiB body takes seconds. An evaluation
starts on the event loop, and is repeated in a thread if it turns out to be slow.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from wakeline.providers.expressions import ExpressionError, check_budget

MAX_CPU_SECONDS = 5  # for all expressions over one event or request
_MAX_INLINE_SECONDS = 0.015
_YIELD_INTERVAL_SECONDS = 0.0005

_EXECUTOR = ThreadPoolExecutor(2, "expressions")


class SlowEvaluationError(BaseException):
    """Not an `Exception`, so that no handler in between reports it as a failed expression."""


def evaluate_inline[T](evaluate: Callable[[], T]) -> T:
    """Return `evaluate()`, or raise `SlowEvaluationError` if it needs `evaluate_in_thread`."""
    deadline = time.monotonic() + _MAX_INLINE_SECONDS

    def check_deadline(expression: str) -> None:
        if time.monotonic() > deadline:
            raise SlowEvaluationError

    with check_budget.set(check_deadline):
        return evaluate()


async def evaluate_in_thread[T](evaluate: Callable[[], T]) -> T:
    """Return `evaluate()`. After `MAX_CPU_SECONDS`, its expressions raise `ExpressionError`."""

    def run_until_deadline() -> T:
        deadline, resumed_at = time.thread_time() + MAX_CPU_SECONDS, time.thread_time()

        def check_deadline(expression: str) -> None:
            nonlocal resumed_at
            if (now := time.thread_time()) > deadline:
                raise ExpressionError(
                    f"`{expression}` exceeded the limit of {MAX_CPU_SECONDS} s for one event's "
                    "expressions. Filter on fewer or smaller fields"
                )
            # The event loop needs the GIL after each system call, so it gets half of the time.
            if (busy_seconds := now - resumed_at) > _YIELD_INTERVAL_SECONDS:
                time.sleep(busy_seconds)
                resumed_at = time.thread_time()

        with check_budget.set(check_deadline):
            return evaluate()

    return await asyncio.get_running_loop().run_in_executor(_EXECUTOR, run_until_deadline)


async def evaluate_within_budget[T](evaluate: Callable[[], T]) -> T:
    """Return `evaluate()`, which may be called twice."""
    try:
        return evaluate_inline(evaluate)
    except SlowEvaluationError:
        pass
    return await evaluate_in_thread(evaluate)
