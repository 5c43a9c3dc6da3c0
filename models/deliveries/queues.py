"""Delivery queues. Each destination has one, and one worker at a time leases it.

So deliveries are not claimed individually, a destination's `concurrency` applies across all
workers, and only the lease owner scans a backlog. A delivery stays `pending` until its result is
recorded, so a killed worker loses none.
"""

from collections.abc import Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from uuid import UUID

from wakeline.core.database import Database, Queries
from wakeline.core.leases import LEASE_EXPIRY, LeasedTable, LeaseLostError
from wakeline.models.deliveries.event_filter import build_outgoing_columns
from wakeline.models.events.log import CONTENT_BYTES, Event, emit_event
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.providers.mcp_events import Failure

MAX_BATCH_SIZE = 256
CIRCUIT_BREAKER_THRESHOLD = 5  # consecutive failures

_QUEUES = LeasedTable(
    "delivery_queues", key_column="destination", key_type="text", token_column="fencing_token"
)

# When the queue `q` next has work, or null. It costs one index lookup for any size of backlog.
_NEXT_WORK_AT = """least(
    (SELECT min(due_at) FROM deliveries WHERE destination = q.destination AND state = 'pending'),
    (SELECT now() FROM subscriptions
     WHERE destination = q.destination AND state = 'active' AND replay_after < replay_through))
"""
_IS_CLAIMABLE = f"greatest(q.lease_until, q.backoff_until) <= now() AND {_NEXT_WORK_AT} <= now()"

HAS_DUE_QUEUE = f"EXISTS (SELECT FROM delivery_queues q WHERE {_IS_CLAIMABLE})"


@dataclass
class DeliveryLease:
    """A worker's lease on a queue, with its copy of the destination's circuit breaker state."""

    destination: str
    fencing_token: int
    failure_count: int = 0  # consecutive
    backoff_count: int = 0  # consecutive
    last_error: Failure | None = None
    outage_seconds: float = 0  # from the first consecutive failure to the latest


@dataclass(slots=True)
class Delivery:
    """A pending delivery of either an `event` or a subscription's `notice`."""

    id: UUID
    position: int | None
    retry_index: int
    overdue_seconds: float
    notice: bytes | None
    event: Event | None

    @property
    def size_bytes(self) -> int:
        return len(self.event.content or b"") if self.event else 0


class DeliveryOutcome(StrEnum):
    """Each value is the resulting state of the delivery."""

    DELIVERED = "delivered"
    RETRY = "pending"
    FAILED = "failed"


@dataclass(slots=True)
class DeliveryResult:
    delivery: Delivery
    outcome: DeliveryOutcome
    reason: str | None = None
    retry_seconds: float | None = None
    emits_failure_event: bool = False
    sent_at: float | None = None  # Unix time, or None if no attempt is recorded
    duration_ms: int | None = None
    status: int | None = None
    response: str | None = None


def is_subscription(destination: str) -> bool:
    return destination.startswith("subscription:")  # a name in the config cannot contain a colon


async def claim_queues(db: Queries, lease_seconds: float, limit: int) -> list[DeliveryLease]:
    """Lease up to `limit` queues that have due work, least recently leased first."""
    rows = await db.all(
        f"""
        UPDATE delivery_queues SET {_QUEUES.claim_assignments}
        WHERE destination = ANY(ARRAY(
            SELECT destination FROM delivery_queues q WHERE {_IS_CLAIMABLE}
            ORDER BY lease_until LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
        RETURNING destination, fencing_token, last_error,
            failures AS failure_count, backoffs AS backoff_count,
            coalesce(date_part('epoch', last_failure_at - failing_since), 0) AS outage_seconds
        """,
        lease_seconds=lease_seconds,
        limit=limit,
    )
    return [DeliveryLease(**row) for row in rows]


# Each ends a query on one destination's due deliveries.
_NEXT_BATCH = f"""
    state = 'pending' AND id NOT IN (SELECT unnest(%(excluded_ids)b::uuid[]))
    ORDER BY due_at, position LIMIT {MAX_BATCH_SIZE}
"""
_OLDEST_UNATTEMPTED = "retry_index = 0 AND position > 0 ORDER BY position LIMIT 1"
_NEWEST_UNATTEMPTED = "retry_index = 0 AND position > 0 ORDER BY position DESC LIMIT 1"


async def load_due_deliveries(
    db: Queries, destination: str, excluded_ids: Collection[UUID], max_bytes: int
) -> list[Delivery]:
    """Return up to `MAX_BATCH_SIZE` due deliveries. Only the last may exceed `max_bytes` in sum."""
    return await _load_deliveries(
        db, destination, _NEXT_BATCH, excluded_ids=list(excluded_ids), max_bytes=max_bytes
    )


async def load_unattempted_delivery(
    db: Queries, destination: str, *, newest: bool
) -> list[Delivery]:
    """Return the newest or the oldest due delivery with `retry_index` 0, or an empty list."""
    clauses = _NEWEST_UNATTEMPTED if newest else _OLDEST_UNATTEMPTED
    return await _load_deliveries(db, destination, clauses, max_bytes=1)


async def _load_deliveries(
    db: Queries, destination: str, clauses: str, **params: object
) -> list[Delivery]:
    statement = _build_load_statement(clauses, omit_oversized=is_subscription(destination))
    return [
        Delivery(
            id=row.pop("delivery_id"),
            position=row.pop("delivery_position"),
            retry_index=row.pop("retry_index"),
            overdue_seconds=row.pop("overdue_seconds"),
            notice=row.pop("notice"),
            event=Event(**row) if row["id"] else None,
        )
        for row in await db.all(statement, destination=destination, **params)
    ]


@cache
def _build_load_statement(clauses: str, *, omit_oversized: bool) -> str:
    order = "ORDER BY overdue_seconds DESC, delivery_position"
    return f"""
        SELECT delivery_id, delivery_position, retry_index, notice, overdue_seconds, event.*
        FROM (
            SELECT due.*, sum(size) OVER ({order}) - size AS bytes_before
            FROM (
                SELECT id AS delivery_id, position AS delivery_position, event_id, retry_index,
                       notice, date_part('epoch', now() - due_at) AS overdue_seconds,
                       (SELECT {CONTENT_BYTES} FROM events e WHERE e.id = d.event_id) AS size
                FROM deliveries d
                WHERE destination = %(destination)s AND due_at <= now() AND {clauses}
            ) due
        ) sized LEFT JOIN LATERAL (
            SELECT {build_outgoing_columns(omit_oversized=omit_oversized)}
            FROM events e WHERE e.id = sized.event_id LIMIT 1
        ) event ON true
        WHERE (bytes_before >= %(max_bytes)s) IS NOT TRUE {order}
    """


_RECORD_RESULTS = f"""
WITH renewed AS (
    UPDATE delivery_queues SET
        lease_until = {LEASE_EXPIRY},
        failures = %(failure_count)s,
        last_error = %(last_error)s,
        failing_since = CASE WHEN %(last_error)s::text IS NULL THEN NULL
                             WHEN %(any_delivered)s THEN now()
                             ELSE coalesce(failing_since, now()) END,
        last_failure_at = CASE WHEN %(any_failed)s THEN now() ELSE last_failure_at END,
        last_delivery_at = CASE WHEN %(any_delivered)s THEN now() ELSE last_delivery_at END
    WHERE {_QUEUES.owned_condition} RETURNING true
), recorded AS (
    UPDATE deliveries d SET
        state = result.state,
        reason = result.reason,
        due_at = now() + result.retry_seconds * interval '1s',
        retry_index = retry_index + (result.sent_at IS NOT NULL)::int,
        attempts = CASE WHEN result.sent_at IS NULL THEN attempts
            ELSE attempts || jsonb_strip_nulls(jsonb_build_object(
                'at', result.sent_at, 'duration_ms', result.duration_ms, 'status', result.status,
                'error', result.reason, 'response', result.response)) END
    FROM unnest(
        %(ids)b::uuid[], %(states)b::text[], %(reasons)b::text[], %(retry_seconds)b::float8[],
        %(sent_at)b::float8[], %(durations_ms)b::int[], %(statuses)b::int[], %(responses)b::text[]
    ) AS result (id, state, reason, retry_seconds, sent_at, duration_ms, status, response)
    WHERE d.id = result.id AND d.id = ANY(%(ids)b::uuid[]) AND EXISTS (SELECT FROM renewed)
)
SELECT true FROM renewed
"""


async def record_results(
    db: Database, lease: DeliveryLease, results: Sequence[DeliveryResult], lease_seconds: float
) -> None:
    """Commit `results` with their `delivery.failed` events, and renew `lease`.

    Write nothing and raise `LeaseLostError` if the queue's fencing token has changed.
    """
    failures_to_emit = [result for result in results if result.emits_failure_event]
    async with db.transaction() if failures_to_emit else nullcontext(db) as queries:
        is_owned = await queries.value(
            _RECORD_RESULTS,
            destination=lease.destination,
            fencing_token=lease.fencing_token,
            lease_seconds=lease_seconds,
            failure_count=lease.failure_count,
            last_error=lease.last_error,
            any_delivered=any(result.outcome is DeliveryOutcome.DELIVERED for result in results),
            any_failed=any(result.sent_at and result.reason for result in results),
            ids=[result.delivery.id for result in results],
            states=[result.outcome for result in results],
            reasons=[result.reason for result in results],
            retry_seconds=[result.retry_seconds for result in results],
            sent_at=[result.sent_at for result in results],
            durations_ms=[result.duration_ms for result in results],
            statuses=[result.status for result in results],
            responses=[result.response for result in results],
        )
        if not is_owned:
            raise LeaseLostError
        for result in failures_to_emit:
            await _emit_failure_event(queries, lease.destination, result)


async def release_queue(db: Queries, lease: DeliveryLease, backoff_seconds: float) -> float | None:
    """Release `lease`. Return the seconds until the queue is due, or None if it has no work."""
    await db.run(
        f"""
        UPDATE delivery_queues
        SET lease_until = now(), backoffs = %(backoff_count)s,
            backoff_until = now() + nullif(%(backoff_seconds)s, 0) * interval '1s'
        WHERE {_QUEUES.owned_condition}
        """,
        destination=lease.destination,
        fencing_token=lease.fencing_token,
        backoff_count=lease.backoff_count,
        backoff_seconds=float(backoff_seconds),
    )
    # Queried after the release: a wake-up that arrived during the lease was consumed to no effect.
    delay_seconds: float | None = await db.value(
        f"""
        SELECT date_part('epoch', {_NEXT_WORK_AT} - now())
        FROM delivery_queues q WHERE destination = %(destination)s
        """,
        destination=lease.destination,
    )
    return None if delay_seconds is None else max(delay_seconds, backoff_seconds)


async def end_backoff(db: Queries, destinations: Collection[str]) -> None:
    """Reset the backoff of `destinations`.

    In a transaction, call this before updating deliveries: `record_results` locks in that order.
    """
    await db.run(
        """
        UPDATE delivery_queues SET backoff_until = NULL, backoffs = 0 WHERE destination = ANY(ARRAY(
            SELECT destination FROM delivery_queues
            WHERE destination = ANY(%(destinations)s::text[]) ORDER BY destination FOR UPDATE))
        """,
        destinations=list(destinations),
    )


async def reopen_queues(db: Queries, destinations: Collection[str]) -> None:
    """Like `end_backoff`, but also create the queues that retention has deleted."""
    await db.run(
        """
        INSERT INTO delivery_queues (destination, lease_until)
        SELECT name, now() FROM unnest(%(destinations)s::text[]) AS name ORDER BY name
        ON CONFLICT (destination) DO UPDATE SET backoff_until = NULL, backoffs = 0
        """,
        destinations=list(set(destinations)),
    )


async def retry_pending_now(db: Database, destination: str) -> None:
    """Reset the backoff of `destination`, and set each of its scheduled retries due now."""
    async with db.transaction() as tx:
        await end_backoff(tx, [destination])
        await tx.run(
            """
            UPDATE deliveries SET due_at = now()
            WHERE destination = %(destination)s AND state = 'pending' AND due_at > now()
            """,
            destination=destination,
        )


async def _emit_failure_event(db: Queries, destination: str, result: DeliveryResult) -> None:
    event = result.delivery.event
    if event is None or (event.source, event.type) == (SYSTEM_SOURCE, "delivery.failed"):
        return  # a failing destination of `delivery.failed` events would otherwise loop
    origin = event.origin if event.source == SYSTEM_SOURCE else event.source
    data = {
        "delivery_id": result.delivery.id,
        "destination": destination,
        "event_id": event.id,
        "event_type": event.type,
        "source": origin,
        "reason": result.reason,
    }
    # Keys limited to `origin` can read the event, which names the destination. A destination of
    # system events is hidden from them, unless it is a subscription to that one source.
    is_visible_to_origin = event.source != SYSTEM_SOURCE or await db.value(
        "SELECT cardinality(visible) = 1 FROM subscriptions WHERE destination = %(destination)s",
        destination=destination,
    )
    await emit_event(
        db,
        "delivery.failed",
        result.delivery.id,
        data,
        origin=origin if is_visible_to_origin else None,
        conversation=event.conversation if is_visible_to_origin else None,
        hops=event.hops + 1,
    )
