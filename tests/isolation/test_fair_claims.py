"""A backlog, a hung model or a crash loop delays only its own turns."""

import threading

import pytest

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import build_call
from tests.isolation import agents
from tests.isolation.helpers import (
    build_quiet_sections,
    count_rows,
    insert_events,
    post_quiet_message,
    read_gauge,
    wait_until_stable,
)
from wakeline.worker.turns import model_monitor


@pytest.mark.parametrize("agent", ["support", "other"])
def test_a_quiet_source_does_not_wait_for_a_backlog(stack, model, agent):
    stack.configure(**build_quiet_sections(agent, model if agent == "other" else None))
    stack.start_receiver()
    insert_events(stack, 600)
    worker = stack.spawn("worker", log_level="warning")
    wait_until(lambda: not count_rows(stack, "events", "position IS NULL AND source = 'shop'"))
    wait_until(lambda: model.requests)

    started_before = count_rows(stack, "turns", "attempt > 0")
    post_quiet_message(stack)
    turn = stack.wait_for_turn(source="quiet")
    worker.kill()
    overtaking = f"source = 'shop' AND started_at < '{turn['started_at']}'"
    assert count_rows(stack, "turns", overtaking) - started_before < 150
    assert count_rows(stack, "turns", "attempt = 0") > 200


def test_a_hung_model_leaves_slots_to_other_agents_and_is_reported(
    stack, models, model, monkeypatch
):
    monkeypatch.setattr(model_monitor, "MIN_HUNG_SECONDS", 1)
    gate = Gate()
    model.respond = lambda request: gate.block() or "Done."
    stack.configure(**build_quiet_sections("other", models.create_model()))
    stack.start_receiver()
    insert_events(stack, 14)
    stack.start_worker(max_turns=10)

    [alert] = stack.wait_for_items("events", type="agent.failing")
    assert "has answered no request" in stack.get(f"events/{alert['id']}")["body"]["reason"]
    assert read_gauge(stack, "agent_failing") == {"support": 1, "other": 0}
    assert len(model.requests) == 9
    post_quiet_message(stack)
    stack.wait_for_turn(source="quiet")

    gate.open()
    stack.wait_for_items("turns", 15, state="completed")
    assert read_gauge(stack, "agent_failing") == {"support": 0, "other": 0}
    assert len(model.requests) == 14


def test_the_sources_of_an_agent_share_its_concurrency(stack, model):
    stack.configure(agent={"concurrency": 1}, **build_quiet_sections())
    stack.start_receiver()
    insert_events(stack, 6)
    post_quiet_message(stack)
    stack.start_worker()
    stack.wait_for_items("turns", 7, state="completed")
    assert [request.texts for request in model.requests].index(["Quiet"]) <= 1


def test_the_claimable_gauge_leaves_out_held_work(stack, model):
    stack.configure(agent={"concurrency": 4})
    stack.start_receiver()
    stack.post("agents/support/pause")
    insert_events(stack, 6)
    worker = stack.spawn("worker")
    turns = stack.wait_for_items("turns", 6)
    worker.kill()

    def count_claimable():
        return read_gauge(stack, "claimable_turns")["support"]

    assert count_claimable() == 0
    stack.post("agents/support/resume")
    assert count_claimable() == 4
    stack.configure(agent={"daily_tokens": 10})
    stack.post(f"conversations/{turns[0]['conversation_id']}/pause")
    wait_until(lambda: count_claimable() == 5)
    stack.execute_sql("UPDATE agents SET day = (now() AT TIME ZONE 'UTC')::date, tokens = 10")
    assert count_claimable() == 0


@pytest.mark.parametrize(("crash_count", "concurrent_count"), [(2, 18), (3, 16), (4, 1)])
def test_turns_resume_together_until_their_last_attempt(
    stack, model, crash_count, concurrent_count
):
    gate = Gate()
    model.respond = lambda request: gate.block() or "Done."
    stack.start()
    stack.post("agents/support/pause")
    insert_events(stack, 18)
    stack.wait_for_items("turns", 18)
    stack.execute_sql(f"UPDATE turns SET crash_count = {crash_count}")
    stack.execute_sql(f"UPDATE conversations SET requires_isolation = {crash_count >= 3}")
    stack.post("agents/support/resume")

    assert wait_until_stable(lambda: count_rows(stack, "turns", "attempt > 0")) == concurrent_count
    gate.open()
    stack.wait_for_items("turns", 18, state="completed")


def test_a_backlog_in_one_conversation_is_no_loop(stack):
    stack.configure(agent={"turn_limits": "3/10m", "history": 0}, trigger={"batch": 2})
    stack.start_receiver()
    insert_events(stack, 20, conversation="'c1'")
    stack.start_worker()
    stack.wait_for_items("turns", 10, state="completed")
    stack.send_message()
    stack.wait_for_items("turns", 11, state="completed")


def test_a_loop_that_grows_its_own_backlog_is_paused(stack, model, tools):
    def send_two_messages(call):
        stack.send_message()
        stack.send_message()

    model.set_replies(build_call("crm.tag", label="seen"))
    tools.after["tag"] = send_two_messages
    stack.start(agent={"turn_limits": "3/10m", "history": 0}, trigger={"batch": 1})
    stack.send_message()
    stack.wait_for_items("events", type="conversation.paused")
    assert len(tools.calls) <= 6


def test_an_agents_threads_do_not_use_up_the_workers(stack, models, monkeypatch):
    monkeypatch.setattr(agents, "threads_may_end", threading.Event())
    stack.start(
        agent={"python": "tests.isolation.agents:sleeper"},
        **build_quiet_sections("other", models.create_model()),
    )
    stack.send_message()
    try:
        wait_until(lambda: len(agents.waiting_threads) == 140)
        post_quiet_message(stack)
        stack.wait_for_turn(source="quiet")
    finally:
        agents.threads_may_end.set()
    stack.wait_for_turn(source="shop")
