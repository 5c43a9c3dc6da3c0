"""The event log."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from wakeline.models.tables.columns import (
    Time,
    btree_index,
    counter_column,
    enum_check,
    filter_index,
    id_column,
    metadata,
    optional_column,
    required_column,
    timestamp_column,
)
from wakeline.models.tables.log_states import EventState

# Deduplication keys. They are a separate table because they outlive their events.
dedupe_keys = sa.Table(
    "dedupe_keys",
    metadata,
    sa.Column("key", sa.LargeBinary, primary_key=True),
    timestamp_column("created_at"),
    sa.Index("dedupe_keys_by_age", "created_at", postgresql_using="brin"),
)

# The signed request behind several events, stored once.
batches = sa.Table(
    "batches",
    metadata,
    sa.Column("id", sa.Uuid, primary_key=True),
    optional_column("headers", sa.LargeBinary),
    optional_column("raw", sa.LargeBinary),  # null once one of its events is erased
    timestamp_column("received_at"),
)

events = sa.Table(
    "events",
    metadata,
    id_column(),
    optional_column("position", sa.BigInteger),  # given by the router, in commit order
    required_column("source", sa.Text),
    optional_column("origin", sa.Text),  # for a system event, the source that it is about
    required_column("external_id", sa.Text),
    required_column("type", sa.Text),
    optional_column("conversation", sa.Text),
    optional_column("message", sa.Text),  # shared by the events that describe one message
    required_column("state", sa.Text, default="'pending'"),
    optional_column("reason", sa.Text),
    counter_column("hops", sa.SmallInteger),
    timestamp_column("received_at"),
    optional_column("batch_id", sa.Uuid),
    optional_column("headers", sa.LargeBinary),
    optional_column("raw", sa.LargeBinary),  # the signed bytes, unless they are in a batch
    optional_column("item", sa.LargeBinary),  # the body as JSON, where that is not `raw`
    enum_check("state", *EventState),
    btree_index("events_unrouted_by_source", "source", "id", where="position IS NULL"),
    btree_index("events_by_position", "position", where="position IS NOT NULL", unique=True),
    btree_index("events_by_source", "source", "id"),
    btree_index(
        "events_by_type", "type", "id", where="position IS NOT NULL"
    ),  # for MCP's latest events
    filter_index("events", "type", "source", "coalesce(origin, source)", "state", include="origin"),
    btree_index("events_by_external_id", "external_id"),
    btree_index("events_by_conversation", "conversation", "id", where="conversation IS NOT NULL"),
    btree_index("events_by_batch", "batch_id", where="batch_id IS NOT NULL"),
    btree_index(
        "events_needing_attention", "state", "id", where="state IN ('set_aside', 'unreadable')"
    ),
)

# One row, which the router locks. `head` is the last position given.
log = sa.Table(
    "log",
    metadata,
    sa.Column("only_row", sa.Boolean, primary_key=True, server_default=sa.true()),
    counter_column("head", sa.BigInteger),
    counter_column("pruned_through", sa.BigInteger),
    optional_column("routed_at", Time),
    sa.CheckConstraint("only_row", name="only_row"),
)

# One row for each source and cause, so that unsigned traffic cannot fill the disk.
rejections = sa.Table(
    "rejections",
    metadata,
    required_column("source", sa.Text),
    required_column("cause", sa.Text),
    counter_column("count", sa.BigInteger),
    timestamp_column("last_at"),
    required_column("samples", JSONB),
    sa.PrimaryKeyConstraint("source", "cause"),
)
