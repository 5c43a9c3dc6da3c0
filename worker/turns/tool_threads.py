"""Threads that Python tools start. A timeout cannot stop one, so its call is still executing."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai.toolsets import ToolsetTool, WrapperToolset

from wakeline.worker.leases import current_lease


@dataclass(eq=False)
class ToolThreads:
    """The threads of one tool call."""

    futures: list[Future[Any]] = field(default_factory=list)
    is_sync_tool: bool = False  # the first future is then the tool function's own

    @property
    def is_executing(self) -> bool:
        return not all(future.done() for future in self.futures)

    @property
    def tool_future(self) -> Future[Any] | None:
        return self.futures[0] if self.is_sync_tool and self.futures else None

    async def wait(self, timeout_seconds: float) -> None:
        pending = [asyncio.wrap_future(future) for future in self.futures]
        for future in pending:  # marks an exception as retrieved
            future.add_done_callback(asyncio.Future.exception)
        await asyncio.wait(pending, timeout=timeout_seconds)


_current_threads: ContextVar[ToolThreads | None] = ContextVar("current_threads", default=None)


@contextmanager
def track_threads() -> Iterator[ToolThreads]:
    with _current_threads.set(threads := ToolThreads()):
        yield threads


class TrackingExecutor(ThreadPoolExecutor):
    """The event loop's default executor, so that a tool's `asyncio.to_thread` is tracked too."""

    def submit[**P, T](self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        # No turn uses the shared threads, which the worker needs for DNS and wake-ups.
        if (threads := _current_threads.get()) is None and current_lease.get() is None:
            return super().submit(fn, *args, **kwargs)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run_function() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        # A daemon thread ends with the process, and so cannot outlive `steps.executing_until`.
        threading.Thread(target=run_function, name="tool", daemon=True).start()
        if threads:
            threads.futures.append(future)
        return future


_EXECUTOR = TrackingExecutor()


class ThreadTrackingToolset(WrapperToolset[Any]):
    """Runs `def` tools in tracked threads. The agent's hooks are outside it, and are not."""

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        source_tool: Any = tool
        while hasattr(source_tool, "source_tool"):
            source_tool = source_tool.source_tool
        if (threads := _current_threads.get()) and not threads.futures:
            threads.is_sync_tool = getattr(source_tool, "is_async", None) is False
        with Agent.using_thread_executor(_EXECUTOR):
            return await super().call_tool(name, tool_args, ctx, tool)
