"""Wrong credentials are throttled and logged, and do not lock operators out."""

import asyncio
import time
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import aiohttp
import pytest
from structlog.testing import capture_logs

from tests.dashboard.client import DashboardClient
from tests.dashboard.test_oauth import OAuthClient
from tests.dashboard.test_signin import create_link
from tests.harness import event_loop
from tests.harness.event_loop import wait_until
from tests.harness.stack import ADMIN_TOKEN
from tests.outbox.conftest import create_key
from wakeline.core.database import Database
from wakeline.core.errors import ValidationFailedError
from wakeline.models.auth import api_keys
from wakeline.receiver import auth_throttle
from wakeline.receiver.auth_throttle import ADDRESS_BURST, TOTAL_BURST, AuthThrottle
from wakeline.receiver.main import serve

LONG_ADMIN_TOKEN = "0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The throttle's clock, which advances only when a test sets `now`."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(auth_throttle, "monotonic", lambda: clock.now)
    return clock


def exhaust_throttle(stack):
    statuses = [
        stack.call_api("GET", "events", f"guess-{n}").status_code for n in range(ADDRESS_BURST + 1)
    ]
    assert statuses == [401] * ADDRESS_BURST + [429]


def send_concurrently(stack, tokens):
    """Send one API request for each of `tokens`, and return the count of each status."""

    async def send_requests():
        async with aiohttp.ClientSession(stack.url) as session:

            async def get_status(token):
                headers = {"authorization": f"Bearer {token}"}
                async with session.get("/api/v1/agents", headers=headers) as response:
                    return response.status

            return Counter(await asyncio.gather(*map(get_status, tokens)))

    return event_loop.run_coroutine(send_requests())


def test_every_path_that_checks_a_credential_is_throttled_and_logged(stack, clock):
    stack.start_receiver()

    def request(method, path, header="authorization", prefix="Bearer "):
        return lambda token: stack.http.request(method, path, headers={header: prefix + token})

    cookie = ("cookie", f"wakeline-{stack.options['port']}-pass=")
    for send, rejection_status in (
        (request("GET", "/api/v1/events"), 401),
        (request("GET", "/metrics"), 401),
        (request("POST", "/mcp"), 401),
        (request("GET", "/consent?request=x", *cookie), 303),
        (request("POST", "/consent/allow", *cookie), 401),
        (lambda token: stack.http.post("/signin", data={"token": token}), 401),
        (lambda token: stack.http.get(f"/signin/{token}"), 401),
    ):
        clock.now += 3600
        with capture_logs() as logs:
            *rejected, throttled = [send(f"wo_guess{n}") for n in range(ADDRESS_BURST + 1)]
        assert {response.status_code for response in rejected} == {rejection_status}
        assert (throttled.status_code, throttled.headers["retry-after"]) == (429, "6")
        assert "too many wrong credentials" in throttled.text
        assert "authentication failed" in [entry["event"] for entry in logs]
        assert "guess" not in str(logs)
    for path in ("/token", "/revoke"):
        response = stack.http.post(path, data={"client_id": "unknown", "token": "x"})
        assert (response.status_code, response.headers["retry-after"]) == (429, "6")


def test_the_log_is_rate_limited_and_counts_every_failure(stack, clock):
    stack.start_receiver()
    with capture_logs() as logs:

        def list_warnings():
            return [entry for entry in logs if entry["event"] == "authentication failed"]

        statuses = send_concurrently(stack, [f"wk_guess{n}" for n in range(60)])
        assert statuses == {401: ADDRESS_BURST, 429: 60 - ADDRESS_BURST}
        assert len(list_warnings()) == 1
        clock.now += auth_throttle.LOG_INTERVAL_SECONDS
        wait_until(lambda: len(list_warnings()) == 2)
    counts = [(entry["failure_count"], entry["throttled_count"]) for entry in list_warnings()]
    assert counts == [(1, 0), (59, 60 - ADDRESS_BURST)]
    assert list_warnings()[1]["last_address"] == "127.0.0.1"


def test_a_short_admin_token_is_not_compared_while_throttled(stack, clock):
    stack.start_receiver()
    admin, key = DashboardClient(stack).sign_in(), create_key(stack, scopes="read")
    exhaust_throttle(stack)

    correct, wrong = (stack.call_api("GET", "events", token) for token in (ADMIN_TOKEN, "wrong"))
    assert (correct.status_code, correct.text) == (429, wrong.text)
    assert stack.http.post("/signin", data={"token": ADMIN_TOKEN}).status_code == 429
    assert stack.call_api("GET", "events", key["token"]).status_code == 200
    assert "Inbox" in admin.read("/inbox")
    assert stack.http.get(create_link(stack)).status_code == 303

    clock.now += int(correct.headers["retry-after"])
    assert stack.call_api("GET", "events").status_code == 200


def test_unguessable_credentials_work_while_throttled_until_they_are_revoked(stack):
    stack.start_receiver(admin_token=LONG_ADMIN_TOKEN)
    exhaust_throttle(stack)

    admin = DashboardClient(stack).sign_in(LONG_ADMIN_TOKEN)
    fields = {"name": "new", "scopes": ["read"]}
    key = stack.call_api("POST", "keys", LONG_ADMIN_TOKEN, json=fields).json()
    oauth_client = OAuthClient(stack, admin)
    grant = oauth_client.refresh(oauth_client.exchange_code(oauth_client.submit_consent()["code"]))

    def send_ping(token):
        ping = {"jsonrpc": "2.0", "id": 1, "method": "ping"}
        return stack.http.post("/mcp", json=ping, headers={"authorization": f"Bearer {token}"})

    tokens = (key["token"], grant["access_token"])
    assert [send_ping(token).status_code for token in tokens] == [200, 200]
    for item in stack.call_api("GET", "keys", LONG_ADMIN_TOKEN).json()["items"]:
        stack.call_api("DELETE", f"keys/{item['id']}", LONG_ADMIN_TOKEN).raise_for_status()
    assert [send_ping(token).status_code for token in tokens] == [429, 429]
    assert oauth_client.refresh(grant)["error"] == "invalid_grant"


def test_throttled_guesses_share_rate_limited_queries(stack, monkeypatch):
    stack.start_receiver()
    key = create_key(stack, scopes="read")
    exhaust_throttle(stack)
    looked_up_tokens, index_queries = [], []
    authenticate_key, query_column = api_keys.authenticate_key, Database.column

    def record_lookup(db, token):
        looked_up_tokens.append(token)
        return authenticate_key(db, token)

    def record_query(db, query, **params):
        if "SELECT hash FROM keys" in str(query):
            index_queries.append(query)
        return query_column(db, query, **params)

    monkeypatch.setattr(api_keys, "authenticate_key", record_lookup)
    monkeypatch.setattr(Database, "column", record_query)
    started_at = time.monotonic()

    statuses = send_concurrently(stack, [*(f"wk_{n:048}" for n in range(300)), key["token"]])

    assert statuses == {429: 300, 200: 1}
    assert looked_up_tokens == [key["token"]]
    assert 1 <= len(index_queries) <= 2 + 20 * (time.monotonic() - started_at)


def test_a_client_with_an_outdated_token_is_throttled_later_than_one_that_guesses():
    throttle = AuthThrottle()
    waits = [throttle.record_failure("192.0.2.1", "token", "outdated") for _ in range(100)]
    assert not any(waits[:80])
    assert all(waits[85:])


def test_one_network_cannot_throttle_another(clock):
    throttle = AuthThrottle()
    for n in range(5000):
        clock.now += 0.1
        throttle.record_failure(f"2001:db8::{n:x}", "token", str(n))
        throttle.record_failure("::ffff:192.0.2.1", "token", str(n))
    assert throttle.get_retry_seconds("2001:db8::ffff") > 0
    assert throttle.get_retry_seconds("192.0.2.1") > 0
    assert throttle.get_retry_seconds("2001:db8:0:1::1") == 0
    assert throttle.get_retry_seconds("::ffff:192.0.2.2") == 0


def test_guesses_and_memory_are_bounded_for_any_number_of_addresses(clock, monkeypatch):
    monkeypatch.setattr(auth_throttle, "LOG_INTERVAL_SECONDS", 3600)
    throttle, guess_count = AuthThrottle(), 0
    with capture_logs():
        throttle.record_failure("192.0.2.1", "token", "")
    tracemalloc.start()
    try:
        for n in range(12_000):
            clock.now += 0.25
            guess_count += not throttle.record_failure(f"10.0.{n >> 8}.{n & 255}", "token", str(n))
        snapshot = tracemalloc.take_snapshot()
    finally:
        tracemalloc.stop()
    traces = snapshot.filter_traces([tracemalloc.Filter(True, auth_throttle.__file__)]).traces
    assert guess_count <= TOTAL_BURST + clock.now * auth_throttle.TOTAL_FAILURES_PER_SECOND
    assert sum(trace.size for trace in traces) < 50_000


def test_an_admin_token_under_8_characters_is_refused_at_startup(stack):
    with pytest.raises(ValidationFailedError, match="at least 8 characters"):
        event_loop.run_coroutine(serve(stack.build_settings(admin_token="a"), asyncio.Event()))
    stack.start_receiver(admin_token="8--chars")
    (stack.directory / "wakeline.toml").write_text("")
    result = stack.run_cli("run", env={"WAKELINE_ADMIN_TOKEN": "7-chars"})
    assert result.returncode == 1
    assert "at least 8 characters" in result.stderr
    assert "openssl rand -hex 24" in result.stderr
    assert "7-chars" not in result.stderr
