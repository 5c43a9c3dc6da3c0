"""The lists, the router and the turn claim use their indexes, according to EXPLAIN ANALYZE."""

from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from functools import partial

import pytest

from tests.harness import event_loop
from tests.operations.test_lists import LIMITED, SEED_SQL
from wakeline.core.database import Database, Queries
from wakeline.core.principal import ADMIN
from wakeline.models.config.store import ConfigStore
from wakeline.models.queries.audit_log import ACTIONS, ActionFilter
from wakeline.models.queries.conversations import CONVERSATIONS, ConversationFilter
from wakeline.models.queries.deliveries import DELIVERIES, DeliveryFilter
from wakeline.models.queries.events import EVENTS, EventFilter
from wakeline.models.queries.turns import APPROVALS, TURNS, ApprovalFilter, TurnFilter
from wakeline.models.restores.detection import LogMark, RestoreDetector
from wakeline.models.routing.router import Router
from wakeline.models.spec.agent import Agent
from wakeline.models.turns.claims import claim_turns

ROW_COUNT = 3000
MAX_ROWS_READ = 200
SEEDED_TABLES = {"events", "conversations", "turns", "approvals", "deliveries", "actions"}

LIST_CASES = [
    (EVENTS, ADMIN, EventFilter(), "events_pkey"),
    (EVENTS, LIMITED, EventFilter(), "events_by_kind"),
    (EVENTS, ADMIN, EventFilter(source="old", type="new"), "events_by_kind"),
    (EVENTS, ADMIN, EventFilter(conversation="old"), "events_by_conversation"),
    (EVENTS, ADMIN, EventFilter(external_id="absent"), "events_by_external_id"),
    (TURNS, ADMIN, TurnFilter(agent_version="old"), "turns_by_kind"),
    (TURNS, LIMITED, TurnFilter(state="waiting"), "turns_by_kind"),
    (TURNS, ADMIN, TurnFilter(conversation="old"), "turns_by_conversation"),
    (DELIVERIES, LIMITED, DeliveryFilter(state="failed"), "deliveries_by_kind"),
    (APPROVALS, ADMIN, ApprovalFilter(tool="old"), "approvals_by_kind"),
    (CONVERSATIONS, ADMIN, ConversationFilter(agent="old"), "conversations_by_kind"),
    (CONVERSATIONS, ADMIN, ConversationFilter(paused=True), "conversations_held"),
    (ACTIONS, ADMIN, ActionFilter(source="old"), "actions_by_kind"),
    (ACTIONS, ADMIN, ActionFilter(subject="old"), "actions_by_subject"),
]


@dataclass
class PlanRecorder(Queries):
    """A `Database` substitute that records the plan of each statement before executing it."""

    queries: Queries
    plans: list = field(default_factory=list)

    async def all(self, sql, /, **params):
        await self.queries.run("SAVEPOINT explain")
        [result] = await self.queries.value(f"EXPLAIN (ANALYZE, FORMAT JSON) {sql}", **params)
        await self.queries.run("ROLLBACK TO SAVEPOINT explain")
        self.plans.append(result["Plan"])
        return await self.queries.all(sql, **params)

    @asynccontextmanager
    async def transaction(self):
        yield self


def record_plans(stack, operation):
    """Return the result of `operation(db)`, and the plans of the statements that it executed."""

    async def run_operation():
        async with Database(stack.options["database_url"]) as db, db.transaction() as tx:
            recorder = PlanRecorder(tx)
            return await operation(recorder), recorder.plans

    return event_loop.run_coroutine(run_operation())


def iter_nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from iter_nodes(child)


def list_index_names(plan):
    return [node["Index Name"] for node in iter_nodes(plan) if "Index Name" in node]


def assert_uses_index(plans, index_name):
    """Assert that a plan uses `index_name`, and reads few rows from the seeded tables."""
    matching_plans = [plan for plan in plans if index_name in list_index_names(plan)]
    assert matching_plans, (index_name, [list_index_names(plan) for plan in plans])
    scans = [
        node for node in iter_nodes(matching_plans[0]) if node.get("Relation Name") in SEEDED_TABLES
    ]
    rows_read = sum(
        (scan["Actual Rows"] + scan.get("Rows Removed by Filter", 0)) * scan["Actual Loops"]
        for scan in scans
    )
    assert rows_read < MAX_ROWS_READ, (index_name, scans)


@pytest.fixture
def seeded_stack(stack):
    stack.execute_sql(SEED_SQL.format(rows=ROW_COUNT))
    return stack


def test_each_list_uses_the_index_for_its_filters(seeded_stack):
    for listing, principal, filters, index_name in LIST_CASES:
        small_page = filters.model_copy(update={"limit": 5})
        _, plans = record_plans(
            seeded_stack, partial(listing.list_page, principal=principal, filters=small_page)
        )
        assert len(plans) == 1
        assert_uses_index(plans, index_name)


def test_the_router_reads_only_unrouted_events(seeded_stack):
    seeded_stack.execute_sql(
        f"""
        UPDATE events SET position = -pending.number FROM (
            SELECT id, row_number() OVER () AS number FROM events WHERE position IS NULL
        ) pending WHERE events.id = pending.id;
        UPDATE log SET head = {ROW_COUNT};
        INSERT INTO events (source, external_id, type, raw)
        SELECT 'new', n, 'new', '{{}}' FROM generate_series(1, 5) n;
        ANALYZE events
        """
    )
    cipher = seeded_stack.build_settings().cipher

    _, plans = record_plans(
        seeded_stack,
        lambda db: Router(db, ConfigStore(db, cipher), RestoreDetector(db)).route_batch(),
    )

    assert seeded_stack.execute_sql("SELECT head FROM log") == [{"head": ROW_COUNT + 5}]
    assert_uses_index(plans, "events_unrouted_by_source")


def test_the_claim_reads_only_the_earliest_due_conversations(seeded_stack):
    seeded_stack.execute_sql(
        """
        UPDATE conversations SET next_turn_id = id, due_at = created_at
        WHERE id IN (SELECT conversation_id FROM turns WHERE state = 'queued');
        ANALYZE conversations
        """
    )
    agent = Agent.model_construct()
    agents = {"old": agent, "new": agent.model_copy(update={"concurrency": 3})}

    attempts, plans = record_plans(
        seeded_stack,
        lambda db: claim_turns(
            db,
            agents,
            lambda due: due[:5],
            log_mark=LogMark(),
            worker="test",
            lease_seconds=30,
            limit=5,
        ),
    )

    assert len(attempts) == 5
    assert_uses_index(plans, "conversations_due")
