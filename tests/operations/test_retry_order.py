"""A bulk retry starts a conversation's turns in log order, while a worker is running."""

import pytest

from tests.dashboard.client import DashboardClient, ParsedPage
from tests.harness.model import Status
from tests.outbox.conftest import build_destination, start_stack, wait_until_routed
from tests.sources.conftest import wakeline

__all__ = ["wakeline"]

TEXTS = ["cancel my order", "wait", "do NOT cancel it"]


@pytest.fixture
def failed_turns(stack, model):
    """Three failed turns. The second in the log is routed last, so it has the highest id."""
    model.set_replies(Status(400))
    stack.start(trigger={"batch": 1, "where": f"body.data.text != '{TEXTS[1]}'"})
    for text in TEXTS:
        stack.send_message(text)
    wait_until_routed(stack)
    stack.configure(trigger={"batch": 1})
    stack.post(f"events/{stack.list_items('events', source='shop')[1]['id']}/route")
    stack.wait_for_items("turns", 3, state="failed")
    model.set_replies()
    model.requests.clear()


def wait_for_processed_texts(stack):
    stack.wait_for_items("turns", 3, state="completed")
    return [request.texts[0] for request in stack.model.requests]


@pytest.mark.usefixtures("failed_turns")
@pytest.mark.parametrize("options", [{}, {"order": "newest"}, {"fresh": True}], ids=str)
def test_the_api_retries_in_log_order_across_pages(stack, options):
    cursor = None
    for completed_count in (1, 2, 3):
        cursor = stack.post("turns/retry", limit=1, cursor=cursor, **options)["next"]
        stack.wait_for_items("turns", completed_count, state="completed")

    assert cursor is None
    assert wait_for_processed_texts(stack) == TEXTS


@pytest.mark.usefixtures("failed_turns")
def test_the_command_retries_in_log_order(stack, wakeline):
    assert "Retried 3" in wakeline("turns", "retry", "--all")
    assert wait_for_processed_texts(stack) == TEXTS


@pytest.mark.usefixtures("failed_turns")
def test_the_dashboard_retries_in_log_order_for_any_field_order(stack):
    admin = DashboardClient(stack).sign_in()
    fields = ParsedPage(admin.read("/turns/retry")).forms["/turns/retry"]

    admin.post("/turns/retry", **dict(reversed(fields.items())))

    assert wait_for_processed_texts(stack) == TEXTS
    retried_ids = [action["subject"] for action in stack.list_items("actions", action="turn.retry")]
    assert retried_ids == [
        str(row["id"]) for row in stack.execute_sql("SELECT id FROM turns ORDER BY position")
    ]


@pytest.mark.usefixtures("failed_turns")
def test_a_partial_dashboard_preview_has_the_earliest_turns(stack, model):
    DashboardClient(stack).sign_in().load_form("/turns/retry?limit=1", "/turns/retry")()

    stack.wait_for_turn()
    assert [request.texts for request in model.requests] == [TEXTS[:1]]


def test_a_bulk_retry_of_deliveries_begins_with_the_oldest(stack, endpoint):
    endpoint.set_responses(410)
    start_stack(stack, app=build_destination(endpoint.url))
    for text in TEXTS:
        stack.send_message(text)
    oldest, *_ = stack.wait_for_items("deliveries", 3, state="failed")

    assert stack.post("deliveries/retry", limit=1)["ids"] == [oldest["id"]]
