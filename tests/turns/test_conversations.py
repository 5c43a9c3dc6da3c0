"""Order, bursts, history and pauses."""

import json

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import Status, build_call
from tests.harness.model_replies import Reply, StopReason
from tests.harness.stack import build_message


def reply_to_all(request):
    return build_call("crm.send", text=" + ".join(request.texts))


def list_sent_texts(tools):
    return [sent["text"] for sent in tools.list_effects("send")]


def start_with_backlog(stack, *bodies, **parts):
    stack.configure(**parts)
    stack.start_receiver()
    for body in bodies:
        stack.post_webhook(build_message(body) if isinstance(body, str) else body)
    stack.start_worker()


def wait_until_routed(stack):
    wait_until(lambda: not stack.list_items("events", state="pending"))


def test_turns_run_in_order_one_at_a_time_on_several_workers(stack, model, tools):
    model.set_replies(reply_to_all)
    stack.start(trigger={"batch": 1}).start_worker()
    for n in range(8):
        for customer in "abc":
            stack.send_message(str(n), customer)
    stack.wait_for_items("turns", 24, state="completed")
    for customer in "abc":
        sent = [s["text"] for s in tools.list_effects("send") if s["to"] == customer]
        assert sent == list("01234567")
        turns = stack.list_items("turns", conversation=customer)
        moments = [moment for t in turns for moment in (t["started_at"], t["finished_at"])]
        assert moments == sorted(moments)


def test_a_slow_turn_holds_up_neither_answers_nor_other_conversations(stack, model):
    gate = Gate()
    model.set_replies(lambda request: (request.texts == ["slow"] and gate.block()) or "Done.")
    stack.start().send_message("slow", id="m1")
    gate.wait_until_reached()
    assert stack.post_webhook(build_message("slow"), "m1").json()["stored"] == 0
    stack.send_message(customer="c2")
    stack.wait_for_turn(conversation="c2")
    gate.open()
    assert len(stack.wait_for_items("turns", 2, state="completed")) == len(model.requests)


def test_a_burst_is_one_turn_and_its_unsent_reply_is_redone(stack, model, tools):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or reply_to_all(request))
    chat = {"debounce": "100ms", "start_over": True}
    start_with_backlog(stack, "hi", "my order", "is 42", trigger=chat)
    gate.wait_until_reached()
    stack.send_message("no, 43")
    wait_until_routed(stack)
    gate.open()
    assert stack.wait_for_turn()["event_count"] == 4
    assert model.requests[0].texts == ["hi", "my order", "is 42"]
    assert list_sent_texts(tools) == ["hi + my order + is 42 + no, 43"]


def test_a_turn_starts_over_twice_at_most_and_never_after_a_write(stack, model, tools):
    def interrupt(request):
        if len(model.requests) <= 4:
            stack.send_message(str(len(model.requests)))
            wait_until_routed(stack)
        return reply_to_all(request) if request.step == 0 else "Done."

    model.respond = interrupt
    stack.start(trigger={"start_over": True}).send_message("0")
    stack.wait_for_items("turns", 2, state="completed")
    assert list_sent_texts(tools) == ["0 + 1 + 2", "3 + 4"]


def test_debounce_waits_for_more_but_has_a_ceiling(stack):
    stack.start(trigger={"debounce": "1h"}).send_message("one")
    stack.wait_for_turn("queued")
    stack.send_message("two")
    wait_until_routed(stack)
    assert stack.wait_for_turn("queued")["event_count"] == 2
    stack.execute_sql("UPDATE turns SET created_at = now() - interval '5h'")
    stack.send_message("three")
    assert stack.wait_for_turn()["event_count"] == 3


def test_a_turn_takes_a_run_with_equal_bound_values_up_to_the_batch(stack, model, tools):
    model.set_replies(reply_to_all)
    bodies = [build_message(str(n), customer) for n, customer in enumerate("aaabaa")]
    start_with_backlog(stack, *bodies, trigger={"conversation": "'group'", "batch": 2})
    stack.wait_for_items("turns", 4, state="completed")
    sent = [(sent["to"], sent["text"]) for sent in tools.list_effects("send")]
    assert sent == [("a", "0 + 1"), ("a", "2"), ("b", "3"), ("a", "4 + 5")]


def test_an_event_with_no_key_is_its_own_conversation(stack, model):
    start_with_backlog(stack, build_message(customer=None), build_message(customer=None))
    stack.wait_for_items("turns", 2, state="completed")
    assert [request.history for request in model.requests] == [[], []]


def test_history_is_the_conversations_own_and_is_trimmed_by_whole_turns(stack, model):
    model.set_replies(reply_to_all)
    bodies = [build_message("theirs", "c2"), "one", "two", "three", "four"]
    start_with_backlog(stack, *bodies, agent={"history": 2}, trigger={"batch": 1})
    stack.wait_for_items("turns", 5, state="completed")
    history = next(request.history for request in model.requests if request.texts == ["four"])
    assert [m["role"] for m in history] == ["user", "assistant", "tool", "assistant"] * 2
    assert "two" in history[0]["content"]
    assert "theirs" not in json.dumps(history)


def test_history_keeps_what_a_failed_turn_did_and_every_call_has_a_result(stack, model, tools):
    gate = Gate()
    tools.after["send"] = lambda call: gate.block()
    model.set_replies(build_call("crm.send", text="Hi") + build_call("crm.tag", label="vip"))
    stack.start().send_message()
    gate.wait_until_reached()
    stack.post(f"turns/{stack.wait_for_turn('running')['id']}/cancel")
    gate.open()
    stack.wait_for_turn("cancelled")

    model.set_replies()
    stack.send_message()
    stack.wait_for_turn()
    _, reply, *results = model.requests[-1].history
    assert [r["tool_call_id"] for r in results] == [c["id"] for c in reply["tool_calls"]]
    assert [r["content"] for r in results] == ["send is done", "This call was not made."]
    assert [call.tool for call in tools.calls] == ["send"]


def test_a_history_too_long_for_the_model_is_shortened(stack, model):
    overflow = {"error": {"code": "context_length_exceeded", "message": "Too long."}}
    model.set_replies(
        lambda request: Status(400, body=overflow) if len(request.history) > 4 else "Done."
    )
    start_with_backlog(stack, *"12345", trigger={"batch": 1})
    stack.wait_for_items("turns", 5, state="completed")
    assert len(model.requests[-1].history) == 4


def test_a_message_that_the_model_refuses_does_not_spoil_later_turns(stack, model):
    model.set_replies(lambda request: Status(400) if "RUDE" in str(request.messages) else "Done.")
    start_with_backlog(stack, "Hello", "RUDE", "Sorry", trigger={"batch": 1})
    stack.wait_for_items("turns", 2, state="completed")
    assert "Hello" in str(model.requests[-1].history)


def test_an_uncertain_turn_goes_no_further_after_a_takeover(stack, model, tools):
    model.set_replies(build_call("crm.refund", customer="c1", amount="5"), reply_to_all)
    tools.after["refund"] = lambda call: Status(500)
    stack.start().send_message()
    turn = stack.wait_for_turn("uncertain")
    stack.post(f"conversations/{turn['conversation_id']}/pause", takeover=True)
    assert stack.post(f"turns/{turn['id']}/resolve", happened=True)["state"] == "cancelled"


def build_staff_trigger(action, **fields):
    trigger = {"source": "shop", "agent": "support", "types": "staff", "action": action}
    return {"trigger": {"types": "message.*"}, "triggers": {"staff": trigger | fields}}


def test_a_note_that_the_model_refuses_does_not_fail_later_turns(stack, model):
    refusal = Reply(stop_reason=StopReason.REFUSAL)
    model.respond = lambda request: refusal if "RUDE" in str(request.messages) else "Done."
    start_with_backlog(
        stack, build_message("RUDE", type="staff"), "Hello", **build_staff_trigger("note")
    )
    assert stack.wait_for_turn()["output"] == "Done."


def test_a_note_joins_the_history_without_a_turn(stack, model):
    start_with_backlog(
        stack, build_message("A regular.", type="staff"), "Hello", **build_staff_trigger("note")
    )
    stack.wait_for_turn()
    [request] = model.requests
    assert "A regular." in request.history[0]["content"]
    assert request.texts == ["Hello"]


def test_a_takeover_silences_the_agent_until_it_ends(stack, model, tools):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or reply_to_all(request))
    stack.start(**build_staff_trigger("pause", pause_for="1h")).send_message("Help!")
    gate.wait_until_reached()
    stack.send_message("I am on it.", type="staff")
    stack.wait_for_turn("cancelled")
    gate.open()
    stack.send_message("Thanks.")
    wait_until_routed(stack)
    assert (
        len(stack.list_items("turns"))
        == len(stack.list_items("events", type="conversation.paused"))
        == 1
    )

    stack.execute_sql("UPDATE conversations SET taken_over_until = now()")
    stack.send_message("Back again.")
    stack.wait_for_turn()
    assert list_sent_texts(tools) == ["Back again."]
    history = json.dumps(model.requests[-1].history)
    assert history.index("Help!") < history.index("I am on it.") < history.index("Thanks.")


def test_events_wait_while_a_conversation_is_paused(stack, model):
    stack.start().send_message()
    conversation = stack.wait_for_turn()["conversation_id"]
    assert stack.post(f"conversations/{conversation}/pause")["paused"]
    stack.send_message()
    stack.send_message(customer="c2")
    stack.wait_for_turn(conversation="c2")
    stack.wait_for_turn("queued")
    stack.post(f"conversations/{conversation}/resume")
    stack.wait_for_items("turns", 3, state="completed")


def test_pausing_an_agent_stops_a_call_that_is_not_yet_sent(stack, model, tools):
    gate = Gate()
    model.set_replies(lambda request: gate.block() or reply_to_all(request))
    stack.start().send_message()
    gate.wait_until_reached()
    stack.post("agents/support/pause")
    gate.open()
    assert "paused" in stack.wait_for_turn("queued")["reason"]
    assert tools.calls == []
    stack.post("agents/support/resume")
    stack.wait_for_turn()
    assert (len(tools.calls), len(model.requests)) == (1, 2)


def test_a_bot_that_answers_everything_is_stopped_and_reported(stack, model, tools):
    model.set_replies(reply_to_all)
    tools.after["send"] = lambda call: stack.send_message("I am out of the office.")
    stack.start(agent={"turn_limits": "3/10m"}).send_message()
    [alert] = stack.wait_for_items("events", type="conversation.paused")
    assert "looks like a loop" in stack.get(f"events/{alert['id']}")["body"]["reason"]
    assert len(tools.effects) == 3

    tools.after.clear()
    stack.post(f"conversations/{alert['external_id']}/resume")
    stack.wait_for_items("turns", 4, state="completed")


def test_the_agents_own_echo_is_stored_as_ignored(stack, model, tools):
    model.set_replies(reply_to_all)
    tools.after["send"] = lambda call: stack.send_message(type="message.echo")
    stack.start(source={"ignore": "type == 'message.echo'"}).send_message()
    stack.wait_for_turn()
    [echo] = stack.wait_for_items("events", state="ignored")
    assert "message.echo" in echo["reason"]
    wait_until(lambda: stack.get(f"events/{echo['id']}")["position"])
    assert len(stack.list_items("turns")) == 1
