"""Retrying deliveries at an operator's request."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal
from uuid import UUID

from pydantic import Field

from wakeline.core.errors import ConflictError
from wakeline.core.principal import Principal
from wakeline.core.wakeups import Queue
from wakeline.models.audit import record_action
from wakeline.models.db.pagination import MAX_PAGE_SIZE
from wakeline.models.deliveries import queues
from wakeline.models.operations.body import Body
from wakeline.models.operations.bulk import BulkResult, Skipped
from wakeline.models.queries.deliveries import (
    DELIVERIES,
    DeliveryFilter,
    DeliveryView,
)
from wakeline.models.services import Services
from wakeline.models.spec.config import Config
from wakeline.models.tables.log_states import DeliveryState, SubscriptionState


class Resend(Body):
    force: bool = False


class ResendSelection(DeliveryFilter):
    state: DeliveryState = DeliveryState.FAILED
    order: Literal["newest", "oldest"] = "oldest"
    limit: int = Field(MAX_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    force: bool = Field(False, exclude=True)
    dry_run: bool = Field(False, exclude=True)


@dataclass(frozen=True, slots=True)
class _RetryCandidate:
    id: UUID
    destination: str
    state: DeliveryState
    source: str
    event_source: str
    subscription_state: SubscriptionState | None  # None for a configured destination


async def retry_delivery(
    services: Services, principal: Principal, delivery_id: UUID, *, force: bool = False
) -> None:
    """Make the delivery due now, under the same id. A failed one restarts its retry schedule.

    Raise `ConflictError` if it cannot be retried. One in state `delivered` requires `force`.
    """
    delivery = await DELIVERIES.get(services.db, principal, delivery_id)
    if skipped := await _requeue_deliveries(
        services, principal, [delivery], force=force, dry_run=False
    ):
        raise ConflictError(skipped[delivery_id])


async def retry_deliveries(
    services: Services, principal: Principal, selection: ResendSelection
) -> BulkResult:
    """Retry one page of the deliveries that match `selection`."""
    page = await DELIVERIES.list_page(services.db, principal, selection)
    skipped = await _requeue_deliveries(
        services, principal, page.items, force=selection.force, dry_run=selection.dry_run
    )
    ids = [delivery.id for delivery in page.items if delivery.id not in skipped]
    return BulkResult(
        dry_run=selection.dry_run,
        count=len(ids),
        ids=ids,
        skipped=[Skipped(id=id, reason=reason) for id, reason in skipped.items()],
        next=page.next,
    )


async def _requeue_deliveries(
    services: Services,
    principal: Principal,
    deliveries: Sequence[DeliveryView],
    *,
    force: bool,
    dry_run: bool,
) -> dict[UUID, str]:
    """Set the retryable `deliveries` to `pending`. Return the others' skip reasons, by id."""
    async with services.db.transaction() as tx:
        config = await services.config_store.load_current(tx)
        rows = await tx.all(
            """
            SELECT d.id, destination, d.state, d.source, event_source,
                   s.state AS subscription_state
            FROM deliveries d LEFT JOIN subscriptions s USING (destination)
            WHERE d.id = ANY(%(ids)b::uuid[])
            """,
            ids=[delivery.id for delivery in deliveries],
        )
        candidates = [_RetryCandidate(**row) for row in rows]
        skipped = {
            delivery.id: reason
            for delivery in candidates
            if (reason := _get_skip_reason(config, delivery, force))
        }
        retryable = [delivery for delivery in candidates if delivery.id not in skipped]
        if dry_run or not retryable:
            return skipped
        await queues.reopen_queues(tx, {delivery.destination for delivery in retryable})
        await tx.run(
            """
            UPDATE deliveries
            SET state = 'pending', due_at = now(),
                retry_index = CASE WHEN state = 'pending' THEN retry_index ELSE 0 END
            WHERE id = ANY(%(ids)b::uuid[]) AND (state <> 'delivered' OR %(force)s)
            """,
            ids=[delivery.id for delivery in retryable],
            force=force,
        )
        for delivery in retryable:
            await record_action(tx, principal, "delivery.retry", delivery.id, delivery.source)
    services.wakeups.send(Queue.DELIVERIES)
    return skipped


def _get_skip_reason(config: Config, delivery: _RetryCandidate, force: bool) -> str | None:
    if delivery.subscription_state not in (None, SubscriptionState.ACTIVE):
        return "Its subscription has ended. The client can subscribe again from its cursor."
    if delivery.subscription_state is None:
        name = delivery.destination
        if name not in config.destinations:
            return f"There is no destination {name!r} now. Add it again first."
        if config.destinations[name].source != delivery.event_source:
            return f"The destination {name!r} now receives its events from another source."
    if delivery.state == DeliveryState.DELIVERED and not force:
        return 'It has been delivered. Add "force" to send it again.'
    return None
