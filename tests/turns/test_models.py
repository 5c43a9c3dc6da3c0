"""Outages, limits and cost."""

import pytest

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import INPUT_TOKENS, OUTPUT_TOKENS, Status, build_call


def get_agent_state(stack):
    return next(agent for agent in stack.get("agents")["items"] if agent["name"] == "support")


@pytest.mark.parametrize("code", [401, 429, 503])
def test_an_outage_is_waited_out(stack, model, code):
    model.set_replies(lambda request: Status(code) if len(model.requests) == 1 else "Back.")
    stack.start().send_message()
    turn = stack.wait_for_turn()
    assert (turn["output"], turn["attempt"]) == ("Back.", 2)
    assert get_agent_state(stack)["failure"] is None


def test_retry_after_backs_the_whole_agent_off_and_no_other(stack, model, models):
    model.set_replies(Status(429, {"retry-after": "3600"}))
    stack.start(
        trigger={"types": "message.*"},
        agents={"other": {"model": models.create_model().name}},
        triggers={"orders": {"source": "shop", "agent": "other", "types": "order.*"}},
    ).send_message()
    stack.wait_for_items("events", type="agent.failing")
    assert "429" in get_agent_state(stack)["failure"]
    stack.send_message(customer="c2")
    stack.send_message(type="order.paid")
    stack.wait_for_turn(agent="other")
    assert len(model.requests) == 1

    model.set_replies()
    stack.post("agents/support/resume")
    stack.wait_for_items("turns", 2, agent="support", state="completed")


def test_a_turn_fails_after_a_day_of_outage(stack, model):
    model.set_replies(Status(503))
    stack.start().send_message()
    wait_until(lambda: get_agent_state(stack)["failure"])
    stack.execute_sql("UPDATE turns SET stalled_since = now() - interval '25h'")
    assert "24 h" in stack.wait_for_turn("failed")["reason"]


def test_a_fallback_model_answers_for_one_that_is_down(stack, model, models):
    model.set_replies(Status(500))
    (spare := models.create_model()).set_replies("From the spare.")
    stack.start(agent={"model": [model.name, spare.name]}).send_message()
    turn = stack.wait_for_turn()
    assert (turn["output"], turn["attempt"], len(model.requests)) == ("From the spare.", 1, 1)


def test_a_request_that_the_model_refuses_fails_only_its_turn(stack, model):
    model.set_replies(lambda request: Status(400) if request.texts == ["bad"] else "Done.")
    stack.start().send_message("bad")
    assert "400" in stack.wait_for_turn("failed")["reason"]
    stack.send_message("good")
    stack.wait_for_turn()
    assert len(stack.list_items("events", type="turn.failed")) == 1


def test_concurrency_holds_across_workers(stack, model):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or "Done.")
    stack.start(agent={"concurrency": 2}).start_worker()
    for n in range(8):
        stack.send_message(customer=f"c{n}")
    wait_until(lambda: len(stack.list_items("turns")) == 8 and len(model.requests) >= 2)
    gate.open()
    turns = stack.wait_for_items("turns", 8, state="completed")
    at_once = [
        sum(o["started_at"] <= t["started_at"] < o["finished_at"] for o in turns) for t in turns
    ]
    assert max(at_once) == 2


def test_turns_wait_for_the_next_day_once_the_tokens_are_spent(stack):
    stack.start(agent={"daily_tokens": INPUT_TOKENS}).send_message()
    stack.wait_for_turn()
    assert get_agent_state(stack)["tokens_today"] == INPUT_TOKENS + OUTPUT_TOKENS
    stack.send_message(customer="c2")
    [alert] = stack.wait_for_items("events", type="agent.failing")
    assert "daily_tokens" in stack.get(f"events/{alert['id']}")["body"]["reason"]
    stack.wait_for_turn("queued")
    stack.execute_sql("UPDATE agents SET day = day - 1")
    stack.wait_for_turn(conversation="c2")


def test_a_turn_records_its_tokens_and_cost(stack, models):
    priced = models.create_model("gpt-4o")
    priced.set_replies(build_call("crm.tag", label="vip"))
    stack.start(agent={"model": priced.name}).send_message()
    turn = stack.wait_for_turn()
    assert (turn["input_tokens"], turn["output_tokens"]) == (2 * INPUT_TOKENS, 2 * OUTPUT_TOKENS)
    assert turn["cost"] == pytest.approx(2 * (INPUT_TOKENS * 2.5 + OUTPUT_TOKENS * 10) / 1e6)


def test_an_agent_that_cannot_be_loaded_says_why_and_loses_nothing(stack):
    stack.start(agent={"model": "no-such-provider:x"}).send_message()
    assert "no-such-provider" in wait_until(lambda: get_agent_state(stack)["failure"])
    stack.configure()
    assert stack.wait_for_turn()["output"] == "Done."


def test_changing_the_model_ends_its_outage(stack, model, models):
    down = Status(429, {"retry-after": "3600"})
    model.set_replies(
        lambda request: build_call("crm.tag") if request.texts == ["midway"] else down, down
    )
    stack.start().send_message("midway")
    wait_until(lambda: get_agent_state(stack)["failure"])
    stack.post("agents/support/resume")
    stack.send_message("not begun", customer="c2")
    wait_until(lambda: "not answering" in str(stack.list_items("turns", conversation="c2")))

    stack.configure(agent={"model": models.create_model().name})
    request_count = len(model.requests)
    stack.post("agents/support/resume")
    wait_until(
        lambda: (
            len(model.requests) > request_count and not stack.list_items("turns", state="running")
        )
    )
    stack.send_message(customer="c3")
    stack.wait_for_items("turns", 2, state="completed")
    assert "not answering" in stack.list_items("turns", conversation="c1")[0]["reason"]
