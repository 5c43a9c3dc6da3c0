"""The router: assigns each stored event its log position, and enqueues its turns and deliveries.

The sources that have a backlog share each batch equally. One source's events stay in order.
"""

from collections.abc import Callable

from wakeline.core.database import Database
from wakeline.models.config.store import ConfigStore
from wakeline.models.deliveries import fanout
from wakeline.models.events.log import CONTENT_BYTES, EVENT_COLUMNS, Event, lock_log
from wakeline.models.restores.detection import RestoreDetector
from wakeline.models.routing.dispatch import RoutingResult, dispatch_events
from wakeline.models.routing.evaluation import BatchEvaluator
from wakeline.providers.presets.base import MIB

BATCH_EVENTS = 500
BATCH_BYTES = 4 * MIB

HAS_UNROUTED_EVENTS = "EXISTS (SELECT FROM events WHERE position IS NULL)"

# `backlog` has each source's oldest unrouted event, from one index lookup per source. Of the
# candidates, the batch takes the oldest event, and then the sources with the fewest bytes first.
_LOAD_BATCH = f"""
WITH RECURSIVE backlog AS (
    (SELECT source, id FROM events WHERE position IS NULL ORDER BY source, id LIMIT 1)
    UNION ALL
    SELECT next.* FROM backlog, LATERAL (
        SELECT source, id FROM events WHERE position IS NULL AND source > backlog.source
        ORDER BY source, id LIMIT 1
    ) next
), ready AS (
    SELECT source FROM backlog WHERE source <> ALL(%(busy_sources)s::text[])
    ORDER BY id LIMIT {BATCH_EVENTS}
), candidates AS (
    SELECT id, size, row_number() OVER (ORDER BY id) = 1 AS is_oldest,
           sum(size) OVER (PARTITION BY ready.source ORDER BY id) AS source_bytes
    FROM ready, LATERAL (
        SELECT id, {CONTENT_BYTES} AS size FROM events e
        WHERE position IS NULL AND source >= ready.source AND source <= ready.source
        ORDER BY source, id LIMIT (SELECT {BATCH_EVENTS} / greatest(count(*), 1) FROM ready)
    ) oldest
), sized AS (
    SELECT id, is_oldest, sum(size) OVER (ORDER BY source_bytes, id) - size AS bytes_before
    FROM candidates
)
SELECT {EVENT_COLUMNS} FROM events e
WHERE id = ANY(ARRAY(SELECT id FROM sized WHERE is_oldest OR bytes_before < {BATCH_BYTES}))
ORDER BY id
"""

_ADVANCE_LOG = """
UPDATE log SET head = head + %(count)s, routed_at = clock_timestamp()
RETURNING EXISTS (
    SELECT FROM events WHERE position IS NULL AND source <> ALL(%(busy_sources)s::text[]))
"""


class Router:
    def __init__(
        self,
        db: Database,
        config_store: ConfigStore,
        restore_detector: RestoreDetector,
        on_ready: Callable[[], None] = lambda: None,
    ) -> None:
        """`on_ready` is called when slow events have been evaluated, and need another batch."""
        self._db = db
        self._config_store = config_store
        self._restore_detector = restore_detector
        self._evaluator = BatchEvaluator(on_ready)

    async def route_batch(self) -> RoutingResult:
        """Route up to `BATCH_EVENTS` events of about `BATCH_BYTES`, and fewer if they are slow."""
        async with self._db.transaction() as tx:
            head = await lock_log(tx)
            rows = await tx.all(_LOAD_BATCH, busy_sources=self._evaluator.busy_sources)
            if not rows:
                self._evaluator.discard_results()
                return RoutingResult()
            is_restored = await self._restore_detector.check_database(tx)
            # Load the config after the events, so that it has every trigger older than they are.
            config = await self._config_store.load_current(tx)
            if await self._config_store.is_missing_key(tx):
                return RoutingResult()
            evaluated = self._evaluator.evaluate_batch(config, [Event(**row) for row in rows])
            if not evaluated:
                return RoutingResult(has_more=True)
            for position, item in enumerate(evaluated, start=head + 1):
                item.event.position = position
            routing = await dispatch_events(tx, evaluated, is_restored=is_restored)
            through = head + len(evaluated)
            routing.has_deliveries |= await fanout.enqueue_for_subscriptions(tx, head, through)
            routing.has_more = await tx.value(
                _ADVANCE_LOG, count=len(evaluated), busy_sources=self._evaluator.busy_sources
            )
        self._restore_detector.record_head(through)
        return routing
