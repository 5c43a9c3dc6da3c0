"""The namespaces of idempotency keys, which are equal for a turn that a restore creates again.

A namespace derives from the senders' ids of a turn's events, and its run. After a restore, resent
events get a turn each, because it is not known how they were batched. So Redis keeps the namespace
of each completed batch or later run, under each of its events.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from uuid import UUID

import redis

from wakeline.core.wakeups import NAMESPACE
from wakeline.models.db.ids import hash_parts
from wakeline.models.events.log import Event
from wakeline.models.restores.detection import RestoreDetector
from wakeline.models.spec.fields import SYSTEM_SOURCE

_TTL_SECONDS = 24 * 3600  # few servers remember a key for longer

type TurnScope = tuple[str, str, str]  # the agent, the trigger and the source


class KeyNamespaces:
    def __init__(self, client: redis.Redis, detector: RestoreDetector) -> None:
        self._client = client
        self._detector = detector
        self._unsaved: dict[str, str] = {}

    async def choose_namespace(
        self, scope: TurnScope, run: int, events: Sequence[Event]
    ) -> UUID | None:
        """Return None if the events have no identity outside this database."""
        if events[0].source == SYSTEM_SOURCE:  # its external id is a subject, which recurs
            return None
        generation = self._detector.mark.generation  # the Unix time of the latest restore
        if (run, len(events)) == (1, 1) and time.time() - generation < _TTL_SECONDS:
            with suppress(redis.RedisError):
                key = self._get_key(scope, events[0])
                saved: Any = await asyncio.to_thread(self._client.get, key)
                saved_generation, _, namespace = (saved or b"").decode().partition(":")
                if namespace and int(saved_generation) < generation:
                    return UUID(namespace)
        ids = (event.external_id for event in events)
        return UUID(bytes=hash_parts("keys", *scope, str(run), *ids))

    def record_completion(
        self, scope: TurnScope, run: int, events: Sequence[Event], namespace: UUID
    ) -> None:
        if (run, len(events)) != (1, 1):
            value = f"{self._detector.mark.generation}:{namespace}"
            self._unsaved |= {self._get_key(scope, event): value for event in events}

    async def flush(self) -> None:
        unsaved, self._unsaved = self._unsaved, {}
        if unsaved:
            pipeline = self._client.pipeline(transaction=False)
            for key, value in unsaved.items():
                pipeline.set(key, value, ex=_TTL_SECONDS)
            with suppress(redis.RedisError):
                await asyncio.to_thread(pipeline.execute)

    def _get_key(self, scope: TurnScope, event: Event) -> str:
        digest = hash_parts(self._detector.identity or "", *scope, event.external_id)
        return f"{NAMESPACE}-keys:{digest.hex()}"
