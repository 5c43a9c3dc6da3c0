"""The state of the database as a whole: its identity, its restores and its outages."""

import sqlalchemy as sa

from wakeline.models.tables.columns import (
    Time,
    counter_column,
    id_column,
    metadata,
    optional_column,
    required_column,
    timestamp_column,
)

# One row. A restored dump changes the table's OID and the row's `xmin`, but not their copies here,
# so every update of the row must set `written_xid`.
installation = sa.Table(
    "installation",
    metadata,
    sa.Column("only_row", sa.Boolean, primary_key=True, server_default=sa.true()),
    required_column("id", sa.Uuid, default="next_id()"),
    counter_column("generation", sa.BigInteger),  # increases with each restore
    required_column("table_oid", sa.BigInteger),
    required_column("written_xid", sa.Text),
    sa.CheckConstraint("only_row", name="only_row"),
)

# Turns and feeds are held while a row has no `recovered_at`.
restores = sa.Table(
    "restores",
    metadata,
    id_column(),
    required_column("evidence", sa.Text),
    optional_column("last_activity_at", Time),  # when the restored copy last routed an event
    timestamp_column("detected_at"),
    optional_column("recovered_at", Time),
)

# One row, which every worker's sweep updates. A gap between sweeps is an outage.
lease_sweep = sa.Table(
    "lease_sweep",
    metadata,
    sa.Column("only_row", sa.Boolean, primary_key=True, server_default=sa.true()),
    optional_column("swept_at", Time),
    optional_column("resumed_at", Time),  # the end of the last gap
    sa.CheckConstraint("only_row", name="only_row"),
)
