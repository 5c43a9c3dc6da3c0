"""Wake-ups tell a worker to poll PostgreSQL. They have no payload, and may be lost.

A worker serves its own wake-ups unless it is busy. All others are Dramatiq messages in Redis.
"""

import asyncio
import math
from collections.abc import Callable
from enum import StrEnum
from functools import partial
from typing import Self

import redis
import structlog
from dramatiq import Message
from dramatiq.brokers.redis import RedisBroker

from wakeline.core.debounce import Debouncer

NAMESPACE = "wakeline"

_RETRY_SECONDS = 1
_OVERFLOW_INTERVAL_SECONDS = 0.25
_TIMER_RESOLUTION_SECONDS = 0.02
_MAX_TIMER_SECONDS = 60  # the periodic sweep is precise enough for longer delays

log = structlog.get_logger()


class Queue(StrEnum):
    ROUTE = "route"
    TURNS = "turns"
    DELIVERIES = "deliveries"


def create_redis_client(url: str) -> redis.Redis:
    pool = redis.BlockingConnectionPool.from_url(url, socket_connect_timeout=2, socket_timeout=5)
    return redis.Redis(connection_pool=pool)


def get_queue_key(queue: str) -> str:
    return f"{NAMESPACE}:{queue}"


class Wakeups:
    """Sends wake-ups from background tasks, so Redis latency and outages never affect callers."""

    def __init__(self, redis_url: str) -> None:
        self._broker = RedisBroker(  # type: ignore[no-untyped-call]
            client=create_redis_client(redis_url), namespace=NAMESPACE, middleware=[]
        )
        # Each schedules this process's job, and returns False if that job is busy.
        self.local_consumers: dict[Queue, Callable[[], bool]] = {}
        self._timers: set[tuple[Queue, int]] = set()
        self._is_redis_usable = True

    async def __aenter__(self) -> Self:
        self._senders = {queue: Debouncer(partial(self._send_message, queue)) for queue in Queue}
        return self

    async def __aexit__(self, *_: object) -> None:
        for sender in self._senders.values():
            sender.cancel()

    def send(self, *queues: Queue) -> None:
        """Request a wake-up on each of `queues`. Call it after the commit that made work due."""
        for queue in queues:
            consume = self.local_consumers.get(queue)
            if not (consume and consume()):
                self._senders[queue].request_call()

    def send_after(self, seconds: float, queue: Queue) -> None:
        if seconds <= 0:
            self.send(queue)
        elif seconds < _MAX_TIMER_SECONDS:
            loop = asyncio.get_running_loop()
            tick = math.ceil((loop.time() + seconds) / _TIMER_RESOLUTION_SECONDS) + 1
            if (queue, tick) not in self._timers:
                self._timers.add((queue, tick))
                loop.call_at(tick * _TIMER_RESOLUTION_SECONDS, self._on_timer, queue, tick)

    def _on_timer(self, queue: Queue, tick: int) -> None:
        self._timers.discard((queue, tick))
        self.send(queue)

    async def _send_message(self, queue: Queue) -> None:
        try:
            await asyncio.to_thread(self._enqueue_if_empty, queue)
        except redis.RedisError as error:
            if self._is_redis_usable:
                log.warning("Redis cannot be used, so workers poll", error=str(error))
            self._is_redis_usable = False
            await asyncio.sleep(_RETRY_SECONDS)
        else:
            self._is_redis_usable = True
            if queue in self.local_consumers:  # this worker serves the wake-up too, once it is free
                await asyncio.sleep(_OVERFLOW_INTERVAL_SECONDS)

    def _enqueue_if_empty(self, queue: Queue) -> None:
        # A message that is still queued is processed after the caller's commit, so it is
        # sufficient.
        if not self._broker.client.llen(get_queue_key(queue)):
            message: Message[None] = Message(
                queue_name=queue.value, actor_name=queue.value, args=(), kwargs={}, options={}
            )
            self._broker.enqueue(message)
