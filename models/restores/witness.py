"""Copies in Redis of what a restore of PostgreSQL would erase: the log's mark, and revocations.

Both are best effort, since Redis may be flushed. They contain ids and names, and no event data.
"""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from uuid import UUID

import redis
from pydantic import BaseModel

from wakeline.core.database import Queries
from wakeline.core.wakeups import NAMESPACE
from wakeline.models.db.ids import get_first_id_at
from wakeline.models.restores.detection import LogMark, RestoreDetector

_MAX_ACTIONS = 10_000
_LATE_COMMIT_MARGIN = timedelta(seconds=10)  # ids are assigned before their commit
_IRREVERSIBLE_ACTIONS = ["%.erase", "%.revoke", "%.rotate", "%.remove", "subscription.end"]


class LostAction(BaseModel):
    """An entry of the audit log that the restored database does not have."""

    id: UUID
    action: str
    subject: str
    source: str | None
    created_at: datetime


class RedisWitness:
    def __init__(self, client: redis.Redis, db: Queries, detector: RestoreDetector) -> None:
        self._client = client
        self._db = db
        self._detector = detector
        self._copied_until = datetime.now(UTC)

    async def synchronize(self) -> None:
        """Check the database against the fleet's highest mark, and copy the latest revocations."""
        detector = self._detector
        await detector.refresh()
        started_at = datetime.now(UTC)
        rows = await self._db.all(
            """
            SELECT id, action, subject, source, created_at FROM actions
            WHERE id >= %(first_id)s AND action LIKE ANY(%(patterns)s::text[])
            """,
            first_id=get_first_id_at(self._copied_until - _LATE_COMMIT_MARGIN),
            patterns=_IRREVERSIBLE_ACTIONS,
        )
        with suppress(redis.RedisError):
            actions = [LostAction(**row) for row in rows]
            fleet_mark = await asyncio.to_thread(self._exchange, detector.mark, actions)
            self._copied_until = started_at
            if fleet_mark > detector.mark:
                detector.mark = fleet_mark
                await detector.refresh()

    async def list_lost_actions(self, since: datetime | None) -> list[LostAction]:
        """Return the copied actions from `since` on that are not in the database, oldest first."""
        key, min_score = self._get_key("actions"), since.timestamp() if since else 0
        try:
            members: list[Any] = await asyncio.to_thread(
                self._client.zrangebyscore, key, min_score, "+inf"
            )
        except redis.RedisError:
            return []
        actions = [LostAction.model_validate_json(member) for member in members]
        lost_ids = await self._db.column(
            """
            SELECT copied FROM unnest(%(ids)s::uuid[]) AS copied
            WHERE NOT EXISTS (SELECT FROM actions WHERE id = copied)
            """,
            ids=[action.id for action in actions],
        )
        actions_by_id = {action.id: action for action in actions}
        return [actions_by_id[id] for id in sorted(lost_ids)]

    def _exchange(self, mark: LogMark, actions: list[LostAction]) -> LogMark:
        marks_key, actions_key = self._get_key("marks"), self._get_key("actions")
        # Read first, so that a Redis that rejects writes still reports its marks.
        heads: list[Any] = self._client.zrange(marks_key, 0, -1, withscores=True)
        fleet_mark = max((LogMark(int(g), int(head)) for g, head in heads), default=LogMark())
        with suppress(redis.ResponseError):
            if mark > fleet_mark:
                self._client.zadd(marks_key, {str(mark.generation): mark.head}, gt=True)
            if actions:
                scores = {a.model_dump_json(): a.created_at.timestamp() for a in actions}
                self._client.zadd(actions_key, scores)
                self._client.zremrangebyrank(actions_key, 0, -_MAX_ACTIONS - 1)
        return fleet_mark

    def _get_key(self, name: str) -> str:
        return f"{NAMESPACE}-witness:{self._detector.identity}:{name}"
