"""Each fault of PostgreSQL, Redis or the router is shown by its cause, in every interface."""

import signal

import httpx2
import psycopg
import pytest
import redis

from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import reserve_port, wait_until, wait_until_listening
from tests.harness.processes import Process
from tests.harness.stack import build_message
from tests.isolation.helpers import list_doctor_failures, read_gauge, wait_for_problem
from wakeline.core.database_faults import classify_database_error
from wakeline.models.health import probes

# PostgreSQL's own error when it cannot extend a table. A small row still fits into a page.
FILL_DISK = """
CREATE FUNCTION fail_to_extend() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    RAISE disk_full USING MESSAGE = 'could not extend file "base/5/1": No space left on device';
END $$;
CREATE TRIGGER disk_full BEFORE INSERT ON events FOR EACH ROW
WHEN (octet_length(NEW.raw) > 2000) EXECUTE FUNCTION fail_to_extend()
"""


def test_a_full_disk(stack):
    stack.configure()
    stack.start_receiver()
    assert stack.http.get("/readyz").json() == {"status": "ready"}
    stack.execute_sql(FILL_DISK)
    assert "No space left" in list_doctor_failures(stack)["disk full"]

    for response in (stack.post_webhook(build_message("x" * 5000)), stack.http.get("/readyz")):
        assert (response.status_code, "disk is full" in response.text) == (503, True)
    wait_for_problem(stack, "disk_full")
    assert "disk is full" in DashboardClient(stack).sign_in().read("/")
    assert "disk is full" in stack.run_cli("overview").stdout

    stack.execute_sql("DROP TRIGGER disk_full ON events")
    wait_until(lambda: stack.http.get("/readyz").is_success)


def test_schema_drift_that_stops_only_the_router(stack, monkeypatch):
    monkeypatch.setattr(probes, "ROUTER_STALL_SECONDS", 1)
    stack.start()
    stack.execute_sql("ALTER TABLE trigger_matches RENAME COLUMN noted_at TO other")
    stack.send_message()

    assert "trigger_matches.noted_at" in wait_for_problem(stack, "schema_drift")["detail"]
    assert (
        "route job fails: PostgreSQL's sch" in wait_for_problem(stack, "worker_failing")["detail"]
    )
    wait_for_problem(stack, "router_stalled")
    assert "trigger_matches.noted_at" in list_doctor_failures(stack)["schema"]
    ready = stack.http.get("/readyz")  # it still stores events, so it must keep its traffic
    assert (ready.status_code, "router_stalled" in ready.json()["problems"]) == (200, True)
    assert "noted_at" not in ready.text
    limited = stack.post("keys", name="one", scopes=["read"], sources=["shop"])["token"]
    assert "noted_at" not in stack.call_api("GET", "overview", limited).text

    stack.execute_sql("ALTER TABLE trigger_matches RENAME COLUMN other TO noted_at")
    stack.wait_for_turn()
    wait_until(lambda: stack.get("overview")["problems"] == [])


def test_schema_drift_that_breaks_the_overview(stack):
    stack.configure()
    stack.start_receiver()
    stack.execute_sql("ALTER TABLE metric_rollups RENAME TO other")
    response = stack.call_api("GET", "overview")
    assert (response.status_code, "wakeline migrate" in response.text) == (503, True)
    assert read_gauge(stack, "problem")["schema_drift"] == 1


@pytest.mark.parametrize(
    ("rule", "cause"), [("-blmove", "blmove"), ("-@write", "rpush"), ("off", "invalid username")]
)
def test_work_goes_on_without_a_usable_redis(stack, rule, cause):
    user, url = f"user{stack.options['port']}", stack.options["redis_url"]
    with redis.Redis.from_url(url) as client:
        client.execute_command("ACL", "SETUSER", user, "on", ">pw", "~*", "+@all", rule)
    stack.options["redis_url"] = url.replace("unix://", f"unix://{user}:pw@")
    stack.start()
    stack.send_message()

    stack.wait_for_turn()
    wait_for_problem(stack, "redis_unusable")
    assert cause in list_doctor_failures(stack)["redis"]
    assert "redis_unusable" in stack.http.get("/readyz").json()["problems"]


@pytest.mark.durable  # so that no other test's process uses this Redis
def test_work_goes_on_while_redis_is_full(stack):
    with redis.Redis.from_url(stack.options["redis_url"]) as client:
        client.config_set("maxmemory", 1)
        try:
            stack.start()
            stack.send_message()
            stack.wait_for_turn()
            assert "maxmemory" in list_doctor_failures(stack)["redis"]
        finally:
            client.config_set("maxmemory", 0)


def test_a_workers_health_port(stack):
    stack.configure()
    port, log = reserve_port(), stack.directory / "worker.log"
    worker = Process(["worker", "--health-port", str(port)], stack.build_environment(), log)
    try:
        wait_until_listening(port)
        with httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
            assert http.get("/readyz").json() == {"status": "ready"}
            stack.execute_sql("DROP INDEX conversations_due")
            wait_until(lambda: http.get("/readyz").status_code == 503)
            assert "schema" in http.get("/readyz").json()["detail"]
            assert http.get("/healthz").json() == {"status": "alive"}
        worker.signal(signal.SIGTERM)
        assert worker.wait() == 0
    finally:
        worker.kill()


def test_a_lock_timeout_is_not_reported_as_an_outage(stack):
    url = stack.options["database_url"]
    with psycopg.connect(url) as holder, psycopg.connect(url) as waiter:
        holder.execute("SELECT FROM log FOR UPDATE")
        waiter.execute("SET lock_timeout = 1")
        with pytest.raises(psycopg.OperationalError) as raised:
            waiter.execute("SELECT FROM log FOR UPDATE")
    assert "lock timeout" in classify_database_error(raised.value)
    assert "deadlock" in classify_database_error(psycopg.errors.DeadlockDetected())
