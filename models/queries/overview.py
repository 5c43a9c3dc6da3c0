"""The overview: items that need an operator, the backlog, and statistics for a period."""

from collections import defaultdict
from datetime import datetime
from enum import StrEnum
from functools import cache

import sqlalchemy as sa
from pydantic import BaseModel, Field

from wakeline.core.database import Queries, Row
from wakeline.core.principal import Principal
from wakeline.models.db.ids import get_first_id_at
from wakeline.models.db.statements import (
    Condition,
    Expression,
    Parameter,
    Select,
    build_capped_count,
    compile_sql,
    match_parameter,
)
from wakeline.models.db.visibility import (
    EVENT_OWNER,
    bind_visible_sources,
    build_source_condition,
    is_limited,
)
from wakeline.models.health.problems import Problem
from wakeline.models.queries.conversations import AgentView, list_agents
from wakeline.models.queries.deliveries import build_delivery_condition
from wakeline.models.queries.feeds import FeedState, list_feeds_by_source
from wakeline.models.queries.time_series import Point, build_point
from wakeline.models.services import Services
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.stats import worker_heartbeats
from wakeline.models.stats.rollups import PERIODS, Period
from wakeline.models.stats.worker_heartbeats import WorkerView
from wakeline.models.tables.config import config as config_entries
from wakeline.models.tables.deliveries import deliveries, delivery_queues
from wakeline.models.tables.events import events
from wakeline.models.tables.installation import restores
from wakeline.models.tables.log_states import DeliveryState, EventState
from wakeline.models.tables.stats import metric_rollups
from wakeline.models.tables.turns import agents, conversations, turns

MAX_COUNT = 10_000  # bounds the cost of the overview when the backlog is large


class Attention(BaseModel):
    """Items that need an operator, each capped at 10,000. Failures are limited to the period."""

    approvals: int
    uncertain_turns: int
    paused_conversations: int
    failed_turns: int
    unconfirmed_turns: int
    failed_deliveries: int
    set_aside_events: int
    unreadable_events: int
    failing_servers: int
    unrecovered_restores: int


class Waiting(BaseModel):
    count: int = Field(description="Capped at 10,000.")
    age_seconds: float | None = Field(description="The age of the oldest due item.")


class Backlog(BaseModel):
    events: Waiting
    turns: Waiting
    deliveries: Waiting


class SourceStatus(StrEnum):
    RECEIVING = "receiving"
    REJECTING = "rejecting"
    QUIET = "quiet"
    NEW = "new"


class SourceHealth(BaseModel):
    name: str
    provider: str
    status: SourceStatus = Field(
        description="`rejecting`: its latest request was rejected. `quiet`: no event in the "
        "period. `new`: no event at all."
    )
    events: int
    last_event_at: datetime | None
    last_rejection_at: datetime | None
    last_rejection: str | None
    feed_error: str | None = Field(description="The last error of a failing feed, if any.")


class FailingDestination(BaseModel):
    name: str
    failing_since: datetime
    last_error: str


class FailingServer(BaseModel):
    name: str
    waiting_turns: int
    reason: str | None = Field(description="The `reason` of the oldest waiting turn.")


class Overview(BaseModel):
    period: Period
    step_seconds: int
    problems: list[Problem]
    attention: Attention
    backlog: Backlog
    total: Point
    series: list[Point] = Field(description="Oldest first, with no gaps. The last is partial.")
    sources: list[SourceHealth]
    failing_destinations: list[FailingDestination]
    failing_servers: list[FailingServer]
    live_workers: int
    workers: list[WorkerView] = Field(description="Empty for a key limited to some sources.")
    agents: list[AgentView] = Field(description="Empty for a key limited to some sources.")


async def get_overview(
    services: Services, principal: Principal, period: Period = "24h"
) -> Overview:
    db, config = services.db, await services.config_store.load_current(services.db)
    step, step_count = PERIODS[period]
    latest = await db.value("SELECT date_bin(%(step)s, now(), 'epoch')", step=step)
    starts = [latest - step * steps_ago for steps_ago in reversed(range(step_count))]
    limited = is_limited(principal)
    rollups = await db.all(
        _compile_rollup_sums(limited),
        period=period,
        since=starts[0],
        **bind_visible_sources(principal),
    )
    rollups_by_start: dict[datetime, list[Row]] = defaultdict(list)
    for rollup in rollups:
        rollups_by_start[rollup["start"]].append(rollup)
    workers = await worker_heartbeats.list_live_workers(db)
    return Overview(
        period=period,
        step_seconds=int(step.total_seconds()),
        problems=[
            problem.model_copy(update={"detail": None}) if limited else problem
            for problem in await services.health.list_problems()
        ],
        attention=await count_attention_items(db, principal, starts[0]),
        backlog=await get_backlog(db, principal),
        total=build_point(starts[0], rollups),
        series=[build_point(start, rollups_by_start[start]) for start in starts],
        sources=await _list_source_health(db, config, principal, period, starts[0]),
        failing_destinations=await list_failing_destinations(db, config, principal),
        failing_servers=await list_failing_servers(db, principal),
        live_workers=len(workers),
        workers=[] if limited else workers,
        agents=[] if limited else await list_agents(db, config),
    )


async def count_attention_items(db: Queries, principal: Principal, since: datetime) -> Attention:
    """Return the `Attention` counts. Failures count only if they were created from `since` on."""
    [row] = await db.all(
        _compile_attention_counts(is_limited(principal)),
        since=get_first_id_at(since),
        **bind_visible_sources(principal),
    )
    return Attention(**row)


async def get_backlog(db: Queries, principal: Principal) -> Backlog:
    """Return the backlog. Paused or scheduled work is counted, but has no age until it is due."""
    rows = await db.all(_compile_backlog(is_limited(principal)), **bind_visible_sources(principal))
    return Backlog.model_validate({row["kind"]: row for row in rows})


async def list_failing_destinations(
    db: Queries, config: Config, principal: Principal
) -> list[FailingDestination]:
    rows = await db.all(
        """
        SELECT destination AS name, failing_since, last_error FROM delivery_queues
        WHERE destination = ANY(%(names)s::text[]) AND failing_since IS NOT NULL ORDER BY 1
        """,
        names=[
            name
            for name, spec in config.destinations.items()
            if not is_limited(principal)
            or (spec.source != SYSTEM_SOURCE and principal.can_access(spec.source))
        ],
    )
    return [FailingDestination(**row) for row in rows]


async def list_failing_servers(db: Queries, principal: Principal) -> list[FailingServer]:
    sql = _compile_failing_servers(is_limited(principal))
    return [FailingServer(**row) for row in await db.all(sql, **bind_visible_sources(principal))]


async def get_feed_errors(db: Queries, sources: list[str]) -> dict[str, str | None]:
    """Return the last error of a failing feed, for each of `sources` that has one."""
    return {
        source: feed.last_error
        for source, feeds in (await list_feeds_by_source(db, sources)).items()
        for feed in feeds
        if feed.state is FeedState.FAILING
    }


async def _list_source_health(
    db: Queries, config: Config, principal: Principal, period: Period, since: datetime
) -> list[SourceHealth]:
    names = [name for name in config.sources if principal.can_access(name)]
    rows = await db.all(
        """
        SELECT name, coalesce(events, 0) AS events, last_event_at, last_rejection_at,
               last_rejection, CASE
                   WHEN last_rejection_at > greatest(last_event_at, %(since)s) THEN 'rejecting'
                   WHEN last_event_at >= %(since)s THEN 'receiving'
                   WHEN last_event_at IS NULL THEN 'new' ELSE 'quiet' END AS status
        FROM unnest(%(names)s::text[]) AS name
        LEFT JOIN (
            SELECT source AS name, sum(value) AS events FROM metric_rollups
            WHERE period = %(period)s AND start >= %(since)s AND measure = 'events' GROUP BY 1
        ) counted USING (name)
        LEFT JOIN LATERAL (
            -- A range condition forces the index `events_by_source`. With `source = name`, the
            -- planner scans the primary key, and reads all of it for a source with no new events.
            SELECT received_at AS last_event_at FROM events
            WHERE source >= name AND source <= name ORDER BY source DESC, id DESC LIMIT 1
        ) latest ON true
        LEFT JOIN LATERAL (
            SELECT last_at AS last_rejection_at, cause AS last_rejection FROM rejections
            WHERE source = name ORDER BY last_at DESC LIMIT 1
        ) rejected ON true
        ORDER BY name
        """,
        names=names,
        period=period,
        since=since,
    )
    errors = await get_feed_errors(db, names)
    return [
        SourceHealth(
            **row, provider=config.sources[row["name"]].provider, feed_error=errors.get(row["name"])
        )
        for row in rows
    ]


def _select_visible(table: sa.Table, limited: bool) -> Select:
    """Select the rows of `table`, restricted to the visible sources if `limited`."""
    rows = sa.select(1).select_from(table)
    if not limited:
        return rows
    if table is deliveries:
        return rows.where(build_delivery_condition())
    return rows.where(build_source_condition(EVENT_OWNER if table is events else table.c.source))


@cache
def _compile_rollup_sums(limited: bool) -> str:
    rollup = metric_rollups.c
    group = (rollup.start, rollup.measure, rollup.label)
    return compile_sql(
        _select_visible(metric_rollups, limited)
        .with_only_columns(*group, sa.cast(sa.func.sum(rollup.value), sa.Double).label("value"))
        .where(match_parameter(rollup.period, "period"), rollup.start >= Parameter("since"))
        .group_by(*group)
    )


@cache
def _compile_attention_counts(limited: bool) -> str:
    def select_rows(table: sa.Table, condition: Condition) -> Select:
        return _select_visible(table, limited).where(condition)

    def select_recent(table: sa.Table, state: str) -> Select:
        return select_rows(table, table.c.state == state).where(table.c.id >= Parameter("since"))

    rows_by_field = {
        # A turn in state `waiting` has exactly one pending approval.
        "approvals": select_rows(turns, turns.c.state == "waiting"),
        "uncertain_turns": select_rows(turns, turns.c.state == "uncertain"),
        "paused_conversations": select_rows(conversations, conversations.c.paused),
        "failed_turns": select_recent(turns, "failed"),
        "unconfirmed_turns": select_rows(turns, turns.c.has_unconfirmed_write).where(
            turns.c.id >= Parameter("since")
        ),
        "failed_deliveries": select_recent(deliveries, DeliveryState.FAILED),
        "set_aside_events": select_recent(events, EventState.SET_ASIDE),
        "unreadable_events": select_recent(events, EventState.UNREADABLE),
        "failing_servers": _select_turns_by_failing_server(limited),
        "unrecovered_restores": sa.select(1).where(restores.c.recovered_at.is_(None)),
    }
    counts = [
        build_capped_count(rows, MAX_COUNT).label(name) for name, rows in rows_by_field.items()
    ]
    return compile_sql(sa.select(*counts))


@cache
def _compile_backlog(limited: bool) -> str:
    unrouted = _select_visible(events, limited).where(events.c.position.is_(None))
    queued = _select_visible(turns, limited).where(turns.c.state == "queued")
    pending = _select_visible(deliveries, limited).where(
        deliveries.c.state == DeliveryState.PENDING
    )

    # The indexes start with a source, an agent or a destination, so each needs its own lookup.
    sources = sa.union_all(
        sa.select(config_entries.c.name).where(config_entries.c.kind == "sources"),
        sa.select(sa.literal(SYSTEM_SOURCE)),
    ).subquery("sources")
    first_event = (
        unrouted.with_only_columns(events.c.received_at)
        .where(events.c.source.between(sources.c.name, sources.c.name))
        .order_by(events.c.source, events.c.id)
        .limit(1)
    )
    oldest_event = sa.select(sa.func.min(first_event.scalar_subquery())).select_from(sources)
    agent_rows = _select_visible(conversations, limited).where(
        conversations.c.agent == config_entries.c.name
    )
    oldest_turn = (
        _select_earliest(agent_rows, conversations.c.due_at)
        .outerjoin_from(config_entries, agents, agents.c.name == config_entries.c.name)
        .where(config_entries.c.kind == "agents", agents.c.paused.is_not(True))
    )
    queue_rows = pending.where(deliveries.c.destination == delivery_queues.c.destination)
    oldest_delivery = _select_earliest(queue_rows, deliveries.c.due_at).select_from(delivery_queues)

    # VALUES is not flattened into the outer query, so each subquery is evaluated once.
    backlog = sa.values(
        sa.column("kind", sa.Text), sa.column("count"), sa.column("due_at"), name="backlog"
    ).data(
        [
            (kind, build_capped_count(rows, MAX_COUNT), oldest.scalar_subquery())
            for kind, rows, oldest in (
                ("events", unrouted, oldest_event),
                ("turns", queued, oldest_turn),
                ("deliveries", pending, oldest_delivery),
            )
        ]
    )
    now, due_at = sa.func.now(), backlog.c.due_at
    age_seconds = sa.case((due_at <= now, sa.func.date_part("epoch", now - due_at)))
    return compile_sql(sa.select(backlog.c.kind, backlog.c.count, age_seconds.label("age_seconds")))


def _select_earliest(correlated_rows: Select, due_at: Expression) -> Select:
    """Select the minimum `due_at` of `correlated_rows`, over all rows of the outer query."""
    earliest = correlated_rows.with_only_columns(sa.func.min(due_at)).scalar_subquery()
    return sa.select(sa.func.min(earliest))


def _select_turns_by_failing_server(limited: bool) -> Select:
    server = turns.c.failing_server
    return _select_visible(turns, limited).where(server.is_not(None)).group_by(server)


@cache
def _compile_failing_servers(limited: bool) -> str:
    reasons = sa.func.array_agg(turns.c.reason).aggregate_order_by(turns.c.id)
    return compile_sql(
        _select_turns_by_failing_server(limited)
        .with_only_columns(
            turns.c.failing_server.label("name"),
            sa.func.count().label("waiting_turns"),
            sa.Grouping(reasons.filter(turns.c.reason.is_not(None)))[1].label("reason"),
        )
        .order_by(turns.c.failing_server)
    )
