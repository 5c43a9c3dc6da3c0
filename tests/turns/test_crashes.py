"""Real worker processes are killed and frozen, and the tool server counts what landed."""

import itertools
import os
import signal
import threading
import time
from collections import Counter
from contextlib import asynccontextmanager
from functools import partial

import pytest

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import Status, build_call
from wakeline.core.database import Database

SCRIPT = [
    build_call("crm.lookup", customer="c1") + build_call("crm.send", text="One moment."),
    build_call("crm.refund", customer="c1", amount="5"),
    "Refunded.",
]
CALLS = ["lookup", "send", "refund"]


def signal_at_commit(number, side, sent=signal.SIGKILL, only=""):
    """Runs in the worker. Counts the commits that change something, and strikes at one of them."""
    count, run, begin = itertools.count(1), Database.all, Database.transaction

    def inject_fault(n, now):
        if n == number and now == side:
            os.kill(os.getpid(), sent)

    @asynccontextmanager
    async def open_transaction(self):
        n = None
        async with begin(self) as tx:
            yield tx
            if not only and await tx.value(CHANGED):
                inject_fault(n := next(count), "before")
        inject_fault(n, "after")

    async def run_statement(self, sql, /, **params):
        n = None
        if threading.current_thread().name == "leases" or only not in sql:
            return await run(self, sql, **params)
        async with begin(self) as tx:
            rows = await tx.all(sql, **params)
            if await tx.value(CHANGED):
                inject_fault(n := next(count), "before")
        inject_fault(n, "after")
        return rows

    Database.all, Database.transaction = run_statement, open_transaction


# An idle router only locks its row, which is not a change.
CHANGED = """
SELECT EXISTS (SELECT FROM pg_locks WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock'
               AND relation IN ('turns'::regclass, 'steps'::regclass))
       AND pg_current_xact_id_if_assigned() IS NOT NULL
"""
COMMITS = 13  # route, claim, begin, 3 replies, 3 intents, 3 outcomes, finish


@pytest.fixture
def due(stack, model):
    """One event is stored, and no worker has seen it."""
    model.set_replies(*SCRIPT)
    stack.configure()
    stack.start_receiver()
    stack.send_message()
    return stack


def expire_leases(stack):
    stack.execute_sql("UPDATE turns SET lease_until = now() WHERE state = 'running'")


def recover_and_check(stack):
    """Let another worker finish the turn. Returns whether an operator was required."""
    model, tools = stack.model, stack.tools
    steps = stack.execute_sql("SELECT request, tool, state FROM steps")
    replies = {step["request"] - 1 for step in steps if step["tool"] is None}
    settled = {step["tool"][4:] for step in steps if step["tool"] and step["state"] == "done"}
    initial_request_count, called_before = len(model.requests), len(tools.calls)
    expire_leases(stack)
    stack.start_worker()

    in_doubt = {"request": 2, "tool": "crm.refund", "state": "sent"} in steps
    if in_doubt:
        turn = stack.wait_for_turn("uncertain")
        assert "refund" not in [call.tool for call in tools.calls[called_before:]]
        stack.post(f"turns/{turn['id']}/resolve", happened=bool(tools.list_effects("refund")))

    assert stack.wait_for_turn()["output"] == "Refunded."
    effects = Counter(effect.tool for effect in tools.effects)
    assert effects["send"] == effects["refund"] == 1
    assert len({call["idempotency_key"] for call in tools.list_calls("send")}) == 1
    assert not replies & {request.step for request in model.requests[initial_request_count:]}
    assert not settled & {call.tool for call in tools.calls[called_before:]}
    assert (
        len(stack.list_items("events", type="turn.completed"))
        == len(stack.list_items("turns"))
        == 1
    )
    return in_doubt


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("commit", range(1, COMMITS + 1))
def test_killed_at_a_commit(due, commit, side):
    assert due.spawn("worker", partial(signal_at_commit, commit, side)).wait() == -signal.SIGKILL
    # Only between the refund's intent and its outcome.
    assert recover_and_check(due) == ((commit, side) in [(10, "after"), (11, "before")])


def test_no_commit_is_left_out_above(due):
    worker = due.spawn("worker", partial(signal_at_commit, COMMITS, "after"))
    assert worker.wait() == -signal.SIGKILL
    assert [turn["state"] for turn in due.list_items("turns")] == ["completed"]


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize("name", CALLS)
def test_killed_on_either_side_of_a_tools_effect(due, tools, name, side):
    hooks = getattr(tools, side)

    def kill(call):
        del hooks[name]
        worker.kill()
        return "Never carried out." if side == "before" else None

    hooks[name] = kill
    worker = due.spawn("worker")
    wait_until(lambda: not worker.is_alive)
    assert recover_and_check(due) == (name == "refund")


@pytest.mark.parametrize("step", range(len(SCRIPT)))
def test_killed_while_the_model_answers(due, model, step):
    gate = Gate()
    model.set_replies(
        *SCRIPT[:step], lambda request: gate.block() or SCRIPT[step], *SCRIPT[step + 1 :]
    )
    worker = due.spawn("worker")
    gate.wait_until_reached()
    worker.kill()
    gate.open()
    assert not recover_and_check(due)


def resume_worker(worker):
    """Resume a stopped worker, and wait until it has handled its lost lease."""
    worker.signal(signal.SIGCONT)
    wait_until(lambda: "taken by another worker" in worker.log.read_text())
    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0


def test_frozen_during_a_model_request_it_sends_nothing_when_thawed(due, model, tools):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or SCRIPT[0], *SCRIPT[1:])
    worker = due.spawn("worker")
    gate.wait_until_reached()
    worker.signal(signal.SIGSTOP)
    gate.open()
    recover_and_check(due)
    request_count = len(model.requests)

    resume_worker(worker)
    assert [call.tool for call in tools.calls] == CALLS
    assert len(model.requests) == request_count


def test_frozen_between_an_intent_and_its_call_it_sends_nothing_when_thawed(due, tools):
    freeze = partial(signal_at_commit, 3, "after", signal.SIGSTOP, only="AS has_duplicate_call")
    worker = due.spawn("worker", freeze, lease_seconds=2)
    wait_until(lambda: due.execute_sql("SELECT FROM steps WHERE tool = 'crm.refund'"))
    due.start_worker()
    turn = due.wait_for_turn("uncertain")
    due.post(f"turns/{turn['id']}/resolve", happened=False)
    due.wait_for_turn()

    resume_worker(worker)
    assert [call.tool for call in tools.calls] == CALLS


def test_frozen_before_it_hears_of_a_lost_session_it_does_not_send_again(due, tools):
    gate = Gate()
    tools.before["refund"] = lambda call: gate.block() or Status(404)
    worker = due.spawn("worker", lease_seconds=2)
    gate.wait_until_reached()
    worker.signal(signal.SIGSTOP)
    gate.open()
    due.start_worker()
    turn = due.wait_for_turn("uncertain")
    tools.before.clear()
    due.post(f"turns/{turn['id']}/resolve", happened=False)
    due.wait_for_turn()

    resume_worker(worker)
    assert len(tools.list_effects("refund")) == 1


def test_a_fifth_crash_in_an_unsafe_call_is_still_for_a_person(due, tools):
    tools.after["refund"] = lambda call: worker.kill()
    worker = due.spawn("worker")
    wait_until(lambda: not worker.is_alive)
    due.execute_sql("UPDATE turns SET crash_count = 4")
    tools.after.clear()
    assert recover_and_check(due)


def test_a_tool_slower_than_the_lease_is_called_once(due, tools):
    tools.after["refund"] = lambda call: time.sleep(5)
    due.spawn("worker", lease_seconds=2)
    wait_until(lambda: tools.list_calls("refund"))
    due.start_worker()
    assert due.wait_for_turn()["attempt"] == 1
    assert [call.tool for call in tools.calls] == CALLS


def test_sigterm_lets_a_call_finish_and_hands_the_rest_back(due, model, tools):
    gate = Gate()
    tools.after["refund"] = lambda call: gate.block()
    worker = due.spawn("worker", shutdown_seconds=25)
    gate.wait_until_reached()
    worker.signal(signal.SIGTERM)
    wait_until(lambda: "worker is stopping" in worker.log.read_text())
    gate.open()

    assert worker.wait() == 0
    turn = due.wait_for_turn("queued")
    assert turn["steps"][-1]["result"] == "refund is done"
    assert not recover_and_check(due)
    assert len(model.requests) == len(SCRIPT)


def test_a_turn_that_kills_its_worker_fails_after_five_and_its_neighbours_finish(stack, model):
    def respond(request):
        if request.texts == ["poison"]:
            return build_call("explode")
        # Slow enough to be in flight whenever it shares a worker with the poison.
        wait_until(lambda: not stack.list_items("turns", conversation="c1", state="running"))
        return "Done."

    model.respond = respond
    stack.configure(agent={"python": "tests.turns.agents:explosive"})
    stack.start_receiver()
    stack.send_message("poison")
    for n in range(3):
        stack.send_message(customer=f"neighbour{n}")

    for _ in range(5):
        assert stack.spawn("worker").wait() == -signal.SIGKILL
        expire_leases(stack)
    stack.start_worker()

    assert "died 5 times" in stack.wait_for_turn("failed", conversation="c1")["reason"]
    stack.wait_for_items("turns", 3, state="completed")
