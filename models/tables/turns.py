"""Conversations, their turns, and each turn's journal."""

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import ARRAY

from wakeline.models.tables.columns import (
    Time,
    btree_index,
    cascading_foreign_key,
    counter_column,
    enum_check,
    filter_index,
    flag_column,
    format_in_list,
    id_column,
    metadata,
    optional_column,
    required_column,
    timestamp_column,
)
from wakeline.models.tables.turn_states import (
    FINISHED_TURN_STATES,
    SETTLED_STEP_STATES,
    ApprovalState,
    Safety,
    StepState,
    TurnState,
)

# An agent's runtime state. Its definition is in the config.
agents = sa.Table(
    "agents",
    metadata,
    sa.Column("name", sa.Text, primary_key=True),
    flag_column("paused"),
    counter_column("failures"),
    optional_column("failure", sa.Text),
    flag_column("alert_sent"),
    optional_column("backoff_until", Time),
    optional_column("day", sa.Date),
    counter_column("tokens", sa.BigInteger),
    optional_column("budget_alert_date", sa.Date),  # the last day with a budget alert
)

# An agent's spec and tool definitions when a turn started, shared by content.
agent_snapshots = sa.Table(
    "agent_snapshots",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    required_column("sealed", sa.LargeBinary),
    timestamp_column("created_at"),  # renewed while new turns use it
)

# Each server's latest tool list, so that a new worker can start turns while the server is down.
tool_listings = sa.Table(
    "tool_listings",
    metadata,
    sa.Column("server", sa.Text, primary_key=True),
    required_column("sealed", sa.LargeBinary),
)

# When each rate-limited server was last called.
rate_windows = sa.Table(
    "rate_windows",
    metadata,
    sa.Column("server", sa.Text, primary_key=True),
    required_column("calls", ARRAY(Time)),
)

conversations = sa.Table(
    "conversations",
    metadata,
    id_column(),
    required_column("agent", sa.Text),
    required_column("source", sa.Text),
    required_column("key", sa.Text),
    flag_column("paused"),
    optional_column("taken_over_until", Time),
    optional_column("reason", sa.Text),
    # The turn that may start next, and when. Both are null while one runs.
    optional_column("next_turn_id", sa.Uuid),
    optional_column("due_at", Time),
    flag_column("requires_isolation"),  # that turn may have crashed a worker
    timestamp_column("resumed_at"),  # turn limits count from here
    timestamp_column("created_at"),
    timestamp_column("last_event_at"),
    sa.UniqueConstraint("key", "agent", "source"),
    btree_index(
        "conversations_due", "agent", "source", "due_at", "next_turn_id", where="due_at IS NOT NULL"
    ),
    btree_index("conversations_held", "id", where="paused OR taken_over_until IS NOT NULL"),
    filter_index("conversations", "agent", "source"),
)

turns = sa.Table(
    "turns",
    metadata,
    id_column(),
    required_column("conversation_id", sa.Uuid, cascading_foreign_key("conversations")),
    required_column("agent", sa.Text),
    required_column("source", sa.Text),
    required_column("conversation", sa.Text),
    required_column("trigger", sa.Text),
    required_column("state", sa.Text, default="'queued'"),
    optional_column("reason", sa.Text),
    # Set by the router.
    required_column("position", sa.BigInteger),  # of its first event
    required_column("grouping_key", sa.LargeBinary),  # events share a turn only if this is equal
    required_column("trigger_bind", sa.LargeBinary),
    required_column("event_count", sa.Integer),
    counter_column("event_memory_bytes", sa.BigInteger),  # an estimate, once they are parsed
    required_column("batch", sa.Integer),
    counter_column("hops", sa.SmallInteger),
    counter_column("restarts_left", sa.SmallInteger),
    timestamp_column("not_before"),
    # The lease.
    counter_column("attempt"),
    optional_column("worker", sa.Text),
    optional_column("lease_until", Time),
    optional_column("stop_reason", sa.Text),  # a cancel that waits for a call in flight
    counter_column("crash_count"),
    counter_column("retry_count"),
    optional_column("stalled_since", Time),
    optional_column(
        "failing_server", sa.Text
    ),  # the tool server whose lasting failure blocks the turn
    # Fixed when a run starts. A restart begins the next run.
    required_column("run", sa.Integer, default="1"),
    optional_column("agent_version", sa.Text),
    optional_column("snapshot_digest", sa.Text),
    optional_column("prompt", sa.LargeBinary),
    optional_column("started_at", Time),
    optional_column("key_namespace", sa.Uuid),  # if null, the keys derive from `id` and `run`
    optional_column("first_event_at", Time),
    flag_column("is_backlog"),  # it cannot be a response to an earlier turn, so it is no loop
    optional_column("withheld", ARRAY(sa.Text)),  # why some tools were hidden from the model
    # The result.
    optional_column("output", sa.LargeBinary),
    flag_column("erased"),
    flag_column("has_unconfirmed_write"),  # it ended, but a write may not have taken effect
    counter_column("input_tokens", sa.BigInteger),
    counter_column("output_tokens", sa.BigInteger),
    optional_column("cost", sa.Numeric),
    counter_column("journal_bytes", sa.BigInteger),
    counter_column("active_seconds", sa.Double),
    timestamp_column("created_at"),
    optional_column("finished_at", Time),
    enum_check("state", *TurnState),
    sa.CheckConstraint("(state = 'running') = (lease_until IS NOT NULL)", name="leased"),
    sa.CheckConstraint(
        f"({format_in_list('state', FINISHED_TURN_STATES)}) = (finished_at IS NOT NULL)",
        name="finished",
    ),
    btree_index("turns_one_running", "conversation_id", where="state = 'running'", unique=True),
    btree_index("turns_queued", "conversation_id", "position", "id", where="state = 'queued'"),
    btree_index("turns_in_order", "conversation_id", "position", "id"),
    btree_index("turns_by_start", "conversation_id", "started_at", where="started_at IS NOT NULL"),
    btree_index("turns_by_state", "state", "id"),
    btree_index("turns_by_finish", "finished_at", where="finished_at IS NOT NULL"),
    filter_index(
        "turns",
        "agent",
        "state",
        "source",
        "trigger",
        "coalesce(agent_version, '')",
        include="agent_version",
    ),
    btree_index("turns_unconfirmed", "id", where="has_unconfirmed_write"),
    btree_index("turns_by_conversation", "conversation", "id"),
    btree_index("turns_by_failing_server", "failing_server", where="failing_server IS NOT NULL"),
)

# Which trigger matched which event, and its turn. A note joins the history without one.
trigger_matches = sa.Table(
    "trigger_matches",
    metadata,
    required_column("event_id", sa.Uuid, sa.ForeignKey("events.id")),
    required_column("trigger", sa.Text),
    required_column("conversation_id", sa.Uuid, cascading_foreign_key("conversations")),
    required_column("position", sa.BigInteger),
    optional_column("turn_id", sa.Uuid, cascading_foreign_key("turns")),
    optional_column("noted_at", Time),
    sa.PrimaryKeyConstraint("event_id", "trigger"),
    btree_index("trigger_matches_by_turn", "turn_id"),
    btree_index("trigger_matches_in_order", "conversation_id", "position"),
    btree_index(
        "trigger_matches_notes", "conversation_id", "position", where="noted_at IS NOT NULL"
    ),
)

steps = sa.Table(
    "steps",
    metadata,
    required_column("turn_id", sa.Uuid, cascading_foreign_key("turns")),
    required_column("run", sa.Integer),
    required_column("request", sa.Integer),
    required_column("call", sa.Integer),  # 0 is the model's reply, and its tool calls count from 1
    required_column("state", sa.Text),
    optional_column("tool", sa.Text),
    optional_column("safety", sa.Text),
    optional_column("arguments", sa.LargeBinary),
    optional_column("fingerprint", sa.LargeBinary),  # of a write, to find an equal one
    flag_column("approved"),
    counter_column("send_count"),
    optional_column("first_sent_at", Time),
    optional_column("result", sa.LargeBinary),
    optional_column(
        "rich_result", sa.LargeBinary
    ),  # the result with its attachments, if it has any
    optional_column(
        "executing_until", Time
    ),  # renewed while a thread runs the call past its timeout
    timestamp_column("created_at"),
    optional_column("settled_at", Time),
    sa.PrimaryKeyConstraint("turn_id", "run", "request", "call"),
    enum_check("state", *StepState),
    enum_check("safety", *Safety),
    sa.CheckConstraint(
        f"({format_in_list('state', SETTLED_STEP_STATES)}) = (settled_at IS NOT NULL)",
        name="settled",
    ),
    btree_index("steps_by_fingerprint", "fingerprint", where="fingerprint IS NOT NULL"),
)

approvals = sa.Table(
    "approvals",
    metadata,
    id_column(),
    required_column("turn_id", sa.Uuid, cascading_foreign_key("turns")),
    required_column("agent", sa.Text),  # this and the source are the turn's, for the list's index
    required_column("source", sa.Text),
    required_column("tool", sa.Text),
    required_column("arguments", sa.LargeBinary),
    required_column("bound_arguments", ARRAY(sa.Text)),  # the arguments that an edit may not change
    optional_column("arguments_schema", sa.LargeBinary),  # the JSON schema that an edit must match
    optional_column("earlier_error", sa.Text),  # of this tool's unconfirmed call in the same turn
    required_column("state", sa.Text, default="'pending'"),
    optional_column("reason", sa.Text),
    optional_column("decided_by", sa.Text),
    optional_column("decided_at", Time),
    required_column("expires_at", Time),
    timestamp_column("created_at"),
    enum_check("state", *ApprovalState),
    btree_index("approvals_by_turn", "turn_id"),
    btree_index("approvals_by_expiry", "expires_at", where="state = 'pending'"),
    filter_index("approvals", "agent", "source", "tool", "state"),
)
