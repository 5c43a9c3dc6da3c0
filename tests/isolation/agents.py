"""Python agents that use more than their share of a worker."""

import asyncio
import threading

from pydantic_ai import Agent

spinner = Agent()


@spinner.tool_plain
async def spin() -> None:
    while True:
        pass


threads_may_end = threading.Event()
waiting_threads = []
sleeper = Agent()


def wait_in_thread():
    waiting_threads.append(threading.current_thread())
    threads_may_end.wait(60)


@sleeper.instructions
async def load_instructions() -> str:
    await asyncio.gather(*(asyncio.to_thread(wait_in_thread) for _ in range(140)))
    return "Be brief."
