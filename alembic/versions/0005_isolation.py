"""Add what fair scheduling, the memory budget, restore detection and health reports store."""

from alembic import op

revision = "0005"
down_revision = "0004"

STATEMENTS = (
    """
    ALTER TABLE turns
        ADD COLUMN event_memory_bytes bigint NOT NULL DEFAULT 0,
        ADD COLUMN key_namespace uuid,
        ADD COLUMN first_event_at timestamptz,
        ADD COLUMN is_backlog boolean NOT NULL DEFAULT false
    """,
    # The router's estimate reads each body. Three times the size is typical of its result.
    """
    UPDATE turns SET event_memory_bytes = (
        SELECT coalesce(3 * sum(coalesce(octet_length(item), octet_length(raw))), 0)
        FROM trigger_matches JOIN events ON events.id = event_id WHERE turn_id = turns.id)
    WHERE state <> 'completed'
    """,
    "DROP INDEX conversations_due",
    """
    CREATE INDEX conversations_due ON conversations (agent, source, due_at, next_turn_id)
    WHERE due_at IS NOT NULL
    """,
    "ALTER TABLE log ADD COLUMN routed_at timestamptz",
    """
    ALTER TABLE workers
        ADD COLUMN key_fingerprints text[] NOT NULL DEFAULT '{}',
        ADD COLUMN problem text
    """,
    """
    CREATE TABLE tool_listings (
        server text PRIMARY KEY,
        sealed bytea NOT NULL
    )
    """,
    """
    CREATE TABLE lease_sweep (
        only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT lease_sweep_only_row CHECK (only_row),
        swept_at timestamptz,
        resumed_at timestamptz
    )
    """,
    "INSERT INTO lease_sweep DEFAULT VALUES",
    """
    CREATE TABLE installation (
        only_row boolean PRIMARY KEY DEFAULT true CONSTRAINT installation_only_row CHECK (only_row),
        id uuid NOT NULL DEFAULT next_id(),
        generation bigint NOT NULL DEFAULT 0,
        table_oid bigint NOT NULL,
        written_xid text NOT NULL
    )
    """,
    """
    INSERT INTO installation (table_oid, written_xid)
    VALUES ('installation'::regclass::bigint, pg_current_xact_id()::xid::text)
    """,
    """
    CREATE TABLE restores (
        id uuid PRIMARY KEY DEFAULT next_id(),
        evidence text NOT NULL,
        last_activity_at timestamptz,
        detected_at timestamptz NOT NULL DEFAULT clock_timestamp(),
        recovered_at timestamptz
    )
    """,
    # Last, because receivers cannot store events from here until the commit.
    "CREATE INDEX events_unrouted_by_source ON events (source, id) WHERE position IS NULL",
    "DROP INDEX events_unrouted",
)


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)
