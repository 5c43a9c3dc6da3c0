"""Webhook subscriptions: callback verification, expiry, cursors and termination."""

from datetime import UTC, datetime, timedelta

import pytest
from aiohttp import web

from tests.harness.event_loop import reserve_port, wait_until
from tests.outbox.client import Client, build_callback, get_cursor_position, get_texts
from tests.outbox.conftest import (
    SOURCE,
    create_key,
    insert_events,
    wait_for_row_count,
    wait_until_routed,
)
from tests.outbox.endpoint import OTHER_SECRET, SECRET, block_forever
from wakeline.models.operations import callback_verification, subscriptions
from wakeline.models.subscriptions import lifecycle

ERROR_CODES = {  # not found, forbidden, exhausted, unsupported, callback failed
    "beta": (-32023, -32024, -32025, -32026, -32027),
    "draft": (-32011, -32012, -32013, -32014, -32015),
}


def get_remaining_ttl(result):
    return datetime.fromisoformat(result["refreshBefore"]) - datetime.now(UTC)


def test_a_draft_client_of_the_2025_protocol_receives_its_events(stack, client, endpoint):
    chatgpt = Client(stack, "draft", create_key(stack)["token"], version="2025-11-25")
    client_info = {"capabilities": {}, "clientInfo": {"name": "draft", "version": "1"}}
    initialize_result = chatgpt.request("initialize", protocolVersion="2025-11-25", **client_info)
    assert initialize_result["capabilities"]["events"] == {}
    filters = {"arguments": {"type": "message.*", "conversation": "c1"}}

    created = chatgpt.subscribe(f"{endpoint.url}/secret-path", **filters)
    stack.send_message("other chat", customer="c2")
    stack.send_message("other type", type="order.paid")
    stack.send_message("echo")
    stack.send_message("mine", id="m1")

    [challenge], [post] = endpoint.challenges, endpoint.wait_for_posts(1)
    for request in (challenge, post):
        assert request.is_signed_by(SECRET)
        assert request.headers["x-mcp-subscription-id"] == created["id"]
    event = stack.list_items("events")[-1]
    body = stack.get(f"events/{event['id']}")["body"]
    assert post.json == {
        "eventId": event["id"],
        "name": "shop.received",
        "timestamp": event["received_at"],
        "data": {"id": "m1", "type": "message.received", "conversation": "c1", "body": body},
        "cursor": f"4-{event['id'].replace('-', '')}",
    }
    assert post.id == event["id"]
    stored = str(
        [stack.list_items("subscriptions"), stack.execute_sql("SELECT * FROM subscriptions")]
    )
    assert "secret-path" not in stored
    assert SECRET not in stored

    for _ in range(2):
        assert (
            chatgpt.request(
                "events/unsubscribe", **build_callback(f"{endpoint.url}/secret-path", **filters)
            )
            == {}
        )
    stack.send_message("too late")
    wait_until_routed(stack)
    assert len(stack.list_items("deliveries")) == 1
    assert stack.list_items("subscriptions")[0]["reason"] == "The client unsubscribed."


def test_renewing_keeps_the_id_and_a_new_secret_is_verified_and_overlaps(stack, client, endpoint):
    created = client.subscribe(endpoint.url, ttlMs=599_999.5)
    assert timedelta(minutes=9) < get_remaining_ttl(created) <= timedelta(minutes=10)
    for ttl_ms, min_seconds, max_seconds in [
        (0.5, 0, 5),
        (None, 86000, 86400),
        (10**30, 86000, 86400),
    ]:
        renewed = client.subscribe(endpoint.url, ttlMs=ttl_ms, arguments={})
        assert min_seconds < get_remaining_ttl(renewed).total_seconds() <= max_seconds
    assert (renewed["id"], len(endpoint.challenges)) == (created["id"], 1)
    assert renewed["deliveryStatus"] == {"active": True, "lastDeliveryAt": None, "lastError": None}

    client.subscribe(endpoint.url, name="bank.received")  # the URL and secret are verified
    for _ in range(2):
        client.subscribe(endpoint.url, OTHER_SECRET)
    stack.send_message()

    [post] = endpoint.wait_for_posts(1)
    assert [challenge.is_signed_by(OTHER_SECRET) for challenge in endpoint.challenges] == [0, 1]
    assert post.is_signed_by(SECRET)
    assert post.is_signed_by(OTHER_SECRET)
    assert post.json["eventId"].replace("-", "") not in post.id.replace("-", "")
    assert (
        Client(stack, token=create_key(stack)["token"]).subscribe(endpoint.url)["id"]
        != created["id"]
    )


def test_the_cursor_stays_before_a_pending_delivery_and_a_lapse_loses_none(stack, client, endpoint):
    statuses = {"stuck": 503, "gone": 410, "large": 413}
    endpoint.respond = lambda post: statuses.get(get_texts([post.json])[0], 200)
    client.subscribe(endpoint.url)
    for count, text in enumerate(["first", "gone", "large", "stuck", "after"], start=1):
        stack.send_message(text)
        wait_for_row_count(stack, "deliveries WHERE retry_index > 0", count)
        wait_until_routed(stack)

    # Positions 3 and 5 are the `delivery.failed` events of the two non-retryable rejections.
    cursors = {get_texts([post.json])[0]: get_cursor_position(post.json) for post in endpoint.posts}
    assert cursors == {"first": 1, "gone": 2, "large": 4, "stuck": 6, "after": 5}
    renewed = client.subscribe(endpoint.url, cursor="0")  # a renewal ignores `cursor`
    assert (get_cursor_position(renewed), len(stack.list_items("deliveries"))) == (5, 5)
    assert renewed["deliveryStatus"]["lastDeliveryAt"]

    stack.execute_sql("UPDATE subscriptions SET expires_at = now()")
    stack.execute_sql("UPDATE deliveries SET due_at = now() WHERE state = 'pending'")
    stack.send_message("missed")
    stack.wait_for_items("deliveries", 3, state="failed")
    assert "did not renew" in stack.list_items("subscriptions", state="lapsed")[0]["reason"]
    statuses.clear()
    endpoint.posts.clear()

    resubscribed = client.subscribe(endpoint.url, cursor=renewed["cursor"])

    assert (resubscribed["id"], get_cursor_position(resubscribed), resubscribed["truncated"]) == (
        renewed["id"],
        5,
        False,
    )
    assert sorted(get_texts(post.json for post in endpoint.wait_for_posts(3))) == [
        "after",
        "missed",
        "stuck",
    ]


def test_a_long_replay_joins_the_live_events_with_none_missing(
    stack, client, endpoint, monkeypatch
):
    monkeypatch.setattr(lifecycle, "REPLAY_PAGE_POSITIONS", 100)
    insert_events(stack, 30)
    insert_events(stack, 250, source="bank")
    insert_events(stack, 300)
    wait_until_routed(stack)
    client.subscribe(endpoint.url, cursor="10")
    insert_events(stack, 50)

    posts = endpoint.wait_for_posts(370)

    positions = {
        str(r["id"]): r["position"] for r in stack.execute_sql("SELECT id, position FROM events")
    }
    undelivered = {positions[post.json["eventId"]] for post in posts}
    assert len(undelivered) == 370
    for post in posts:
        undelivered.remove(positions[post.json["eventId"]])
        assert all(get_cursor_position(post.json) < later for later in undelivered)
    wait_until(lambda: get_cursor_position(client.subscribe(endpoint.url)) == 630)


def test_a_replay_is_delivered_before_live_events(stack, client, endpoint, monkeypatch):
    monkeypatch.setattr(lifecycle, "REPLAY_PAGE_POSITIONS", 10)
    insert_events(stack, 100, source="bank")
    stack.send_message("missed")
    wait_until_routed(stack)
    stack.execute_sql(
        "ALTER TABLE delivery_queues ALTER backoff_until SET DEFAULT now() + interval '1h'"
    )
    client.subscribe(endpoint.url, cursor="0")
    insert_events(stack, 40)
    wait_until_routed(stack)

    stack.execute_sql("UPDATE delivery_queues SET backoff_until = NULL")

    wait_for_row_count(stack, "deliveries WHERE state = 'delivered'", 41)
    first, *_ = stack.execute_sql(
        "SELECT position FROM deliveries ORDER BY attempts -> 0 -> 'at', position"
    )
    assert first["position"] == 101


def test_pruning_is_reported_as_truncated_at_the_start_and_as_a_gap_later(stack, client, endpoint):
    insert_events(stack, 6)
    wait_until_routed(stack)
    stack.execute_sql("DELETE FROM events WHERE position <= 2; UPDATE log SET pruned_through = 2")
    stack.execute_sql(
        "ALTER TABLE delivery_queues ALTER backoff_until SET DEFAULT now() + interval '1h'"
    )

    created = client.subscribe(endpoint.url, cursor="1")
    assert (get_cursor_position(created), created["truncated"]) == (2, True)
    stack.execute_sql("DELETE FROM events WHERE position <= 5; UPDATE log SET pruned_through = 5")
    stack.execute_sql("UPDATE delivery_queues SET backoff_until = NULL")

    event, gap = sorted(endpoint.wait_for_posts(2), key=lambda post: "type" in post.json)
    assert (gap.json["type"], get_cursor_position(gap.json), gap.id[:8]) == ("gap", 5, "msg_gap_")
    assert (event.json["data"]["id"], get_cursor_position(event.json)) == ("6", 4)
    [listed] = stack.list_items("deliveries", type="gap", source="shop")
    assert listed["event_id"] is None


def test_an_oversized_event_is_delivered_without_its_body(stack, client, endpoint):
    client.subscribe(endpoint.url)
    stack.send_message("é" * 130_000)
    endpoint.wait_for_posts(1)
    stack.send_message("é" * 131_100, id="huge")

    complete, truncated = endpoint.wait_for_posts(2)

    assert (get_texts([complete.json]), len(complete.raw) <= 256 * 1024) == (["é" * 130_000], True)
    metadata = {"id": "huge", "type": "message.received", "conversation": "c1"}
    assert truncated.json["data"] == metadata | {"body": None, "body_truncated": True}


def test_a_client_is_notified_when_the_server_ends_its_subscription(
    stack, client_without_worker, endpoint
):
    key = create_key(stack)
    revoked = Client(stack, "draft", key["token"]).subscribe(endpoint.url)["id"]
    ended = client_without_worker.subscribe(endpoint.url)["id"]
    orphaned = client_without_worker.subscribe(endpoint.url, name="bank.received")["id"]

    stack.call_api("DELETE", f"keys/{key['id']}")
    [listed] = stack.list_items("subscriptions", handle=ended)
    assert stack.call_api("DELETE", f"subscriptions/{listed['id']}").json()["state"] == "ended"
    stack.apply({"sources": {"shop": SOURCE}})
    stack.send_message()
    stack.start_worker()  # it runs maintenance at startup

    notices = {
        post.headers["x-mcp-subscription-id"]: post.json for post in endpoint.wait_for_posts(3)
    }
    assert {body["type"] for body in notices.values()} == {"terminated"}
    codes = {handle: body["error"]["code"] for handle, body in notices.items()}
    assert codes == {revoked: -32012, ended: -32024, orphaned: -32023}
    assert [d["type"] for d in stack.wait_for_items("deliveries", 3, state="delivered")] == [
        "terminated"
    ] * 3


def test_replacing_the_admin_token_ends_its_subscriptions(stack, client, endpoint):
    former_handle = client.subscribe(endpoint.url)["id"]
    Client(stack, token=create_key(stack)["token"]).subscribe(endpoint.url)
    stack.start_receiver(port=reserve_port())
    assert len(stack.list_items("subscriptions", state="active")) == 2

    stack.start_receiver(port=reserve_port(), admin_token="another-token")

    [post] = endpoint.wait_for_posts(1)
    assert (post.headers["x-mcp-subscription-id"], post.json["type"]) == (
        former_handle,
        "terminated",
    )
    assert "admin token" in post.json["error"]["message"]
    assert [s["holder"] for s in stack.list_items("subscriptions", state="active")] == [
        "key:client"
    ]


def test_a_failing_callback_is_reported_and_a_new_secret_retries_its_deliveries(
    stack, client, endpoint
):
    endpoint.respond = lambda post: web.Response(status=503, headers={"retry-after": "500"})
    client.subscribe(endpoint.url)
    stack.send_message()
    wait_for_row_count(stack, "delivery_queues WHERE backoff_until > now()")

    status = client.subscribe(endpoint.url)["deliveryStatus"]
    assert (status["lastError"], status["throttled"]) == ("http_5xx", True)
    assert status["failedSince"]
    assert 400_000 < status["retryAfterMs"] <= 500_000
    stack.execute_sql("UPDATE delivery_queues SET failures = 5")
    assert "throttled" not in client.subscribe(endpoint.url)["deliveryStatus"]

    endpoint.set_responses(200)
    client.subscribe(endpoint.url, OTHER_SECRET)
    assert len({post.id for post in endpoint.wait_for_posts(2)}) == 1


@pytest.mark.parametrize("dialect", ERROR_CODES)
def test_each_error_has_its_dialects_code(
    stack, client_without_worker, endpoint, dialect, monkeypatch
):
    not_found, forbidden, exhausted, unsupported, callback_failed = ERROR_CODES[dialect]
    client_without_worker.dialect, url = dialect, endpoint.url

    def assert_subscribe_fails(url=url, client=client_without_worker, **params):
        error = client.assert_request_fails("events/subscribe", **build_callback(url, **params))
        return error.code, error.data

    assert assert_subscribe_fails(name="nothing.received") == (not_found, {"kind": "event"})
    reader = Client(stack, dialect, create_key(stack, scopes="read")["token"])
    assert assert_subscribe_fails(client=reader) == (forbidden, {"required": "subscribe"})
    assert assert_subscribe_fails(mode="poll") == (
        unsupported,
        {"feature": "deliveryMode", "value": "poll"},
    )
    for invalid_params in [
        {"secret": "whsec_c2hvcnQ="},
        {"secret": SECRET.removeprefix("whsec_")},
        {"url": "ftp://127.0.0.1/"},
        {"url": f"http://[::ffff:127.0.0.1]:{endpoint.port}/"},
        {"arguments": {"typo": "x"}},
        {"arguments": {"type": 1}},
        {"cursor": "yesterday"},
    ]:
        assert assert_subscribe_fails(**invalid_params)[0] == -32602, invalid_params
    assert endpoint.challenges == []

    for response, reason in [
        (200, "challenge_failed"),
        (web.json_response({"challenge": "another"}), "challenge_failed"),
        (404, "http_4xx"),
        (500, "http_5xx"),
    ]:
        endpoint.respond_to_challenge = lambda post, response=response: response
        assert assert_subscribe_fails() == (callback_failed, {"reason": reason})
    endpoint.respond_to_challenge = lambda post: block_forever
    with monkeypatch.context() as patch:
        patch.setattr(callback_verification, "CHALLENGE_TIMEOUT_SECONDS", 0.05)
        assert assert_subscribe_fails()[1] == {"reason": "timeout"}
    assert assert_subscribe_fails(url.replace("http", "https"))[1] == {"reason": "tls_error"}
    assert stack.list_items("subscriptions") == []

    endpoint.respond_to_challenge = lambda post: web.json_response(post.json)
    stack.execute_sql("UPDATE challenges SET count = 60")
    code, data = assert_subscribe_fails()
    assert (code, data["limit"]) == (exhausted, "verification" if dialect == "beta" else "rate")
    stack.execute_sql("UPDATE challenges SET resets_at = now()")
    monkeypatch.setattr(subscriptions, "MAX_SUBSCRIPTIONS_PER_KEY", 1)
    for _ in range(2):
        client_without_worker.subscribe(url)
    assert assert_subscribe_fails(f"{url}/more") == (
        exhausted,
        {"limit": "subscriptions", "max": 1},
    )
    if dialect == "beta":
        missing = client_without_worker.assert_request_fails(
            "events/unsubscribe", **build_callback(f"{url}/more")
        )
        assert (missing.code, missing.data) == (not_found, {"kind": "subscription"})


def test_a_key_that_is_revoked_during_the_challenge_gets_no_subscription(
    stack, client_without_worker, endpoint
):
    key = create_key(stack, dialect="beta")

    def revoke_key_and_echo(post):
        stack.execute_sql("UPDATE keys SET revoked_at = now()")
        return web.json_response(post.json)

    endpoint.respond_to_challenge = revoke_key_and_echo
    undeclared_client = Client(stack, "draft", key["token"], version="2025-11-25")
    assert (
        undeclared_client.assert_request_fails(
            "events/subscribe", **build_callback(endpoint.url)
        ).code
        == -32024
    )
    assert stack.list_items("subscriptions") == []
