"""Failovers to a real streaming standby, under real receiver and worker processes."""

import json
import signal
import time

import psycopg
import pytest
import redis
from psycopg.conninfo import conninfo_to_dict

from tests.harness.event_loop import Gate, wait_until
from tests.harness.model import build_call
from tests.harness.servers import Servers
from tests.harness.stack import build_message
from tests.harness.tools import DISCONNECT

LEASE_SECONDS = 2
OUTAGE_SECONDS = 5  # exceeds the lease, and the time after a server's start in which none expires
RECOVERY_SECONDS = 5
HOLD_SECONDS = 1.5  # exceeds the interval at which a worker polls for due turns


@pytest.fixture(scope="module")
def servers():
    """Each test's promoted standby is the next test's primary, so read the first failure first."""
    servers = Servers(durable=False)
    yield servers
    servers.close(wait=False)


def spawn_processes(stack):
    return [stack.spawn("worker", lease_seconds=LEASE_SECONDS), stack.spawn("receiver")]


def build_refund(request):
    return build_call("crm.refund", customer="c1", amount=request.texts[0])


def list_refunds(tools):
    return [effect["amount"] for effect in tools.list_effects("refund")]


def wait_until_ready(stack):
    wait_until(lambda: stack.http.get("/readyz").is_success)


def wait_for_ingest(stack, text):
    """Resend one event until it is acknowledged, and return the elapsed seconds."""
    started_at = time.monotonic()
    wait_until(lambda: stack.post_webhook(build_message(text), id=text).is_success)
    return time.monotonic() - started_at


def block_first_intent(stack, conversation):
    """Return a connection whose uncommitted step blocks the conversation's first tool call."""
    connection = psycopg.connect(stack.options["database_url"])
    connection.execute(
        """
        INSERT INTO steps (turn_id, run, request, call, state)
        SELECT id, run, 1, 1, 'ready' FROM turns WHERE conversation = %s
        """,
        [conversation],
    )
    return connection


def wait_for_mark_in_redis(stack):
    [log] = stack.execute_sql("SELECT head FROM log")
    with redis.Redis.from_url(stack.options["redis_url"]) as client:
        wait_until(
            lambda: any(
                client.zcount(key, log["head"], "+inf") for key in client.keys("*-witness:*:marks")
            )
        )


def test_connections_to_a_demoted_primary_move_to_the_new_one(stack, servers, model, tools):
    model.set_replies(build_refund)
    stack.configure()
    spawn_processes(stack)
    old_primary, standby = servers.primary, servers.start_standby(is_synchronous=False)
    stack.send_message("before")
    stack.wait_for_turn()

    old_primary.stop()
    standby.promote()
    old_primary.start_read_only()
    wait_until(lambda: "PostgreSQL is read-only" in stack.http.get("/readyz").text)
    assert stack.http.get("/readyz").status_code == 503
    response = stack.post_webhook(build_message("after"), id="after")
    assert (response.status_code, "read-only" in response.text) == (503, True)

    servers.switch_primary(standby)  # the old primary stays up, and closes no connection
    switched_at = time.monotonic()
    assert wait_for_ingest(stack, "after") < RECOVERY_SECONDS
    wait_until_ready(stack)
    assert time.monotonic() - switched_at < RECOVERY_SECONDS
    stack.wait_for_items("turns", 2, state="completed")
    assert list_refunds(tools) == ["before", "after"]


def test_a_multi_host_url_skips_a_demoted_primary(stack, servers, model, tools):
    model.set_replies(build_refund)
    old_primary, standby = servers.primary, servers.start_standby(is_synchronous=False)
    name = conninfo_to_dict(stack.options["database_url"])["dbname"]
    stack.options["database_url"] = servers.build_database_url(name, [old_primary, standby])
    stack.configure()
    spawn_processes(stack)
    stack.send_message("before")
    stack.wait_for_turn()

    old_primary.stop()
    old_primary.start_read_only()
    assert stack.post_webhook(build_message("after"), id="after").status_code == 503
    wait_until(lambda: "PostgreSQL is read-only" in stack.http.get("/readyz").text)
    standby.promote()
    servers.switch_primary(standby)  # for the next test; this one's URL does not follow it

    assert wait_for_ingest(stack, "after") < RECOVERY_SECONDS
    wait_until_ready(stack)
    stack.wait_for_items("turns", 2, state="completed")
    assert list_refunds(tools) == ["before", "after"]


def test_live_workers_keep_their_turns_through_a_failover_longer_than_the_lease(
    stack, servers, model, tools
):
    # Each name is the phase that one turn is in when the primary is killed.
    model_gates = {"intent_in_flight": Gate(), "model_replies": Gate()}
    tool_gates = {"write_finishes": Gate(), "write_continues": Gate()}
    gates = model_gates | tool_gates

    def respond(request):
        if gate := model_gates.get(request.texts[0]):
            gate.block()
        return build_refund(request)

    def block_response(call):
        if gate := tool_gates.get(call.arguments["amount"]):
            gate.block()

    model.set_replies(respond)
    tools.after["refund"] = block_response
    stack.configure()
    owner, _ = spawn_processes(stack)
    standby = servers.start_standby(is_synchronous=True)
    for name, gate in gates.items():
        stack.send_message(name, customer=name)
        gate.wait_until_reached()
    stack.spawn("worker", lease_seconds=LEASE_SECONDS)
    wait_until(lambda: len(stack.get("overview")["workers"]) == 2)
    blocker = block_first_intent(stack, "intent_in_flight")
    gates["intent_in_flight"].open()
    wait_until(lambda: stack.execute_sql("SELECT FROM pg_locks WHERE NOT granted"))

    servers.kill_postgres()
    blocker.close()
    gates["model_replies"].open()
    gates["write_finishes"].open()
    time.sleep(OUTAGE_SECONDS)
    assert list_refunds(tools) == list(tool_gates)

    # The other worker reconnects first, and sweeps while all the leases are expired.
    owner.signal(signal.SIGSTOP)
    standby.promote()
    servers.switch_primary(standby)
    wait_until(lambda: stack.execute_sql("SELECT FROM lease_sweep WHERE now() < swept_at + '1s'"))
    time.sleep(0.2)  # for that sweep's transitions, if it makes any
    turns = stack.execute_sql(
        "SELECT state, crash_count, lease_until < now() AS expired FROM turns"
    )
    assert turns == [{"state": "running", "crash_count": 0, "expired": True}] * len(gates)
    owner.signal(signal.SIGCONT)

    wait_until_ready(stack)
    stack.wait_for_items("turns", 3, state="completed")
    gates["write_continues"].open()
    turns = stack.wait_for_items("turns", len(gates), state="completed")
    assert [turn["attempt"] for turn in turns] == [1] * len(gates)
    assert sorted(list_refunds(tools)) == sorted(gates)
    assert len(model.requests) == 2 * len(gates)


def test_a_failover_that_lost_nothing_holds_nothing(stack, servers, model, tools):
    model.set_replies(build_refund)
    stack.configure()
    spawn_processes(stack)
    standby = servers.start_standby(is_synchronous=True)
    stack.send_message("before", id="before")
    stack.wait_for_turn()
    wait_for_mark_in_redis(stack)

    servers.fail_over(standby)

    wait_for_ingest(stack, "before")  # a duplicate
    wait_for_ingest(stack, "after")
    wait_until_ready(stack)
    stack.wait_for_items("turns", 2, state="completed")
    assert list_refunds(tools) == ["before", "after"]
    assert stack.get("recovery")["restore"] is None
    assert stack.list_items("events", type="database.restored") == []


def test_a_live_worker_journals_again_the_steps_that_a_failover_lost(stack, servers, model, tools):
    model_gate, tool_gate = Gate(), Gate()
    calls = build_call("crm.refund", customer="c1", amount="5")
    calls += build_call("crm.refund", customer="c1", amount="7")
    model.set_replies(lambda request: model_gate.block() or calls)
    tools.after["refund"] = lambda call: (
        tool_gate.block() or DISCONNECT if call.arguments["amount"] == "7" else None
    )
    stack.configure()
    spawn_processes(stack)
    standby = servers.start_standby(is_synchronous=False)
    stack.send_message()
    model_gate.wait_until_reached()
    standby.wait_for_replay(servers.primary)
    standby.stop_replication()
    model_gate.open()
    tool_gate.wait_until_reached()

    servers.fail_over(standby)
    assert stack.execute_sql("SELECT FROM steps") == []
    # As if replication had stopped a moment earlier, between the turn's claim and its start.
    stack.execute_sql("UPDATE turns SET snapshot_digest = NULL, prompt = NULL, started_at = NULL")
    tool_gate.open()

    wait_until_ready(stack)
    stack.post(f"turns/{stack.wait_for_turn('uncertain')['id']}/resolve", happened=True)
    assert [step["state"] for step in stack.wait_for_turn()["steps"]] == ["done"] * 4
    assert (list_refunds(tools), len(model.requests)) == (["5", "7"], 2)


@pytest.mark.parametrize("witness", ["process", "redis"])
def test_a_standby_that_lacks_routed_events_holds_turns_until_recovery(
    stack, servers, model, tools, witness
):
    model.set_replies(build_refund)
    stack.configure()
    processes = spawn_processes(stack)
    standby = servers.start_standby(is_synchronous=False)
    standby.stop_replication()
    stack.send_message("lost", id="lost")
    stack.wait_for_turn()

    if witness == "redis":
        wait_for_mark_in_redis(stack)
        for process in processes:
            process.kill()
        servers.fail_over(standby)
        spawn_processes(stack)
    else:
        servers.kill_postgres()
        servers.kill_redis()
        servers.start_redis()  # empty, and no process copies its mark without a database
        standby.promote()
        servers.switch_primary(standby)

    wait_for_ingest(stack, "lost")
    wait_until_ready(stack)
    stack.send_message("new", customer="c2", id="new")
    resent_turn, _ = stack.wait_for_items("turns", 2, state="queued")
    time.sleep(HOLD_SECONDS)
    report = stack.get("recovery")
    assert report["restore"]["evidence"] == "log_went_backward"
    held_turns = [(turn["external_id"], turn["state"]) for turn in report["turns"]]
    assert held_turns == [("lost", "queued"), ("new", "queued")]
    assert list_refunds(tools) == ["lost"]
    assert len(stack.list_items("events", type="database.restored")) == 1

    stack.post(f"turns/{resent_turn['id']}/cancel")
    assert json.loads(stack.run_cli("recover", "--release", "--json").stdout)["is_released"]
    stack.wait_for_turn()
    assert list_refunds(tools) == ["lost", "new"]
    assert stack.get("recovery")["restore"] is None
