"""Prometheus metrics. They are read from PostgreSQL, so each receiver reports the deployment.

Label values come from the config or from a fixed list, and never from a request.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from datetime import UTC, datetime
from itertools import accumulate, product

from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from wakeline.core.database import Queries, Row
from wakeline.core.principal import ADMIN
from wakeline.models.events.rejections import NO_SOURCE
from wakeline.models.health.problems import Problem, ProblemCode
from wakeline.models.queries import overview
from wakeline.models.queries.conversations import list_agents
from wakeline.models.spec.config import Config
from wakeline.models.spec.system_events import SYSTEM_EVENT_TYPES
from wakeline.models.stats import worker_heartbeats
from wakeline.models.stats.rollups import LATENCY_BOUNDS
from wakeline.models.tables.log_states import EventState
from wakeline.models.tables.turn_states import FINISHED_TURN_STATES
from wakeline.models.turns.claims import count_claimable_turns

_ROUTED_STATES = [state for state in EventState if state != EventState.PENDING]


async def collect_metrics(db: Queries, config: Config) -> list[Metric]:
    sums = await db.all(
        """
        SELECT measure, CASE WHEN agent = '' THEN source ELSE agent END AS name, label,
               sum(value)::float8 AS value
        FROM metric_rollups WHERE period = 'ever' GROUP BY 1, 2, 3
        """
    )
    return [
        *_build_counters(config, sums),
        await _collect_rejections(db, config),
        *await _collect_gauges(db, config),
    ]


def build_problem_gauges(problems: list[Problem]) -> list[Metric]:
    codes = {problem.code for problem in problems}
    return [
        _build_labeled_gauge(
            "code",
            "problem",
            "1 while this receiver detects the problem.",
            {code: code in codes for code in ProblemCode},
        ),
        _build_gauge(
            "redis_up", "1 if this receiver can use Redis.", ProblemCode.REDIS_UNUSABLE not in codes
        ),
    ]


def _build_gauge(name: str, description: str, value: float) -> Metric:
    return GaugeMetricFamily(f"wakeline_{name}", description, value)


def _build_counters(config: Config, sums: list[Row]) -> Iterator[Metric]:
    def build_counter(measure: str, name: str, description: str, **labels: Iterable[str]) -> Metric:
        """Return every label combination, even at zero, or `increase` would miss its first rise."""
        family = CounterMetricFamily(f"wakeline_{name}", description, labels=list(labels))
        for values in product(*labels.values()):
            family.add_metric(values, totals[measure, *values])
        return family

    totals: Counter[tuple[str, ...]] = Counter(
        {(row["measure"], *filter(None, (row["name"], row["label"]))): row["value"] for row in sums}
    )
    totals.update({("own", row["label"]): row["value"] for row in sums if row["measure"] == "own"})
    sources, agents = config.sources, config.agents
    yield build_counter("events", "events", "Events routed.", source=sources, state=_ROUTED_STATES)
    yield build_counter("repeats", "repeats", "Duplicate webhook events.", source=sources)
    yield build_counter("own", "own_events", "System events.", type=SYSTEM_EVENT_TYPES)
    yield build_counter(
        "turns", "turns", "Finished turns.", agent=agents, state=FINISHED_TURN_STATES
    )
    yield build_counter(
        "tokens", "tokens", "Tokens of finished turns.", agent=agents, kind=("input", "output")
    )
    yield build_counter(
        "cost", "cost_dollars", "Cost of finished turns with known prices.", agent=agents
    )

    latency = HistogramMetricFamily(
        "wakeline_turn_latency_seconds", "Time from event to completed turn.", labels=["agent"]
    )
    bounds = [*(str(float(bound)) for bound in LATENCY_BOUNDS), "+Inf"]
    for agent in agents:
        counts = accumulate(totals["latency", agent, str(n)] for n in range(len(bounds)))
        latency.add_metric(
            [agent], list(zip(bounds, counts, strict=True)), totals["seconds", agent]
        )
    yield latency


async def _collect_rejections(db: Queries, config: Config) -> Metric:
    family = CounterMetricFamily(
        "wakeline_rejections", "Rejected webhook requests.", labels=["source", "cause"]
    )
    for row in await db.all("SELECT source, cause, count FROM rejections ORDER BY 1, 2"):
        if row["source"] == NO_SOURCE or row["source"] in config.sources:
            family.add_metric([row["source"], row["cause"]], row["count"])
    return family


async def _collect_gauges(db: Queries, config: Config) -> list[Metric]:
    workers = await worker_heartbeats.list_live_workers(db)
    agents = await list_agents(db, config)
    attention = await overview.count_attention_items(db, ADMIN, datetime.now(UTC))
    backlog = vars(await overview.get_backlog(db, ADMIN))
    failing_destinations = {
        destination.name
        for destination in await overview.list_failing_destinations(db, config, ADMIN)
    }
    failing_servers = {server.name for server in await overview.list_failing_servers(db, ADMIN)}
    feed_errors = await overview.get_feed_errors(db, list(config.sources))
    return [
        _build_gauge("workers", "Workers with a heartbeat in the last 15 s.", len(workers)),
        _build_gauge(
            "running_turns",
            "Turns running on live workers.",
            sum(worker.running_turns for worker in workers),
        ),
        _build_gauge("pending_approvals", "Tool calls awaiting approval.", attention.approvals),
        _build_gauge(
            "uncertain_turns", "Turns that an operator must resolve.", attention.uncertain_turns
        ),
        _build_gauge(
            "paused_conversations", "Paused conversations.", attention.paused_conversations
        ),
        _build_labeled_gauge(
            "kind",
            "backlog",
            f"Pending work items, capped at {overview.MAX_COUNT}.",
            {kind: waiting.count for kind, waiting in backlog.items()},
        ),
        _build_labeled_gauge(
            "kind",
            "backlog_age_seconds",
            "Age of the oldest due work item.",
            {kind: waiting.age_seconds or 0 for kind, waiting in backlog.items()},
        ),
        _build_labeled_gauge(
            "agent",
            "claimable_turns",
            f"Turns that another worker could start now, capped at {overview.MAX_COUNT}.",
            await count_claimable_turns(db, config.agents, overview.MAX_COUNT),
        ),
        _build_labeled_gauge(
            "agent",
            "agent_paused",
            "1 while the agent is paused.",
            {a.name: a.paused for a in agents},
        ),
        _build_labeled_gauge(
            "agent",
            "agent_failing",
            "1 while its model or a server is down, or its `daily_tokens` is exhausted.",
            {agent.name: agent.failure is not None for agent in agents},
        ),
        _build_labeled_gauge(
            "server",
            "server_failing",
            "1 while turns wait because the tool server keeps failing.",
            {name: name in failing_servers for name in config.servers},
        ),
        _build_labeled_gauge(
            "source",
            "feed_failing",
            "1 while one of the source's feeds is failing.",
            {name: name in feed_errors for name in config.sources},
        ),
        _build_labeled_gauge(
            "destination",
            "destination_failing",
            "1 while its latest attempts have failed.",
            {name: name in failing_destinations for name in config.destinations},
        ),
    ]


def _build_labeled_gauge(
    label: str, name: str, description: str, values: Mapping[str, float]
) -> Metric:
    family = GaugeMetricFamily(f"wakeline_{name}", description, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
