"""A second source and agent beside the default shop, and ways to observe a deployment."""

import json
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import event_loop
from tests.harness.event_loop import wait_until
from tests.harness.stack import SECRET, build_message
from tests.operations.test_telemetry import scrape_metrics
from wakeline.cli.doctor.main import iter_check_results

QUIET_SOURCE = {"provider": "standard", "secret": SECRET, "conversation": "body.data.customer"}


def build_quiet_sections(agent="support", model=None):
    """Return config sections for the source `quiet`. With `model`, it has an agent of its own."""
    sections = {
        "sources": {"quiet": QUIET_SOURCE},
        "triggers": {"quiet": {"source": "quiet", "agent": agent}},
    }
    return sections | ({"agents": {agent: {"model": model.name}}} if model else {})


def post_quiet_message(stack, customer="quiet"):
    stack.post_webhook(build_message("Quiet", customer), source="quiet").raise_for_status()


def insert_events(stack, count, *, conversation="'c' || n", data=None):
    """Store `count` unrouted events of the shop. `conversation` is SQL over their number `n`."""
    body = build_message()
    body["data"] |= data or {}
    stack.execute_sql(
        f"""
        INSERT INTO events (source, external_id, type, conversation, raw)
        SELECT 'shop', gen_random_uuid(), 'message.received', {conversation}, %(raw)s
        FROM generate_series(1, %(count)s) n
        """,
        count=count,
        raw=json.dumps(body).encode(),
    )


def count_rows(stack, table, condition="true"):
    return stack.execute_sql(f"SELECT count(*) FROM {table} WHERE {condition}")[0]["count"]


def wait_until_stable(probe, seconds=1.0):
    """Return the result of `probe` once it is truthy and has not changed for `seconds`."""

    def get_stable_result():
        before = probe()
        time.sleep(seconds if before else 0)
        return before == probe() and before

    return wait_until(get_stable_result)


def read_gauge(stack, name):
    """Return the values of the gauge `name`, by its label."""
    text = scrape_metrics(stack).text
    return {
        next(iter(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == f"wakeline_{name}"
    }


def list_doctor_failures(stack):
    """Return the details by check, except for the test server's `fsync` and the fake model."""

    async def collect_results():
        return [result async for result in iter_check_results(stack.build_settings())]

    return {
        result.check: result.detail
        for result in event_loop.run_coroutine(collect_results())
        if result.status == "failed" and "fsync" not in result.detail
    }


def wait_for_problem(stack, code):
    """Return the overview's problem `code`, and check that the metrics have it too."""
    [problem] = wait_until(
        lambda: [found for found in stack.get("overview")["problems"] if found["code"] == code]
    )
    assert read_gauge(stack, "problem")[code] == 1
    return problem
