"""The Dramatiq consumer, which receives wake-ups from Redis and runs jobs on the event loop."""

import asyncio
import threading
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import CancelledError
from contextlib import asynccontextmanager, suppress

import dramatiq
import redis
from dramatiq.broker import MessageProxy
from dramatiq.brokers.redis import RedisBroker, _RedisConsumer
from dramatiq.errors import ConnectionClosed

from wakeline.core.wakeups import NAMESPACE, create_redis_client, get_queue_key
from wakeline.worker.jobs import Job

_WAIT_SECONDS = 0.5


class _BlockingConsumer(_RedisConsumer):
    """Waits in Redis for the next message. Dramatiq's own consumer polls, and is 400 ms late."""

    def __init__(self, broker: RedisBroker, queue_name: str, prefetch: int, timeout: int) -> None:
        # One message at a time, so that a busy worker leaves the rest to the others.
        super().__init__(broker, queue_name, prefetch=1, timeout=0)  # type: ignore[no-untyped-call]
        self._is_idle = threading.Event()
        self._is_idle.set()

    def __next__(self) -> MessageProxy | None:
        if not self._is_idle.wait(_WAIT_SECONDS):
            return None
        key = get_queue_key(self.queue_name)
        try:
            # Moving a list's head onto itself blocks until there is one, and consumes nothing.
            if not self.broker.client.blmove(key, key, _WAIT_SECONDS, "LEFT", "LEFT"):
                return None
            message: MessageProxy | None = super().__next__()  # type: ignore[no-untyped-call]
        except redis.RedisError as error:
            raise ConnectionClosed(error) from None  # type: ignore[no-untyped-call]
        if message:
            self._is_idle.clear()
        return message

    def ack(self, message: MessageProxy) -> None:
        try:
            super().ack(message)  # type: ignore[no-untyped-call]
        except ConnectionClosed, redis.RedisError:
            pass  # Dramatiq would retry indefinitely, and a duplicate wake-up is harmless
        finally:
            self._is_idle.set()

    nack = ack  # a wake-up has no payload, so it needs no dead-letter queue


class _Broker(RedisBroker):
    @property
    def consumer_class(self) -> type[_BlockingConsumer]:
        return _BlockingConsumer


@asynccontextmanager
async def consume_queues(redis_url: str, jobs: Sequence[Job]) -> AsyncIterator[None]:
    """Run each of `jobs` on this event loop whenever its queue has a message."""
    loop = asyncio.get_running_loop()
    # No middleware: retries, limits and timers are rows in PostgreSQL.
    broker = _Broker(  # type: ignore[no-untyped-call]
        client=create_redis_client(redis_url), namespace=NAMESPACE, middleware=[]
    )

    def declare_actor(job: Job) -> None:
        @dramatiq.actor(broker=broker, actor_name=job.queue.value, queue_name=job.queue.value)
        def run() -> None:
            with suppress(CancelledError):  # the process is ending
                asyncio.run_coroutine_threadsafe(job.run(), loop).result()

    for job in jobs:
        declare_actor(job)
    broker.delay_queues.clear()  # no message is delayed, so these need no consumers
    worker = dramatiq.Worker(broker, worker_threads=len(jobs), worker_timeout=500)
    worker.start()
    try:
        yield
    finally:
        await asyncio.to_thread(worker.stop, timeout=3000)
