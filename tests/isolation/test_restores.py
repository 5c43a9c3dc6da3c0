"""A restored database holds its work, and repeats no keyed call."""

import json
import signal

import psycopg
import pytest
import redis

from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import wait_until
from tests.harness.model import build_call
from tests.harness.postgres_node import run_client_program
from tests.harness.stack import build_message
from tests.isolation.helpers import (
    QUIET_SOURCE,
    count_rows,
    list_doctor_failures,
    read_gauge,
    wait_for_problem,
)


def create_backup(stack):
    run_client_program(
        "pg_dump", "-Fc", "-f", stack.directory / "dump", stack.options["database_url"]
    )


def restore_backup(stack):
    url = stack.options["database_url"]
    options = ("--clean", "--if-exists", "--single-transaction", "--no-owner")
    run_client_program("pg_restore", *options, "-d", url, stack.directory / "dump")


@pytest.fixture
def restored(stack, model, tools):
    """m0 is in the backup, and was answered afterwards, like m1 and m2. Those two are resent."""
    model.set_replies(build_call("crm.send", text="Hi"))
    stack.configure()
    receiver = stack.spawn("receiver")
    key = stack.post("keys", name="helpdesk", scopes=["read"])
    stack.send_message(id="m0", customer="c0")
    create_backup(stack)

    worker = stack.spawn("worker")
    for count in (1, 2):
        stack.wait_for_items("turns", count, state="completed")
        stack.send_message(id=f"m{count}")
    stack.wait_for_items("turns", 3, state="completed")
    stack.call_api("DELETE", f"keys/{key['id']}").raise_for_status()
    with redis.Redis.from_url(stack.options["redis_url"]) as client:
        wait_until(lambda: client.keys("*:actions"))
    worker.kill()
    receiver.kill()

    restore_backup(stack)
    stack.start_receiver()
    for id in ("m1", "m2"):
        stack.send_message(id=id)
    stack.start_worker()
    stack.wait_for_items("turns", 3, state="queued")
    return stack


def test_a_restored_dump_is_held_and_its_keyed_calls_land_once(restored, tools):
    stack = restored
    stack.wait_for_items("events", type="database.restored")
    assert "wakeline recover" in wait_for_problem(stack, "database_restored")["summary"]
    assert stack.get("overview")["attention"]["unrecovered_restores"] == 1
    assert "database restored" in list_doctor_failures(stack)
    assert read_gauge(stack, "claimable_turns") == {"support": 0}
    assert stack.wait_for_turn("queued", conversation="c0")["held_by"] == "restore"

    report = json.loads(stack.run_cli("recover", "--json").stdout)
    turns = [(turn["external_id"], turn["in_backup"]) for turn in report["turns"]]
    assert turns == [("m0", True), ("m1", False), ("m2", False)]
    assert [action["action"] for action in report["lost_actions"]] == ["key.revoke"]
    assert "key.revoke" in stack.run_cli("recover").stdout
    assert len(tools.calls) == 3

    assert "The hold has ended." in stack.run_cli("recover", "--release").stdout
    stack.wait_for_items("turns", 3, state="completed")
    assert (len(tools.calls), len(tools.effects)) == (6, 3)
    assert stack.get("overview")["problems"] == []
    assert stack.call_api("POST", "recovery", json={}).status_code == 409


def test_batched_and_restarted_turns_repeat_no_keyed_call(stack, model, tools):
    model.set_replies(build_call("crm.send", text="Hi"))
    stack.configure(trigger={"start_over": True})
    stack.start_receiver()
    stack.send_message(id="alone")
    create_backup(stack)
    worker = stack.spawn("worker")
    stack.wait_for_turn()
    stack.post("agents/support/pause")
    for id in "abc":
        stack.send_message(id=id)
    wait_until(lambda: count_rows(stack, "turns", "event_count = 3"))
    stack.post("agents/support/resume")
    stack.wait_for_items("turns", 2, state="completed")
    worker.signal(signal.SIGTERM)
    worker.wait()

    restore_backup(stack)
    stack.start_worker()
    for id in "abc":
        wait_until(lambda id=id: stack.post_webhook(build_message(), id).is_success)
    stack.wait_for_items("turns", 4, state="queued")
    stack.execute_sql("UPDATE turns SET batch = 20 WHERE position = 1")  # as if in the backup
    stack.post("recovery", cancel_received_before=None)
    stack.wait_for_items("turns", 4, state="completed")
    assert (len(tools.calls), len(tools.effects)) == (6, 2)


def test_a_running_receiver_drops_the_config_that_a_restore_undid(stack):
    stack.configure()
    stack.start_receiver()
    create_backup(stack)
    stack.configure(sources={"later": QUIET_SOURCE})
    assert stack.post_webhook(build_message(), source="later").is_success
    restore_backup(stack)
    stack.configure(source={"secret": "whsec_" + "bmV3IHNlY3JldCAg" * 2})
    wait_until(lambda: stack.post_webhook(build_message()).status_code == 401)
    wait_until(lambda: stack.post_webhook(build_message(), source="later").status_code == 404)


def test_the_work_in_the_backup_can_be_cancelled_alone(restored, tools):
    result = json.loads(restored.run_cli("recover", "--cancel", "--keep-new", "--json").stdout)
    assert (result["cancelled_turns"], result["is_released"]) == (1, True)
    assert restored.wait_for_turn("cancelled")["conversation"] == "c0"
    restored.wait_for_items("turns", 2, state="completed")


def test_the_dashboard_cancels_what_it_listed_and_nothing_later(stack, model):
    stack.configure()
    stack.start_receiver()
    stack.send_message("<b>Listed</b>", "<i>c1</i>")
    stack.execute_sql("UPDATE installation SET id = id")  # rewritten, as by a data-only restore
    dashboard = DashboardClient(stack).sign_in()
    assert "&lt;i&gt;c1" in dashboard.read("/recovery")
    cancel = dashboard.load_form("/recovery", "/recovery/cancel")
    limited = stack.post("keys", name="one", scopes=["read", "operate"], sources=["shop"])["token"]
    assert stack.call_api("POST", "recovery", limited, json={}).status_code == 403

    stack.send_message("Later", "c2")
    cancel()
    stack.start_worker()
    assert stack.wait_for_turn()["conversation"] == "c2"
    assert "after a restore" in stack.wait_for_items("events", state="set_aside")[0]["reason"]
    assert [request.texts for request in model.requests] == [["Later"]]


def test_vacuums_and_table_rewrites_are_no_restore(stack):
    stack.start()
    with psycopg.connect(stack.options["database_url"], autocommit=True) as connection:
        connection.execute("VACUUM FREEZE installation")
        connection.execute("VACUUM FULL installation")
    stack.send_message()
    stack.wait_for_turn()
    assert stack.get("recovery")["restore"] is None


def test_distinct_turns_never_share_keys(stack, model, tools):
    model.set_replies(build_call("crm.send", text="Hi"))
    stack.start(triggers={"second": {"source": "shop", "agent": "support"}})
    stack.send_message(id="m1")
    stack.wait_for_items("turns", 2, state="completed")
    # A second feed's event with the same id.
    stack.execute_sql(
        """
        INSERT INTO events (source, external_id, type, conversation, raw)
        SELECT source, external_id, type, conversation, raw FROM events WHERE source = 'shop'
        """
    )
    wait_until(lambda: count_rows(stack, "turns", "state = 'completed'") == 4)
    assert len(tools.effects) == 4
