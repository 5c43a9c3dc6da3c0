"""Promises 2 to 5 under any order of arrivals, claims, crashes and decisions, on real PostgreSQL.

The real `ToolExecutor` and `Journal` make each call. Attempts with a lost lease keep trying.
"""

import asyncio
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from unittest.mock import Mock

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from pydantic_ai.tools import ToolDefinition

from tests.harness.event_loop import wait_until
from wakeline.core.database import Database
from wakeline.core.errors import ConflictError
from wakeline.core.leases import LeaseLostError
from wakeline.core.principal import ADMIN
from wakeline.models.config.store import ConfigStore
from wakeline.models.db.ids import hash_parts
from wakeline.models.events.log import NewEvent, append_events
from wakeline.models.operations import turns as interventions
from wakeline.models.restores.detection import LogMark, RestoreDetector
from wakeline.models.routing.router import Router
from wakeline.models.turns import approvals, attempts
from wakeline.models.turns.claims import claim_turns
from wakeline.models.turns.endings import AttemptEndedError, Completed, TurnFailedError
from wakeline.models.turns.journal import Step, StepIndex, Usage, load_steps
from wakeline.models.turns.recovery import recover_expired_turns
from wakeline.providers.tool_errors import Effect
from wakeline.worker.leases import Lease
from wakeline.worker.mcp_client.outcome import ToolCallError
from wakeline.worker.mcp_client.servers import Servers
from wakeline.worker.turns.admission import Admission, Allocation
from wakeline.worker.turns.journal import Journal
from wakeline.worker.turns.step_results import to_done_step
from wakeline.worker.turns.tool_executor import ToolExecutor
from wakeline.worker.turns.tool_policy import build_tool_policy

AGENT = {"python": "any:agent", "allow": [], "ask": "python.gated", "bind": {}}
TOOLS = {"python.keyed": {"idempotency_key": {}}, "python.unkeyed": {}, "python.gated": {}}
# Every turn: a reply, then a call to each tool.
PLAN = [(StepIndex(1), None), *((StepIndex(1, n), tool) for n, tool in enumerate(TOOLS, start=1))]

indexes = st.integers(0, 5)
call_outcomes = st.sampled_from(
    ["responded", "responded", "response lost", "request lost", "crashes before", "crashes after"]
)
outcome_sequences = st.integers(1, len(PLAN) + 1).flatmap(lambda n: st.tuples(*[call_outcomes] * n))


class WorkerCrashError(Exception):
    pass


@dataclass
class Worker:
    journal: Journal
    step_count: int = 0


class Turns(RuleBasedStateMachine):
    def __init__(self, runner, db, config_store, seen):
        super().__init__()
        self.run, self.db, self.config_store, self.seen = runner.run, db, config_store, seen
        self.run(db.run("WITH deleted AS (DELETE FROM dedupe_keys) DELETE FROM conversations"))
        self.ingested = []
        self.workers = []
        self.effects = Counter()
        self.keys = set()

    def fetch_rows(self, sql, **params):
        return self.run(self.db.all(sql, **params))

    def pick_id(self, table, states, n):
        rows = self.fetch_rows(f"SELECT id FROM {table} WHERE state IN {states} ORDER BY id")
        return rows[n % len(rows)]["id"] if rows else None

    @initialize(steps=outcome_sequences)
    def start_first_turn(self, steps):
        self.ingest_event(0)
        self.run_steps(0, steps)

    @rule(n=st.integers(0, 4))
    def ingest_event(self, n):
        event = NewEvent(hash_parts(str(n)), "shop", str(n), "t", f"c{n % 2}", raw=b"{}")
        assert self.run(append_events(self.db, [event])) == [n not in self.ingested]
        self.ingested += [n] * (n not in self.ingested)
        self.run(Router(self.db, self.config_store, RestoreDetector(self.db)).route_batch())
        self.claim_due_turns()

    @rule()
    def claim_due_turns(self):
        # Skip every backoff delay.
        self.fetch_rows("UPDATE conversations SET due_at = now() WHERE due_at IS NOT NULL")
        agents = self.config_store.config.agents
        for attempt in self.run(
            claim_turns(
                self.db, agents, list, log_mark=LogMark(), worker="w", lease_seconds=99, limit=9
            )
        ):
            assert not self.fetch_rows(
                """
                SELECT FROM turns earlier JOIN turns t USING (conversation_id)
                WHERE t.id = %(id)s AND earlier.position < t.position AND earlier.state = 'queued'
                """,
                id=attempt.id,
            )
            allocation = Allocation(Admission(9, math.inf), (attempt.agent, attempt.source))
            journal = Journal(self.db, Lease(attempt, math.inf, math.inf), allocation)
            journal.steps = self.run(load_steps(self.db, attempt.id, attempt.run))
            self.workers.append(Worker(journal))

    @precondition(lambda self: self.workers)
    @rule(n=indexes, steps=outcome_sequences)
    def run_steps(self, n, steps):
        worker = self.workers[n % len(self.workers)]
        for outcome in steps:
            if worker in self.workers:
                self.run(self.run_step(worker, outcome))

    @precondition(lambda self: self.workers)
    @rule(n=indexes)
    def fail_turn(self, n):
        self.run(
            self.release_attempt(self.workers[n % len(self.workers)], TurnFailedError("It broke."))
        )

    @rule(n=indexes)
    def expire_lease(self, n):
        id = self.pick_id("turns", "('running')", n)
        self.fetch_rows("UPDATE turns SET lease_until = now() WHERE id = %(id)s", id=id)
        self.run(recover_expired_turns(self.db, lease_seconds=99))
        self.claim_due_turns()

    @rule(n=indexes, decide=st.sampled_from([approvals.approve_call, approvals.deny_call]))
    def decide_approval(self, n, decide):
        if id := self.pick_id("approvals", "('pending')", n):
            self.run(decide(self.db, ADMIN, id))

    @rule(
        n=indexes, intervene=st.sampled_from([interventions.cancel_turn, interventions.retry_turn])
    )
    def apply_intervention(self, n, intervene):
        if id := self.pick_id("turns", "(state)", n):
            with suppress(ConflictError):
                self.run(intervene(Mock(db=self.db), ADMIN, id))

    @rule(n=indexes)
    def resolve_truthfully(self, n):
        if id := self.pick_id("turns", "('uncertain')", n):
            [step] = self.fetch_rows(
                "SELECT tool FROM steps WHERE turn_id = %(id)s AND state = 'unknown'", id=id
            )
            happened = self.effects[id, step["tool"]] > 0
            self.run(interventions.resolve_turn(Mock(db=self.db), ADMIN, id, happened=happened))
            self.seen["resolved"] += 1

    async def run_step(self, worker, outcome):
        journal, id = worker.journal, worker.journal.attempt.id
        if worker.step_count == len(PLAN):
            return await self.release_attempt(worker, Completed("Done."))
        index, tool = PLAN[worker.step_count]
        worker.step_count += 1

        async def send(step):
            owner = await self.db.one("SELECT attempt, state FROM turns WHERE id = %(id)s", id=id)
            assert owner == {"attempt": journal.attempt.attempt, "state": "running"}
            assert step.approved or tool != "python.gated"
            if outcome not in ("request lost", "crashes before"):
                key = journal.derive_key(index)
                self.effects[id, tool] += not (tool == "python.keyed" and key in self.keys)
                self.keys.add(key)
            if outcome.startswith("crashes"):
                raise WorkerCrashError
            return (
                to_done_step(step, "Ok.")
                if outcome == "responded"
                else ToolCallError(Effect.UNKNOWN, outcome)
            )

        try:
            if tool:
                schema = {"properties": TOOLS[tool]}
                definition = ToolDefinition(name=tool, parameters_json_schema=schema)
                policy = build_tool_policy(
                    tool, definition, self.config_store.config.agents["support"]
                )
                executor = ToolExecutor(
                    self.config_store, Servers(self.config_store, None), journal
                )
                await executor.execute_call(index, policy, {"n": str(id)}, send)
            elif not journal.visit_step(index):
                await journal.save_reply(Step(*index, "done", result=b"{}"), Usage(1))
                self.effects[id, "reply"] += 1
        except AttemptEndedError as stop:
            await self.release_attempt(worker, stop)
        except (LeaseLostError, WorkerCrashError) as end:
            self.seen[type(end).__name__] += 1
            self.workers.remove(worker)

    async def release_attempt(self, worker, ending):
        self.workers.remove(worker)
        with suppress(LeaseLostError):
            await attempts.release_turn(self.db, worker.journal.attempt, ending, 0)

    @invariant()
    def assert_invariants(self):
        assert max(self.effects.values(), default=0) <= 1
        all_turns = self.fetch_rows(
            """
            SELECT t.*, next_turn_id, EXISTS (
                SELECT FROM approvals WHERE turn_id = t.id AND state = 'pending') AS has_approval
            FROM turns t JOIN conversations c ON c.id = conversation_id ORDER BY position
            """
        )
        assert len(all_turns) == len(self.ingested)
        running = [turn["conversation"] for turn in all_turns if turn["state"] == "running"]
        assert len(running) == len(set(running))
        for turn in all_turns:
            self.seen[turn["state"]] += 1
            assert turn["has_approval"] == (turn["state"] == "waiting")
            if turn["state"] == "queued":
                assert bool(turn["next_turn_id"]) != (turn["conversation"] in running)

    def teardown(self):
        """Every turn can reach `completed` from any state."""
        for _ in range(60):
            if not self.pick_id("turns", "(nullif(state, 'completed'))", 0):
                break
            self.workers.clear()
            self.expire_lease(0)
            self.resolve_truthfully(0)
            self.decide_approval(0, approvals.approve_call)
            if id := self.pick_id("turns", "('failed', 'cancelled')", 0):
                self.run(interventions.retry_turn(Mock(db=self.db), ADMIN, id))
            self.claim_due_turns()
            while self.workers:
                self.run_steps(0, ["responded"])
        self.assert_invariants()
        for turn in self.fetch_rows("SELECT id, state FROM turns"):
            assert turn["state"] == "completed"
            assert [self.effects[turn["id"], tool] for tool in list(TOOLS)[:2]] == [1, 1]


def test_promises_hold_in_any_order_of_events(stack):
    stack.configure(agent=AGENT, trigger={"batch": 1})
    wait_until(
        lambda: stack.execute_sql("SELECT WHERE now() > pg_postmaster_start_time() + interval '5s'")
    )
    seen = Counter()
    with asyncio.Runner() as runner:
        db = runner.run(Database(stack.options["database_url"]).__aenter__())
        config_store = ConfigStore(db, stack.build_settings().cipher)
        runner.run(config_store.refresh())
        try:
            run_state_machine_as_test(
                lambda: Turns(runner, db, config_store, seen),
                settings=settings(max_examples=60, stateful_step_count=40),
            )
        finally:
            runner.run(db.__aexit__())
    hard_cases = {
        "waiting",
        "uncertain",
        "failed",
        "cancelled",
        "resolved",
        "LeaseLostError",
        "WorkerCrashError",
    }
    assert hard_cases <= set(seen)
