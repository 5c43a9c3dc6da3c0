"""A source-limited key can read only the destinations and subscriptions of its sources."""

from aiohttp import web

from tests.access.conftest import create_token, dump_readable_data, list_items
from tests.dashboard.client import DashboardClient
from tests.harness.stack import SECRET
from tests.outbox.client import Client
from tests.outbox.conftest import build_destination, configure_stack, start_stack, wait_until_routed


def start_with_failed_deliveries(stack, endpoint):
    """Return the failed deliveries to `tenant-app` and to `admin-audit`, in that order."""
    endpoint.respond = lambda post: web.Response(status=410, text=f"response of {post.path}")
    audit = build_destination(
        f"{endpoint.url}/admin-audit", source="wakeline", types="turn.completed"
    )
    stack.start(destinations={"tenant-app": build_destination(endpoint.url), "admin-audit": audit})
    stack.send_message()
    stack.wait_for_items("events", 2, type="delivery.failed")
    wait_until_routed(stack)
    return [stack.list_items("deliveries", destination=n)[0] for n in ("tenant-app", "admin-audit")]


def test_deliveries_to_the_admins_destination_are_hidden(stack, endpoint):
    tenant_delivery, admin_delivery = start_with_failed_deliveries(stack, endpoint)
    token = create_token(stack, ["shop"])

    assert list_items(stack, token, "deliveries") == [tenant_delivery]
    assert list_items(stack, token, "deliveries", destination="admin-audit") == []
    assert list_items(stack, token, "deliveries", event_id=admin_delivery["event_id"]) == []
    assert stack.call_api("GET", f"deliveries/{admin_delivery['id']}", token).status_code == 404
    assert stack.call_api("GET", "overview", token).json()["attention"]["failed_deliveries"] == 1
    assert "admin-audit" not in dump_readable_data(stack, token)
    assert "admin-audit" not in "".join(
        DashboardClient(stack).sign_in(token).crawl_pages().values()
    )


def test_a_key_cannot_send_to_the_admins_destination(stack, endpoint):
    tenant_delivery, admin_delivery = start_with_failed_deliveries(stack, endpoint)
    token = create_token(stack, ["shop"])

    retry_response = stack.call_api("POST", f"deliveries/{admin_delivery['id']}/retry", token)
    assert retry_response.status_code == 404
    route_response = stack.call_api("POST", f"events/{admin_delivery['event_id']}/route", token)
    assert route_response.status_code == 403
    retried = stack.call_api("POST", "deliveries/retry", token, json={}).json()
    assert (retried["ids"], retried["skipped"]) == ([tenant_delivery["id"]], [])


def test_erasure_names_only_the_destinations_visible_to_the_key(stack, endpoint):
    start_with_failed_deliveries(stack, endpoint)
    token = create_token(stack, ["shop"])

    erased = stack.call_api(
        "POST", "conversations/erase", token, json={"source": "shop", "key": "c1"}
    )

    assert erased.json()["delivered_to"] == ["tenant-app"]
    assert stack.list_items("deliveries") == []


def test_a_delivery_is_not_retried_after_its_destination_moves_to_another_source(stack, endpoint):
    endpoint.set_responses(410)
    start_stack(stack, app=build_destination(endpoint.url))
    stack.send_message()
    [delivery] = stack.wait_for_items("deliveries", state="failed")
    configure_stack(stack, app=build_destination(endpoint.url, source="bank"))

    token = create_token(stack, ["shop"])
    response = stack.call_api("POST", f"deliveries/{delivery['id']}/retry", token)

    assert (response.status_code, "another source" in response.text) == (409, True)


def test_a_subscription_is_visible_only_to_a_key_with_all_of_its_sources(stack, endpoint):
    stack.start(sources={"bank": {"provider": "standard", "secret": SECRET}})
    shop_token = create_token(stack, ["shop", "wakeline"], "shop")
    both_token = create_token(stack, ["shop", "bank"], "both")
    shop_handle, both_handle, _ = (
        client.subscribe(endpoint.url, name="turn.completed")["id"]
        for client in (
            Client(stack, token=create_token(stack, ["shop"], "subscriber")),
            Client(stack, token=both_token),
            Client(stack),
        )
    )
    stack.send_message()
    stack.wait_for_items("deliveries", 3, state="delivered")

    for token, expected in [(shop_token, {shop_handle}), (both_token, {shop_handle, both_handle})]:
        subscriptions = list_items(stack, token, "subscriptions")
        assert {subscription["handle"] for subscription in subscriptions} == expected
        assert {delivery["destination"] for delivery in list_items(stack, token, "deliveries")} == {
            subscription["destination"] for subscription in subscriptions
        }
