"""No source's events or expressions delay the routing or the ingest of another."""

import threading

from tests.harness.event_loop import wait_until
from tests.harness.stack import build_message
from tests.isolation.helpers import (
    build_quiet_sections,
    count_rows,
    insert_events,
    post_quiet_message,
)
from wakeline.core import expression_budget

SLOW_FILTER = "body.data.items[?sku == 's1']"


def build_items(count):
    return {"items": [{"sku": f"s{n}"} for n in range(count)]}


def configure_filters(stack, count, where=SLOW_FILTER):
    sections = build_quiet_sections()
    note = {"source": "shop", "agent": "support", "action": "note", "where": where}
    sections["triggers"] |= {f"filter{n}": note for n in range(count)}
    stack.configure(trigger={"types": "none"}, **sections)
    stack.start_receiver()


def test_a_quiet_source_overtakes_a_backlog_with_slow_filters_which_stays_in_order(stack):
    configure_filters(stack, 30)
    insert_events(stack, 16, conversation="'c1'", data=build_items(200))
    post_quiet_message(stack)
    stack.start_worker()

    wait_until(lambda: not count_rows(stack, "events", "position IS NULL"))
    events = stack.execute_sql("SELECT source, position, state FROM events ORDER BY id")
    backlog = [event for event in events if event["source"] == "shop"]
    [quiet] = [event for event in events if event["source"] == "quiet"]
    assert quiet["position"] < backlog[10]["position"]
    assert backlog == sorted(backlog, key=lambda event: event["position"])
    assert {event["state"] for event in backlog} == {"routed"}
    assert count_rows(stack, "trigger_matches", "trigger LIKE 'filter%'") == 16 * 30


def test_a_quiet_source_overtakes_many_events_and_large_ones(stack):
    stack.configure(trigger={"types": "none"}, **build_quiet_sections())
    stack.start_receiver()
    insert_events(stack, 3, data={"text": "x" * 4_500_000})
    insert_events(stack, 1500)
    post_quiet_message(stack)
    stack.start_worker()

    wait_until(lambda: not count_rows(stack, "events", "position IS NULL"))
    assert stack.list_items("events", source="quiet")[0]["position"] == 2


def test_an_event_over_the_budget_is_set_aside_and_can_be_routed_again(stack, monkeypatch):
    monkeypatch.setattr(expression_budget, "MAX_CPU_SECONDS", 0.02)
    configure_filters(stack, 3)
    insert_events(stack, 1, data=build_items(30_000))
    insert_events(stack, 1, data=build_items(2))
    stack.start_worker()

    [event] = stack.wait_for_items("events", state="set_aside")
    assert f"`{SLOW_FILTER}` exceeded the limit of 0.02 s" in event["reason"]
    stack.wait_for_items("events", source="shop", state="routed")

    monkeypatch.undo()
    stack.post(f"events/{event['id']}/route")
    assert stack.get(f"events/{event['id']}")["state"] == "routed"
    assert count_rows(stack, "trigger_matches") == 6


def test_a_few_expensive_steps_count_as_well(stack, monkeypatch):
    monkeypatch.setattr(expression_budget, "MAX_CPU_SECONDS", 0.3)
    configure_filters(stack, 200, where="contains(to_string(body), 'urgent')")
    insert_events(stack, 1, data=build_items(100_000))
    post_quiet_message(stack)
    stack.start_worker()

    [event] = stack.wait_for_items("events", state="set_aside")
    assert "exceeded the limit" in event["reason"]
    assert stack.list_items("events", source="quiet")[0]["position"] == 1


def test_a_slow_source_expression_does_not_block_other_webhooks(stack, monkeypatch):
    entered, may_continue = threading.Event(), threading.Event()
    thread_time = expression_budget.time.thread_time

    def block_evaluation():
        entered.set()
        may_continue.wait(30)
        return thread_time()

    monkeypatch.setattr(expression_budget.time, "thread_time", block_evaluation)
    monkeypatch.setattr(expression_budget, "_MAX_INLINE_SECONDS", 0)
    stack.configure(source={"ignore": SLOW_FILTER}, **build_quiet_sections())
    stack.start_receiver()
    message = build_message()
    message["data"] |= build_items(10_000)
    slow_request = threading.Thread(target=stack.post_webhook, args=[message])
    slow_request.start()
    assert entered.wait(30)

    post_quiet_message(stack)
    assert count_rows(stack, "events") == 1
    may_continue.set()
    slow_request.join()
    assert stack.list_items("events", source="shop")[0]["state"] == "ignored"
