-- The tables as version 0001 made them. A change to models/tables needs a new migration.

CREATE TABLE config (
    kind TEXT NOT NULL,
    name TEXT NOT NULL,
    sealed BYTEA,
    origin TEXT NOT NULL,
    version BIGINT NOT NULL,
    CONSTRAINT config_pkey PRIMARY KEY (kind, name),
    CONSTRAINT config_origin CHECK (origin IN ('file', 'api'))
);
CREATE INDEX config_by_version ON config (version);

CREATE TABLE keys (
    id UUID DEFAULT next_id() NOT NULL,
    name TEXT NOT NULL,
    hash BYTEA NOT NULL,
    hint TEXT NOT NULL,
    scopes TEXT[] NOT NULL,
    sources TEXT[],
    dialect TEXT,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    last_used_at TIMESTAMP WITH TIME ZONE,
    revoked_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT keys_pkey PRIMARY KEY (id),
    CONSTRAINT keys_dialect CHECK (dialect IN ('beta', 'draft'))
);
CREATE UNIQUE INDEX keys_by_hash ON keys (hash);
CREATE UNIQUE INDEX keys_by_name ON keys (name) WHERE revoked_at IS NULL;

CREATE TABLE actions (
    id UUID DEFAULT next_id() NOT NULL,
    actor TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    source TEXT,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT actions_pkey PRIMARY KEY (id)
);
CREATE INDEX actions_by_kind ON actions (actor, action, coalesce(source, ''), id) INCLUDE (source);
CREATE INDEX actions_by_subject ON actions (subject, id);

CREATE TABLE feeds (
    id TEXT NOT NULL,
    source TEXT NOT NULL,
    kind TEXT NOT NULL,
    event TEXT,
    mode TEXT,
    cursor BYTEA,
    landmark TEXT,
    sealed BYTEA,
    expires_at TIMESTAMP WITH TIME ZONE,
    behind_since TIMESTAMP WITH TIME ZONE,
    worked_at TIMESTAMP WITH TIME ZONE,
    cut_off BOOLEAN DEFAULT false NOT NULL,
    due_at TIMESTAMP WITH TIME ZONE,
    attempt BIGINT DEFAULT 0 NOT NULL,
    worker TEXT,
    lease_until TIMESTAMP WITH TIME ZONE,
    failures INTEGER DEFAULT 0 NOT NULL,
    announced BOOLEAN DEFAULT false NOT NULL,
    error TEXT,
    error_at TIMESTAMP WITH TIME ZONE,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    removed_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT feeds_pkey PRIMARY KEY (id),
    CONSTRAINT feeds_kind CHECK (kind IN ('subscription', 'stream', 'endpoint')),
    CONSTRAINT feeds_mode CHECK (mode IN ('webhook', 'push', 'poll')),
    CONSTRAINT feeds_due_or_held CHECK (due_at IS NOT NULL OR lease_until IS NOT NULL)
);
CREATE INDEX feeds_by_source ON feeds (source);

CREATE TABLE grants (
    key TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    expires_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT grants_pkey PRIMARY KEY (key)
);

CREATE TABLE lanes (
    destination TEXT NOT NULL,
    lease BIGINT DEFAULT 0 NOT NULL,
    lease_until TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    backoff_until TIMESTAMP WITH TIME ZONE,
    backoffs INTEGER DEFAULT 0 NOT NULL,
    failures INTEGER DEFAULT 0 NOT NULL,
    failing_since TIMESTAMP WITH TIME ZONE,
    last_failure_at TIMESTAMP WITH TIME ZONE,
    last_error TEXT,
    last_delivery_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT lanes_pkey PRIMARY KEY (destination)
);

CREATE TABLE challenges (
    holder TEXT NOT NULL,
    count INTEGER NOT NULL,
    resets_at TIMESTAMP WITH TIME ZONE NOT NULL,
    CONSTRAINT challenges_pkey PRIMARY KEY (holder)
);

CREATE TABLE agents (
    name TEXT NOT NULL,
    paused BOOLEAN DEFAULT false NOT NULL,
    failures INTEGER DEFAULT 0 NOT NULL,
    failure TEXT,
    announced BOOLEAN DEFAULT false NOT NULL,
    backoff_until TIMESTAMP WITH TIME ZONE,
    day DATE,
    tokens BIGINT DEFAULT 0 NOT NULL,
    spent_on DATE,
    CONSTRAINT agents_pkey PRIMARY KEY (name)
);

CREATE TABLE plans (
    digest TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT plans_pkey PRIMARY KEY (digest)
);

CREATE TABLE rate_windows (
    server TEXT NOT NULL,
    calls TIMESTAMP WITH TIME ZONE[] NOT NULL,
    CONSTRAINT rate_windows_pkey PRIMARY KEY (server)
);

CREATE TABLE conversations (
    id UUID DEFAULT next_id() NOT NULL,
    agent TEXT NOT NULL,
    source TEXT NOT NULL,
    key TEXT NOT NULL,
    paused BOOLEAN DEFAULT false NOT NULL,
    taken_over_until TIMESTAMP WITH TIME ZONE,
    reason TEXT,
    next_turn_id UUID,
    due_at TIMESTAMP WITH TIME ZONE,
    suspect BOOLEAN DEFAULT false NOT NULL,
    resumed_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    last_event_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT conversations_pkey PRIMARY KEY (id),
    CONSTRAINT conversations_key_agent_source_key UNIQUE (key, agent, source)
);
CREATE INDEX conversations_by_kind ON conversations (agent, source, id);
CREATE INDEX conversations_due ON conversations (agent, due_at, next_turn_id) WHERE due_at IS NOT NULL;
CREATE INDEX conversations_held ON conversations (id) WHERE paused OR taken_over_until IS NOT NULL;

CREATE TABLE workers (
    name TEXT NOT NULL,
    version TEXT NOT NULL,
    started_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    seen_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT workers_pkey PRIMARY KEY (name)
);

CREATE TABLE tallies (
    period TEXT NOT NULL,
    start TIMESTAMP WITH TIME ZONE NOT NULL,
    source TEXT NOT NULL,
    agent TEXT NOT NULL,
    measure TEXT NOT NULL,
    label TEXT NOT NULL,
    value NUMERIC NOT NULL,
    CONSTRAINT tallies_pkey PRIMARY KEY (period, start, source, agent, measure, label)
);

CREATE TABLE tallied (
    only_row BOOLEAN DEFAULT true NOT NULL,
    position BIGINT DEFAULT 0 NOT NULL,
    finished_at TIMESTAMP WITH TIME ZONE DEFAULT 'epoch' NOT NULL,
    CONSTRAINT tallied_pkey PRIMARY KEY (only_row),
    CONSTRAINT tallied_only_row CHECK (only_row)
);

CREATE TABLE pruning (
    name TEXT NOT NULL,
    after UUID DEFAULT '00000000-0000-0000-0000-000000000000' NOT NULL,
    passed_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT pruning_pkey PRIMARY KEY (name)
);

CREATE TABLE dedupe_keys (
    key BYTEA NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT dedupe_keys_pkey PRIMARY KEY (key)
);
CREATE INDEX dedupe_keys_by_age ON dedupe_keys USING brin (created_at);

CREATE TABLE batches (
    id UUID NOT NULL,
    headers BYTEA,
    raw BYTEA,
    received_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT batches_pkey PRIMARY KEY (id)
);

CREATE TABLE events (
    id UUID DEFAULT next_id() NOT NULL,
    position BIGINT,
    source TEXT NOT NULL,
    origin TEXT,
    external_id TEXT NOT NULL,
    type TEXT NOT NULL,
    conversation TEXT,
    message TEXT,
    state TEXT DEFAULT 'pending' NOT NULL,
    reason TEXT,
    hops SMALLINT DEFAULT 0 NOT NULL,
    received_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    batch_id UUID,
    headers BYTEA,
    raw BYTEA,
    item BYTEA,
    CONSTRAINT events_pkey PRIMARY KEY (id),
    CONSTRAINT events_state CHECK (state IN ('pending', 'routed', 'unmatched', 'ignored', 'unreadable', 'set_aside'))
);
CREATE INDEX events_by_batch ON events (batch_id) WHERE batch_id IS NOT NULL;
CREATE INDEX events_by_conversation ON events (conversation, id) WHERE conversation IS NOT NULL;
CREATE INDEX events_by_external_id ON events (external_id);
CREATE INDEX events_by_kind ON events (type, source, coalesce(origin, source), state, id) INCLUDE (origin);
CREATE INDEX events_by_source ON events (source, id);
CREATE INDEX events_in_trouble ON events (state, id) WHERE state IN ('set_aside', 'unreadable');
CREATE INDEX events_by_type ON events (type, id) WHERE position IS NOT NULL;
CREATE INDEX events_unrouted ON events (id) WHERE position IS NULL;
CREATE UNIQUE INDEX events_by_position ON events (position) WHERE position IS NOT NULL;

CREATE TABLE log (
    only_row BOOLEAN DEFAULT true NOT NULL,
    head BIGINT DEFAULT 0 NOT NULL,
    pruned_through BIGINT DEFAULT 0 NOT NULL,
    CONSTRAINT log_pkey PRIMARY KEY (only_row),
    CONSTRAINT log_only_row CHECK (only_row)
);

CREATE TABLE rejections (
    source TEXT NOT NULL,
    cause TEXT NOT NULL,
    count BIGINT DEFAULT 0 NOT NULL,
    last_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    samples JSONB NOT NULL,
    CONSTRAINT rejections_pkey PRIMARY KEY (source, cause)
);

CREATE TABLE oauth_clients (
    id TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    allowed BOOLEAN DEFAULT false NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT oauth_clients_pkey PRIMARY KEY (id)
);

CREATE TABLE deliveries (
    id UUID DEFAULT next_id() NOT NULL,
    destination TEXT NOT NULL,
    event_id UUID,
    notice BYTEA,
    position BIGINT,
    source TEXT NOT NULL,
    event_source TEXT NOT NULL,
    type TEXT NOT NULL,
    state TEXT DEFAULT 'pending' NOT NULL,
    reason TEXT,
    tries INTEGER DEFAULT 0 NOT NULL,
    attempts JSONB DEFAULT '[]' NOT NULL,
    due_at TIMESTAMP WITH TIME ZONE,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT deliveries_pkey PRIMARY KEY (id),
    CONSTRAINT deliveries_state CHECK (state IN ('pending', 'delivered', 'failed')),
    CONSTRAINT deliveries_due_while_pending CHECK ((state = 'pending') = (due_at IS NOT NULL)),
    CONSTRAINT deliveries_event_or_notice CHECK ((event_id IS NULL) <> (notice IS NULL)),
    CONSTRAINT deliveries_event_id_fkey FOREIGN KEY(event_id) REFERENCES events (id) ON DELETE CASCADE
);
CREATE INDEX deliveries_by_kind ON deliveries (destination, type, event_source, source, state, id);
CREATE INDEX deliveries_by_state ON deliveries (state, id) WHERE state <> 'delivered';
CREATE INDEX deliveries_due ON deliveries (destination, due_at, position) WHERE state = 'pending';
CREATE INDEX deliveries_unsettled ON deliveries (destination, position) WHERE due_at IS NOT NULL;
CREATE UNIQUE INDEX deliveries_once ON deliveries (event_id, destination);

CREATE TABLE subscriptions (
    id UUID DEFAULT next_id() NOT NULL,
    destination TEXT GENERATED ALWAYS AS ('subscription:' || id::text) STORED NOT NULL,
    handle TEXT NOT NULL,
    key_id UUID,
    holder TEXT NOT NULL,
    dialect TEXT NOT NULL,
    name TEXT NOT NULL,
    arguments JSONB NOT NULL,
    source TEXT NOT NULL,
    type_like TEXT,
    conversation TEXT,
    visible TEXT[],
    host TEXT NOT NULL,
    sealed BYTEA NOT NULL,
    state TEXT DEFAULT 'active' NOT NULL,
    reason TEXT,
    replay_after BIGINT NOT NULL,
    replay_through BIGINT NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
    CONSTRAINT subscriptions_pkey PRIMARY KEY (id),
    CONSTRAINT subscriptions_state CHECK (state IN ('active', 'lapsed', 'ended')),
    CONSTRAINT subscriptions_dialect CHECK (dialect IN ('beta', 'draft')),
    CONSTRAINT subscriptions_key_id_fkey FOREIGN KEY(key_id) REFERENCES keys (id) ON DELETE CASCADE
);
CREATE INDEX subscriptions_by_handle ON subscriptions (handle);
CREATE UNIQUE INDEX subscriptions_active ON subscriptions (handle) WHERE state = 'active';
CREATE UNIQUE INDEX subscriptions_by_destination ON subscriptions (destination);

CREATE TABLE turns (
    id UUID DEFAULT next_id() NOT NULL,
    conversation_id UUID NOT NULL,
    agent TEXT NOT NULL,
    source TEXT NOT NULL,
    conversation TEXT NOT NULL,
    trigger TEXT NOT NULL,
    state TEXT DEFAULT 'queued' NOT NULL,
    reason TEXT,
    position BIGINT NOT NULL,
    likeness BYTEA NOT NULL,
    trigger_bind BYTEA NOT NULL,
    event_count INTEGER NOT NULL,
    batch INTEGER NOT NULL,
    hops SMALLINT DEFAULT 0 NOT NULL,
    restarts_left SMALLINT DEFAULT 0 NOT NULL,
    not_before TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    attempt INTEGER DEFAULT 0 NOT NULL,
    worker TEXT,
    lease_until TIMESTAMP WITH TIME ZONE,
    stop_reason TEXT,
    crashes INTEGER DEFAULT 0 NOT NULL,
    stalls INTEGER DEFAULT 0 NOT NULL,
    stalled_since TIMESTAMP WITH TIME ZONE,
    run INTEGER DEFAULT 1 NOT NULL,
    agent_version TEXT,
    plan TEXT,
    prompt BYTEA,
    started_at TIMESTAMP WITH TIME ZONE,
    withheld TEXT[],
    output BYTEA,
    input_tokens BIGINT DEFAULT 0 NOT NULL,
    output_tokens BIGINT DEFAULT 0 NOT NULL,
    cost NUMERIC,
    journal_bytes BIGINT DEFAULT 0 NOT NULL,
    active_seconds DOUBLE PRECISION DEFAULT 0 NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    finished_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT turns_pkey PRIMARY KEY (id),
    CONSTRAINT turns_state CHECK (state IN ('queued', 'running', 'waiting', 'uncertain', 'completed', 'failed', 'cancelled')),
    CONSTRAINT turns_leased CHECK ((state = 'running') = (lease_until IS NOT NULL)),
    CONSTRAINT turns_finished CHECK ((state IN ('completed', 'failed', 'cancelled')) = (finished_at IS NOT NULL)),
    CONSTRAINT turns_conversation_id_fkey FOREIGN KEY(conversation_id) REFERENCES conversations (id) ON DELETE CASCADE
);
CREATE INDEX turns_by_conversation ON turns (conversation, id);
CREATE INDEX turns_by_finish ON turns (finished_at) WHERE finished_at IS NOT NULL;
CREATE INDEX turns_by_kind ON turns (agent, state, source, trigger, coalesce(agent_version, ''), id) INCLUDE (agent_version);
CREATE INDEX turns_by_start ON turns (conversation_id, started_at) WHERE started_at IS NOT NULL;
CREATE INDEX turns_by_state ON turns (state, id);
CREATE INDEX turns_in_order ON turns (conversation_id, position, id);
CREATE INDEX turns_queued ON turns (conversation_id, position, id) WHERE state = 'queued';
CREATE UNIQUE INDEX turns_one_running ON turns (conversation_id) WHERE state = 'running';

CREATE TABLE passes (
    hash BYTEA NOT NULL,
    kind TEXT NOT NULL,
    key_id UUID,
    expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
    CONSTRAINT passes_pkey PRIMARY KEY (hash),
    CONSTRAINT passes_kind CHECK (kind IN ('link', 'cookie')),
    CONSTRAINT passes_key_id_fkey FOREIGN KEY(key_id) REFERENCES keys (id) ON DELETE CASCADE
);
CREATE INDEX passes_by_expiry ON passes (expires_at);

CREATE TABLE oauth_tokens (
    hash BYTEA NOT NULL,
    kind TEXT NOT NULL,
    key_id UUID NOT NULL,
    client_id TEXT NOT NULL,
    scopes TEXT[] NOT NULL,
    terms JSONB NOT NULL,
    expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
    spent_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT oauth_tokens_pkey PRIMARY KEY (hash),
    CONSTRAINT oauth_tokens_kind CHECK (kind IN ('code', 'access', 'refresh')),
    CONSTRAINT oauth_tokens_key_id_fkey FOREIGN KEY(key_id) REFERENCES keys (id) ON DELETE CASCADE,
    CONSTRAINT oauth_tokens_client_id_fkey FOREIGN KEY(client_id) REFERENCES oauth_clients (id) ON DELETE CASCADE
);
CREATE INDEX oauth_tokens_by_client ON oauth_tokens (client_id);
CREATE INDEX oauth_tokens_by_expiry ON oauth_tokens (expires_at);

CREATE TABLE inbox (
    event_id UUID NOT NULL,
    trigger TEXT NOT NULL,
    conversation_id UUID NOT NULL,
    position BIGINT NOT NULL,
    turn_id UUID,
    noted_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT inbox_pkey PRIMARY KEY (event_id, trigger),
    CONSTRAINT inbox_event_id_fkey FOREIGN KEY(event_id) REFERENCES events (id),
    CONSTRAINT inbox_conversation_id_fkey FOREIGN KEY(conversation_id) REFERENCES conversations (id) ON DELETE CASCADE,
    CONSTRAINT inbox_turn_id_fkey FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
CREATE INDEX inbox_by_turn ON inbox (turn_id);
CREATE INDEX inbox_in_order ON inbox (conversation_id, position);
CREATE INDEX inbox_notes ON inbox (conversation_id, position) WHERE noted_at IS NOT NULL;

CREATE TABLE steps (
    turn_id UUID NOT NULL,
    run INTEGER NOT NULL,
    request INTEGER NOT NULL,
    call INTEGER NOT NULL,
    state TEXT NOT NULL,
    tool TEXT,
    safety TEXT,
    arguments BYTEA,
    fingerprint BYTEA,
    approved BOOLEAN DEFAULT false NOT NULL,
    sends INTEGER DEFAULT 0 NOT NULL,
    first_sent_at TIMESTAMP WITH TIME ZONE,
    result BYTEA,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    settled_at TIMESTAMP WITH TIME ZONE,
    CONSTRAINT steps_pkey PRIMARY KEY (turn_id, run, request, call),
    CONSTRAINT steps_state CHECK (state IN ('waiting', 'ready', 'sent', 'unknown', 'done', 'refused')),
    CONSTRAINT steps_safety CHECK (safety IN ('read_only', 'idempotent', 'keyed', 'unsafe')),
    CONSTRAINT steps_settled CHECK ((state IN ('done', 'refused')) = (settled_at IS NOT NULL)),
    CONSTRAINT steps_turn_id_fkey FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
CREATE INDEX steps_by_fingerprint ON steps (fingerprint) WHERE fingerprint IS NOT NULL;

CREATE TABLE approvals (
    id UUID DEFAULT next_id() NOT NULL,
    turn_id UUID NOT NULL,
    agent TEXT NOT NULL,
    source TEXT NOT NULL,
    tool TEXT NOT NULL,
    arguments BYTEA NOT NULL,
    fixed TEXT[] NOT NULL,
    state TEXT DEFAULT 'pending' NOT NULL,
    reason TEXT,
    decided_by TEXT,
    decided_at TIMESTAMP WITH TIME ZONE,
    expires_at TIMESTAMP WITH TIME ZONE NOT NULL,
    created_at TIMESTAMP WITH TIME ZONE DEFAULT clock_timestamp() NOT NULL,
    CONSTRAINT approvals_pkey PRIMARY KEY (id),
    CONSTRAINT approvals_state CHECK (state IN ('pending', 'approved', 'denied', 'expired', 'cancelled')),
    CONSTRAINT approvals_turn_id_fkey FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
CREATE INDEX approvals_by_expiry ON approvals (expires_at) WHERE state = 'pending';
CREATE INDEX approvals_by_kind ON approvals (agent, source, tool, state, id);
CREATE INDEX approvals_by_turn ON approvals (turn_id);

CREATE TABLE tallied_turns (
    turn_id UUID NOT NULL,
    finished_at TIMESTAMP WITH TIME ZONE NOT NULL,
    input_tokens BIGINT NOT NULL,
    output_tokens BIGINT NOT NULL,
    cost NUMERIC,
    CONSTRAINT tallied_turns_pkey PRIMARY KEY (turn_id),
    CONSTRAINT tallied_turns_turn_id_fkey FOREIGN KEY(turn_id) REFERENCES turns (id) ON DELETE CASCADE
);
