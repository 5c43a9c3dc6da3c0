"""Searching for a conversation, diagnosing its turn on the timeline, and recovering the turn."""

import re

import pytest

from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import Status, build_call
from tests.outbox.conftest import build_destination


def get_held_by(stack, turn):
    return stack.get(f"turns/{turn['id']}")["held_by"]


@pytest.mark.parametrize(
    ("noun", "held_by"), [("conversations", "pause"), ("agents", "agent_pause")]
)
def test_an_event_page_shows_a_pause_and_can_resume_it(stack, noun, held_by):
    admin = DashboardClient(stack.start()).sign_in()
    stack.send_message()
    resource_path = (
        f"{noun}/{stack.wait_for_turn()['conversation_id' if held_by == 'pause' else 'agent']}"
    )
    stack.post(f"{resource_path}/pause")
    stack.send_message("Hello??")
    turn = stack.wait_for_turn("queued")
    assert turn["held_by"] == held_by
    page = f"/events/{turn['events'][0]['id']}"
    assert "is paused" in admin.read(page)
    admin.load_form(page, f"/{resource_path}/resume")()
    stack.wait_for_items("turns", 2, state="completed")
    assert get_held_by(stack, turn) is None


def test_a_queued_turn_reports_what_blocks_it(stack, model):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or Status(503, {"retry-after": "600"}))
    stack.start().send_message()
    gate.wait_until_reached()
    stack.send_message("Second")
    [turn] = stack.wait_for_items("turns", state="queued")
    wait_until(lambda: get_held_by(stack, turn) == "earlier_turn")
    gate.open()
    wait_until(lambda: get_held_by(stack, turn) == "outage")
    stack.execute_sql("ALTER TABLE workers ADD CHECK (false) NOT VALID; DELETE FROM workers")
    assert get_held_by(stack, turn) == "no_worker"


def test_an_exhausted_budget_blocks_a_turn_until_it_is_raised(stack):
    stack.start(agent={"daily_tokens": 1}, trigger={"debounce": "0s"}).send_message()
    stack.wait_for_turn()
    stack.configure(agent={"daily_tokens": 1}, trigger={"debounce": "1m"})
    stack.send_message()
    turn = stack.wait_for_turn("queued")
    wait_until(lambda: get_held_by(stack, turn) == "budget")
    stack.configure(agent={"daily_tokens": 10**6}, trigger={"debounce": "1m"})
    wait_until(lambda: get_held_by(stack, turn) is None)


def test_search_accepts_formatted_phone_numbers_and_finds_unmatched_events(stack):
    admin = DashboardClient(stack.start(trigger={"types": "message.*"})).sign_in()
    stack.send_message("Answered.", customer="5511999990000")
    stack.send_message("Passed by.", customer="nobody@example.com", type="typing")
    stack.send_message("Another.", customer="anobody@example.com")
    stack.wait_for_items("events", 2, type="turn.completed")
    results = admin.read("/search?q=%2B55 (11) 99999-0000")
    assert "Answered." in results
    assert "turn.completed" not in results
    assert "Answered." in admin.read("/search?q=%2B5511999990000")
    for search_text in ("NOBO", "nobody@example.com"):
        assert re.search(r"Events.*Passed by\.", admin.read(f"/search?q={search_text}"), re.S)


def test_a_fresh_bulk_retry_uses_the_updated_agent(stack, model, models):
    model.respond = lambda request: Status(400)
    admin = DashboardClient(stack.start()).sign_in()
    stack.send_message()
    stack.wait_for_turn("failed")
    stack.configure(agent={"model": models.create_model().name})
    assert 'href="/turns/retry?fresh=true"' in admin.read("/turns/retry")
    admin.load_form("/turns/retry?fresh=true", "/turns/retry?fresh=true")()
    assert stack.wait_for_turn()["run"] == 2


def test_a_fresh_bulk_retry_skips_and_links_a_turn_that_sent_a_write(stack, model):
    model.set_replies(build_call("crm.refund", customer="c1", amount="5"), Status(400))
    admin = DashboardClient(stack.start()).sign_in()
    stack.send_message()
    turn = stack.wait_for_turn("failed")
    page = admin.read("/turns/retry?fresh=true")
    assert re.search(f'1 turn will be left out.*href="/turns/{turn["id"]}"', page, re.S)


def test_a_shared_failed_turn_still_needs_attention_after_one_customer_is_erased(stack, model):
    model.respond = lambda request: Status(400)
    stack.configure(agent={"bind": {}}, trigger={"conversation": "'all'"})
    stack.start_receiver()
    for customer in ("alice", "bob"):
        stack.send_message(customer=customer)
    stack.start_worker()
    assert stack.wait_for_turn("failed")["event_count"] == 2
    stack.post("conversations/erase", source="shop", key="alice")
    assert stack.get("overview")["attention"]["failed_turns"] == 1


def test_an_erased_turn_needs_no_attention_and_cannot_be_retried(stack, model):
    model.respond = lambda request: Status(400)
    admin = DashboardClient(stack.start()).sign_in()
    stack.send_message()
    turn = stack.wait_for_turn("failed")
    stack.post(f"conversations/{turn['conversation_id']}/erase")
    assert stack.get("overview")["attention"]["failed_turns"] == 0
    assert "/retry" not in admin.read(f"/turns/{turn['id']}")
    assert "were erased" in stack.call_api("POST", f"turns/{turn['id']}/retry").json()["detail"]


def test_a_timeline_shows_edits_and_deliveries_in_order(stack, model, endpoint):
    model.set_replies(build_call("crm.refund", customer="c1", amount="5"), "Refunded.")
    audit = build_destination(endpoint.url, source="wakeline")
    stack.start(agent={"ask": "crm.refund"}, destinations={"audit": audit}).send_message()
    [approval] = stack.wait_for_items("approvals")
    stack.wait_for_items("deliveries")
    stack.post(f"approvals/{approval['id']}/approve", arguments={"customer": "c1", "amount": "3"})
    stack.wait_for_items("deliveries", 2)

    admin = DashboardClient(stack).sign_in()
    page = admin.read(f"/turns/{approval['turn_id']}")
    assert re.search(r"Edited amount\..*approval.requested.*Refunded.*turn.completed", page, re.S)
    assert "approval.approve_edited" in admin.read(
        re.search(r'href="([^"]*)">Operator actions', page)[1]
    )


def test_a_failing_destination_is_marked_in_the_list_and_on_its_page(stack, endpoint):
    endpoint.stop()
    admin = DashboardClient(
        stack.start(destinations={"audit": build_destination(endpoint.url)})
    ).sign_in()
    stack.send_message()
    wait_until(lambda: "Failing" in admin.read("/destinations"))
    assert "It began to fail" in admin.read("/destinations/audit")
