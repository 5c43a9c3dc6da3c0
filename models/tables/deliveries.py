"""Deliveries, their queues, and subscriptions."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from wakeline.models.tables.columns import (
    Time,
    btree_index,
    cascading_foreign_key,
    counter_column,
    enum_check,
    filter_index,
    id_column,
    metadata,
    optional_column,
    required_column,
    timestamp_column,
)
from wakeline.models.tables.log_states import DeliveryState, SubscriptionState

deliveries = sa.Table(
    "deliveries",
    metadata,
    id_column(),
    required_column("destination", sa.Text),
    optional_column("event_id", sa.Uuid, cascading_foreign_key("events")),
    optional_column("notice", sa.LargeBinary),  # in place of an event: a `gap` or a `terminated`
    optional_column(
        "position", sa.BigInteger
    ),  # a subscription's cursor stays before it while pending
    required_column("source", sa.Text),  # decides which limited keys can read it
    required_column("event_source", sa.Text),  # this and the type are copies, for the list's index
    required_column("type", sa.Text),
    required_column("state", sa.Text, default="'pending'"),
    optional_column("reason", sa.Text),
    counter_column("retry_index"),  # into the retry schedule; a manual retry resets it
    # In the row itself, so that an attempt costs one write.
    required_column("attempts", JSONB, default="'[]'"),
    optional_column("due_at", Time),
    timestamp_column("created_at"),
    enum_check("state", *DeliveryState),
    sa.CheckConstraint("(state = 'pending') = (due_at IS NOT NULL)", name="due_while_pending"),
    sa.CheckConstraint("(event_id IS NULL) <> (notice IS NULL)", name="event_or_notice"),
    btree_index("deliveries_once", "event_id", "destination", unique=True),
    btree_index("deliveries_due", "destination", "due_at", "position", where="state = 'pending'"),
    btree_index("deliveries_unsettled", "destination", "position", where="due_at IS NOT NULL"),
    filter_index("deliveries", "destination", "type", "event_source", "source", "state"),
    btree_index("deliveries_by_state", "state", "id", where="state <> 'delivered'"),
)

# One row for each destination or subscription: its lease, and its circuit breaker.
delivery_queues = sa.Table(
    "delivery_queues",
    metadata,
    sa.Column("destination", sa.Text, primary_key=True),
    counter_column("fencing_token", sa.BigInteger),  # incremented by each claim
    timestamp_column("lease_until"),
    optional_column("backoff_until", Time),
    counter_column("backoffs"),
    counter_column("failures"),  # consecutive
    optional_column("failing_since", Time),
    optional_column("last_failure_at", Time),
    optional_column("last_error", sa.Text),
    optional_column("last_delivery_at", Time),
)

# A client that subscribes again after the end gets a new row, under the same handle.
subscriptions = sa.Table(
    "subscriptions",
    metadata,
    id_column(),
    required_column(
        "destination", sa.Text, sa.Computed("'subscription:' || id::text", persisted=True)
    ),
    required_column("handle", sa.Text),  # the id that the client knows
    optional_column("key_id", sa.Uuid, cascading_foreign_key("keys")),  # null is the admin token
    required_column("principal_name", sa.Text),
    required_column("dialect", sa.Text),
    required_column("name", sa.Text),
    required_column("arguments", JSONB),
    required_column("source", sa.Text),  # this and the next three are its Selection
    optional_column("type_like", sa.Text),
    optional_column("conversation", sa.Text),
    optional_column("visible", sa.ARRAY(sa.Text)),
    required_column("host", sa.Text),
    required_column("sealed", sa.LargeBinary),  # its secrets, and its URL, which may be one too
    required_column("state", sa.Text, default="'active'"),
    optional_column("reason", sa.Text),
    required_column(
        "replay_after", sa.BigInteger
    ),  # the positions between these two are still to be replayed
    required_column("replay_through", sa.BigInteger),
    timestamp_column("created_at"),
    required_column("expires_at", Time),
    enum_check("state", *SubscriptionState),
    enum_check("dialect", "beta", "draft"),
    btree_index("subscriptions_by_destination", "destination", unique=True),
    btree_index("subscriptions_by_handle", "handle"),
    btree_index("subscriptions_active", "handle", where="state = 'active'", unique=True),
)

# How many callbacks each key has had challenged in the current minute.
challenges = sa.Table(
    "challenges",
    metadata,
    sa.Column("principal_name", sa.Text, primary_key=True),
    required_column("count", sa.Integer),
    required_column("resets_at", Time),
)
