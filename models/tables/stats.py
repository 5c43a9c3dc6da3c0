"""Worker heartbeats, metric rollups and retention checkpoints."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from wakeline.models.tables.columns import (
    Time,
    cascading_foreign_key,
    counter_column,
    metadata,
    optional_column,
    required_column,
    timestamp_column,
)

workers = sa.Table(
    "workers",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    required_column("version", sa.Text),
    timestamp_column("started_at"),
    timestamp_column("seen_at"),
    required_column("key_fingerprints", ARRAY(sa.Text), default="'{}'"),  # of its secret keys
    optional_column("problem", sa.Text),  # why it cannot do some of its work
)

# Sums per time bucket, so that a chart's cost does not depend on the size of the log.
metric_rollups = sa.Table(
    "metric_rollups",
    metadata,
    required_column("period", sa.Text),  # the chart that it is for, or `ever`
    required_column("start", Time),
    required_column("source", sa.Text),
    required_column("agent", sa.Text),  # empty for events
    required_column("measure", sa.Text),
    required_column("label", sa.Text),  # a state, a type, a bucket of latency, or empty
    required_column("value", sa.Numeric),
    sa.PrimaryKeyConstraint("period", "start", "source", "agent", "measure", "label"),
)

# One row, which the aggregating worker locks: the progress of the rollups.
rollup_checkpoint = sa.Table(
    "rollup_checkpoint",
    metadata,
    sa.Column("only_row", sa.Boolean, primary_key=True, server_default=sa.true()),
    counter_column("position", sa.BigInteger),
    required_column("finished_at", Time, default="'epoch'"),
    sa.CheckConstraint("only_row", name="only_row"),
)

# What each turn had spent when it was counted. If it is retried, only the rest is added.
rollup_turns = sa.Table(
    "rollup_turns",
    metadata,
    sa.Column("turn_id", sa.Uuid, cascading_foreign_key("turns"), primary_key=True),
    required_column("finished_at", Time),
    required_column("input_tokens", sa.BigInteger),
    required_column("output_tokens", sa.BigInteger),
    optional_column("cost", sa.Numeric),
)

# The progress of each table's current retention pass.
pruning = sa.Table(
    "pruning",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    required_column("after", sa.Uuid, default="'00000000-0000-0000-0000-000000000000'"),
    optional_column("passed_at", Time),  # null while a pass is under way
)
