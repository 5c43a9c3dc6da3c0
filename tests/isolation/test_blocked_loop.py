"""A CPU loop in an async tool, in a real worker process."""

import signal
from functools import partial

import pytest

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import build_call
from tests.isolation.helpers import count_rows
from wakeline.worker import blocked_loop


def set_limits(**limits):
    for name, seconds in limits.items():
        assert hasattr(blocked_loop, name)
        setattr(blocked_loop, name, seconds)


@pytest.fixture
def neighbour_gate(stack, model):
    """The customer `neighbour` waits at this gate for the model. Any other spins."""
    gate = Gate()
    model.respond = lambda request: (
        gate.block() or "Done." if request.texts == ["Wait"] else build_call("spin")
    )
    stack.configure(agent={"python": "tests.isolation.agents:spinner"})
    stack.start_receiver()
    stack.send_message("Wait", "neighbour")
    yield gate
    gate.open()


def start_spinning(stack, gate, **limits):
    worker = stack.spawn("worker", partial(set_limits, **limits), shutdown_seconds=2)
    gate.wait_until_reached()
    stack.send_message("Spin")
    wait_until(lambda: count_rows(stack, "steps", "state = 'sent'"))
    return worker


def test_neighbours_move_to_a_healthy_worker_and_sigterm_works(stack, neighbour_gate):
    worker = start_spinning(stack, neighbour_gate, RELIEF_SECONDS=1.5)
    stack.post_webhook({"type": "routed.while.blocked"})
    wait_until(lambda: "blocks the event loop" in worker.log.read_text())
    wait_until(lambda: not count_rows(stack, "events", "position IS NULL"))

    neighbour_gate.open()
    stack.start_worker()
    assert stack.wait_for_turn(conversation="neighbour")["attempt"] == 2
    assert not count_rows(stack, "turns", "crash_count > 0")
    assert stack.wait_for_turn("running")["conversation"] == "c1"

    worker.signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert "blocked the worker's event loop" in stack.wait_for_turn("uncertain")["reason"]


def test_a_single_worker_interrupts_the_tool_and_continues(stack, neighbour_gate):
    start_spinning(stack, neighbour_gate, INTERRUPT_SECONDS=3)
    assert "Make it a `def` tool" in stack.wait_for_turn("uncertain")["reason"]
    neighbour_gate.open()
    assert stack.wait_for_turn(conversation="neighbour")["attempt"] == 1
