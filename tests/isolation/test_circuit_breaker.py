"""A tool server that hangs or is down makes few turns uncertain, and holds only its callers."""

import asyncio

import pytest

from tests.harness import event_loop
from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import build_call
from tests.isolation.helpers import count_rows, insert_events
from wakeline.worker.mcp_client.circuit_breaker import CircuitBreaker, CircuitOpenError


def respond_with_refund(request):
    if request.step or request.texts == ["Just chatting"]:
        return "Done."
    return build_call("crm.refund", customer="c1", amount=request.events[0]["id"])


def test_a_hung_server_makes_a_few_turns_uncertain_and_the_rest_wait_unsent(stack, model, tools):
    gate = Gate()
    tools.after["refund"] = lambda call: gate.block()
    model.respond = respond_with_refund
    stack.start(server={"timeout": "2s"})
    insert_events(stack, 16)

    wait_until(lambda: count_rows(stack, "turns", "reason LIKE '%circuit breaker is open%'") > 9)
    stack.send_message("Just chatting", "other")
    stack.wait_for_turn(conversation="other")
    gate.open()

    wait_until(lambda: not count_rows(stack, "turns", "state IN ('queued', 'running')"))
    uncertain_count = count_rows(stack, "turns", "state = 'uncertain'")
    assert 3 <= uncertain_count <= 6
    result = stack.post("turns/resolve", happened=True, server="crm")
    assert result["count"] == uncertain_count
    stack.wait_for_items("turns", 17, state="completed")
    assert len({effect["amount"] for effect in tools.list_effects("refund")}) == len(tools.calls)
    assert len(tools.calls) == 16


def test_a_new_worker_runs_turns_that_do_not_call_the_server_that_is_down(stack, model, tools):
    model.respond = respond_with_refund
    stack.configure()
    stack.start_receiver()
    worker = stack.spawn("worker")
    wait_until(lambda: count_rows(stack, "tool_listings"))
    worker.kill()
    tools.stop()

    stack.start_worker()
    stack.send_message("Refund me")
    stack.send_message("Just chatting", "other")
    stack.wait_for_turn(conversation="other")
    assert "crm_refund" in model.requests[-1].tools
    wait_until(lambda: count_rows(stack, "turns", "reason LIKE '%could not be sent%'"))
    tools.start()
    stack.wait_for_turn(conversation="c1")


class FakeServer:
    def __init__(self):
        self.now, self.is_responding = 0, True
        self.breaker = CircuitBreaker(self.probe, lambda: self.now)

    async def probe(self):
        return self.is_responding

    def acquire(self, tool="refund", caller=None):
        permit = self.breaker.acquire_permit(tool, caller or object(), is_unsafe=True)
        return event_loop.run_coroutine(asyncio.wait_for(permit, 0.05))

    def send(self, *, is_answered, **arguments):
        permit = self.acquire(**arguments)
        (self.breaker.record_response if is_answered else self.breaker.record_unknown)(permit)
        self.breaker.release_permit(permit)


def test_the_circuit_opens_and_closes_only_after_a_probe_and_a_trial():
    server = FakeServer()
    for _ in range(5):
        server.send(is_answered=False, caller="one turn")
    for _ in range(2):
        server.send(is_answered=False)
    for tool in ("refund", "another tool"):
        with pytest.raises(CircuitOpenError):
            server.acquire(tool)

    server.now, server.is_responding = 100, False
    with pytest.raises(CircuitOpenError):
        server.acquire()
    server.now, server.is_responding = 200, True
    server.send(is_answered=False)
    with pytest.raises(CircuitOpenError):
        server.acquire()
    server.now = 300
    for _ in range(2):
        server.send(is_answered=True)


def test_a_tool_that_responds_does_not_hide_one_that_hangs():
    server, permits = FakeServer(), []
    for _ in range(4):
        permits.append(server.acquire())
        server.send(is_answered=True, tool="tag")
    with pytest.raises(TimeoutError):
        server.acquire()
    for permit in permits:
        server.breaker.record_unknown(permit)
        server.breaker.release_permit(permit)
        server.send(is_answered=True, tool="tag")
    with pytest.raises(CircuitOpenError):
        server.acquire()


def test_each_response_admits_four_more_writes():
    server = FakeServer()
    for permit in [server.acquire() for _ in range(4)]:
        with pytest.raises(TimeoutError):
            server.acquire()
        server.breaker.record_response(permit)
        assert all(server.acquire() for _ in range(4))
