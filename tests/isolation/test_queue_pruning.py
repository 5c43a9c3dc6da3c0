"""Retention deletes the delivery queues of removed destinations."""

from datetime import timedelta

import pytest

from tests.harness.event_loop import wait_until
from tests.operations.conftest import run_maintenance_task
from tests.outbox.conftest import (
    build_destination,
    configure_stack,
    endpoint,
    short_sweep_interval,
    stack,
    start_stack,
    wait_for_row_count,
)
from wakeline.models import retention
from wakeline.models.deliveries import queue_pruning

__all__ = ["endpoint", "run_maintenance_task", "short_sweep_interval", "stack"]


@pytest.fixture
def prune(stack, run_maintenance_task, monkeypatch):
    monkeypatch.setattr(queue_pruning, "BATCH_QUEUES", 2)
    monkeypatch.setattr(queue_pruning, "BATCH_DELIVERIES", 2)

    def run_pass(retention_period=timedelta(days=30)):
        stack.execute_sql("DELETE FROM pruning")
        run_maintenance_task(retention.prune_batch, retention_period)

    return run_pass


def list_queues(stack):
    rows = stack.execute_sql("SELECT destination FROM delivery_queues ORDER BY 1")
    return [row["destination"] for row in rows]


def backdate_queues(stack):
    """Wait until no queue is leased, and move every lease a year into the past."""
    wait_for_row_count(stack, "delivery_queues WHERE lease_until > now()", 0)
    stack.execute_sql("UPDATE delivery_queues SET lease_until = now() - interval '1 year'")


def backdate_removals(stack):
    stack.execute_sql("UPDATE dedupe_keys SET created_at = now() - interval '31 days'")


def schedule_retries(stack, endpoint, count):
    """Start a stack whose destination `app` has `count` deliveries to retry. Return its fields."""
    endpoint.set_responses(400)
    start_stack(stack, app=(destination := build_destination(endpoint.url, retry=["1d"])))
    for _ in range(count):
        stack.send_message()
    wait_for_row_count(stack, "deliveries WHERE retry_index = 1", count)
    backdate_queues(stack)
    endpoint.set_responses(200)
    return destination


def test_only_idle_queues_of_removed_destinations_are_deleted(stack, endpoint, prune):
    destination = build_destination(endpoint.url)
    start_stack(stack, **dict.fromkeys(["kept", "leased", "a", "b", "c", "d", "e"], destination))
    stack.send_message()
    stack.wait_for_items("deliveries", 7, state="delivered")
    configure_stack(stack, kept=destination)
    prune()
    assert len(list_queues(stack)) == 7
    backdate_queues(stack)
    stack.execute_sql(
        """
        UPDATE delivery_queues SET lease_until = now() + '1m' WHERE destination = 'leased';
        INSERT INTO delivery_queues (destination, lease_until) VALUES ('subscription:1', 'epoch')
        """
    )

    prune()

    assert list_queues(stack) == ["kept", "leased", "subscription:1"]
    assert len(stack.list_items("deliveries", state="delivered")) == 7
    configure_stack(stack, a=destination)
    stack.send_message()
    stack.wait_for_items("deliveries", 2, state="delivered", destination="a")


def test_a_destination_that_is_added_again_keeps_its_pending_deliveries(stack, endpoint, prune):
    destination = schedule_retries(stack, endpoint, 1)
    for _ in range(2):  # the first removal's age must not count for the second
        configure_stack(stack)
        prune()
        prune()
        configure_stack(stack, app=destination)
        backdate_removals(stack)
        prune()
        assert len(stack.list_items("deliveries", state="pending")) == 1

    stack.execute_sql("UPDATE deliveries SET due_at = now()")

    stack.wait_for_items("deliveries", state="delivered")


def test_pending_deliveries_fail_after_retention_and_can_be_retried(stack, endpoint, prune):
    destination = schedule_retries(stack, endpoint, 5)
    configure_stack(stack)
    prune()
    backdate_removals(stack)

    prune()

    assert list_queues(stack) == []
    reasons = [delivery["reason"] for delivery in stack.list_items("deliveries", state="failed")]
    assert reasons == ["The destination has been removed."] * 5
    configure_stack(stack, app=destination)
    assert stack.post("deliveries/retry", destination="app")["count"] == 5
    stack.wait_for_items("deliveries", 5, state="delivered")


def test_a_removed_destination_does_not_keep_events_forever(stack, endpoint, prune):
    schedule_retries(stack, endpoint, 1)
    prune(timedelta(microseconds=1))
    assert len(stack.list_items("events")) == 1
    configure_stack(stack)

    wait_until(lambda: prune(timedelta(microseconds=1)) or not stack.list_items("events"))

    assert (list_queues(stack), stack.list_items("deliveries")) == ([], [])
