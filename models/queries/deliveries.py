"""Deliveries with their attempts, and subscriptions."""

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from pydantic import BaseModel

from wakeline.core.database import Queries
from wakeline.core.principal import Principal
from wakeline.models.db.pagination import Filter, Label, Listing, select_view
from wakeline.models.db.statements import Condition, Expression, compile_sql, match_parameter
from wakeline.models.db.visibility import VISIBLE_SOURCES, build_source_condition
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.tables.deliveries import deliveries, delivery_queues, subscriptions
from wakeline.models.tables.log_states import DeliveryState, SubscriptionState
from wakeline.providers.mcp_events import Dialect

# A limited principal sees a subscription only if it can access all of the subscription's sources.
_IS_SUBSCRIPTION_VISIBLE = sa.case(
    (
        subscriptions.c.source == SYSTEM_SOURCE,
        sa.and_(
            sa.func.cardinality(subscriptions.c.visible) > 0,
            subscriptions.c.visible.bool_op("<@")(VISIBLE_SOURCES),
        ),
    ),
    else_=build_source_condition(subscriptions.c.source),
)


def build_delivery_condition(
    owner: Expression = deliveries.c.source,
    event_source: Expression = deliveries.c.event_source,
    destination: Expression = deliveries.c.destination,
) -> Condition:
    """Return the condition under which a limited principal sees a delivery.

    A destination of system events serves every source, so the delivery of a system event is visible
    only if it belongs to a visible subscription.
    """
    visible_destinations = sa.select(subscriptions.c.destination).where(_IS_SUBSCRIPTION_VISIBLE)
    return sa.and_(
        build_source_condition(owner),
        (event_source != SYSTEM_SOURCE) | destination.in_(visible_destinations),
    )


def build_delivery_visibility() -> str:
    """Return `build_delivery_condition` as plain SQL, with unqualified column names."""
    condition = build_delivery_condition(
        sa.column("source"), sa.column("event_source"), sa.column("destination")
    )
    return f"({compile_sql(condition)})"


class DeliveryView(BaseModel):
    id: UUID
    destination: str
    state: DeliveryState
    reason: str | None
    event_id: UUID | None  # None for a subscription's `gap` or `terminated`
    type: str
    source: str
    attempt_count: int
    next_attempt_at: datetime | None
    created_at: datetime


class DeliveryFilter(Filter):
    destination: Label | None = None
    state: DeliveryState | None = None
    event_id: UUID | None = None
    type: Label | None = None
    source: Label | None = None


class Attempt(BaseModel):
    at: datetime
    duration_ms: int
    status: int | None = None
    error: str | None = None
    response: str | None = None  # the truncated body of a failure response


class DeliveryDetail(DeliveryView):
    attempts: list[Attempt]


_QUEUE_BACKOFF_UNTIL = (
    sa.select(delivery_queues.c.backoff_until)
    .where(delivery_queues.c.destination == deliveries.c.destination)
    .scalar_subquery()
)

DELIVERIES = Listing(
    "delivery",
    DeliveryView,
    select_view(
        DeliveryView,
        deliveries,
        source=deliveries.c.event_source,
        owner=deliveries.c.source,
        attempt_count=sa.func.jsonb_array_length(deliveries.c.attempts),
        next_attempt_at=sa.case(
            (
                deliveries.c.due_at.is_not(None),
                sa.func.greatest(deliveries.c.due_at, _QUEUE_BACKOFF_UNTIL),
            )
        ),
    ),
    visibility=lambda row: build_delivery_condition(row.owner, row.source, row.destination),
    selective_conditions={"event_id": match_parameter(deliveries.c.event_id, "event_id")},
    index_prefix=("destination", "type", "source", "owner", "state"),
)


async def get_delivery_detail(
    db: Queries, principal: Principal, delivery_id: UUID
) -> DeliveryDetail:
    view = await DELIVERIES.get(db, principal, delivery_id)
    attempts = await db.value("SELECT attempts FROM deliveries WHERE id = %(id)s", id=delivery_id)
    return DeliveryDetail(**vars(view), attempts=attempts or [])


class SubscriptionView(BaseModel):
    id: UUID
    handle: str  # the client-facing id
    destination: str  # the `destination` of its deliveries
    holder: str
    key_id: UUID | None
    name: str
    arguments: dict[str, Any]
    source: str
    host: str
    dialect: Dialect
    state: SubscriptionState
    reason: str | None
    created_at: datetime
    expires_at: datetime
    last_delivery_at: datetime | None
    last_error: str | None
    failing_since: datetime | None


class SubscriptionFilter(Filter):
    handle: Label | None = None
    key_id: UUID | None = None
    name: Label | None = None
    source: Label | None = None
    state: SubscriptionState | None = None


SUBSCRIPTIONS = Listing(
    "subscription",
    SubscriptionView,
    select_view(
        SubscriptionView,
        subscriptions,
        holder=subscriptions.c.principal_name,
        last_delivery_at=delivery_queues.c.last_delivery_at,
        last_error=delivery_queues.c.last_error,
        failing_since=delivery_queues.c.failing_since,
    ).outerjoin(delivery_queues, delivery_queues.c.destination == subscriptions.c.destination),
    visibility=lambda _: _IS_SUBSCRIPTION_VISIBLE,
)
