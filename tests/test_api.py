"""Behaviour that all routes of the admin API share."""

import itertools
import re
import uuid

import pytest

from tests.harness.stack import build_message
from tests.outbox.conftest import endpoint
from wakeline.receiver import auth_throttle

__all__ = ["endpoint"]


@pytest.fixture
def api(stack):
    stack.configure()
    stack.start_receiver()
    return stack


def iter_routes(api):
    for path, methods in api.get("openapi.json")["paths"].items():
        if path.startswith("/api/v1/"):
            yield from ((method, path.removeprefix("/api/v1/")) for method in methods)


def test_every_route_needs_credentials(api, monkeypatch):
    monkeypatch.setattr(auth_throttle, "REPEAT_WEIGHT", 0)  # so that no route responds 429
    for method, path in iter_routes(api):
        path = re.sub(r"{\w+}", str(uuid.uuid4()), path)
        assert api.http.request(method, f"/api/v1/{path}").status_code == 401, path
        assert api.call_api(method, path, token="wrong").status_code == 401, path


def test_malformed_names_and_bodies_get_a_problem_document_and_never_a_500(api):
    names = [str(uuid.UUID(int=0)), "%00", "%ED%A0%BD", "x" * 3000]
    bodies = [b"", b"{", b"\xff", b"[]", b'{"reason": "\\ud83d", "\\u0000": 1}']
    for method, path in iter_routes(api):
        for name, body in itertools.product(
            names if "{" in path else [""], bodies if method in ("post", "put") else [b""]
        ):
            response = api.http.request(
                method,
                f"/api/v1/{re.sub(r'{[a-z_]+}', name, path)}",
                content=body,
                headers={
                    "authorization": f"Bearer {api.options['admin_token']}",
                    "content-type": "application/json",
                },
            )
            assert response.status_code < 500, (method, path, body)
            if response.is_error:
                assert response.headers["content-type"] == "application/problem+json"
                assert response.json()["detail"]


def test_pagination_returns_each_item_once(api):
    for index in range(7):
        api.send_message(id=f"m{index}")
    external_ids, cursor = [], {}
    while cursor is not None:
        page = api.get("events", limit=3, **cursor)
        external_ids += [event["external_id"] for event in page["items"]]
        cursor = page["next"] and {"cursor": page["next"]}
    assert external_ids == [f"m{index}" for index in reversed(range(7))]


def test_filters_match_sanitized_and_hashed_keys(api):
    keys = ["plain", "nul\x00", "nul\ufffd", "x" * 300, "x" * 301]
    for index, key in enumerate(keys):
        api.post_webhook(build_message(customer=key), f"m{index}")
    for index, key in enumerate(keys):
        assert [e["external_id"] for e in api.list_items("events", conversation=key)] == [
            f"m{index}"
        ]


def test_filters_by_time(api):
    api.send_message()
    assert (
        len(api.list_items("events", since="0001-01-02T00:00:00Z", until="9999-01-01T00:00:00Z"))
        == 1
    )
    assert api.list_items("events", until="2020-01-01T00:00:00Z") == []
    assert len(api.get("events?since=2020-01-01T00:00:00+02:00")["items"]) == 1


def test_an_invalid_filter_is_rejected_by_name(api):
    for query in ("limit=1001", "limit=0", "cursor=x", "state=x", "sorce=shop", "since=20270131"):
        response = api.call_api("GET", f"events?{query}")
        assert response.status_code == 422
        assert query.partition("=")[0] in response.json()["detail"]
    assert api.call_api("POST", "turns/retry", json={"since": 2027}).status_code == 422


def test_a_write_is_rejected_if_part_of_the_request_would_be_ignored(api):
    for path in ("turns/retry?dry_run=true", "sources/shop/rotate?overlap=0s"):
        assert "takes no query" in api.call_api("POST", path, json={}).json()["detail"]
    for path in ("turns/{}/cancel", "conversations/{}/erase"):
        response = api.call_api("POST", path.format(uuid.uuid4()), json={"dry_run": True})
        assert (response.status_code, "dry_run" in response.text) == (422, True)
    assert api.list_items("actions") == []


def test_a_password_in_a_url_is_kept_and_never_shown_or_sent_to_another_host(api, endpoint):
    def put_destination(url):
        return api.call_api("PUT", "destinations/app", json={"url": url, "source": "shop"})

    host = endpoint.url.removeprefix("http://")
    assert put_destination(f"http://hunter2@{host}/in").json()["url"] == f"http://***@{host}/in"
    assert (
        put_destination(f"http://me:hunter2@{host}/in").json()["url"] == f"http://me:***@{host}/in"
    )
    assert put_destination(f"http://me:***@{host}/moved").is_success
    for other_url in ("http://me:***@other.example/in", f"http://you:***@{host}/in"):
        assert "give it again" in put_destination(other_url).json()["detail"]
    api.call_api("PATCH", "sources/shop", json={"url": "https://me:hunter2@a.example/a@b"})
    assert api.get("sources/shop")["url"] == "https://me:***@a.example/a@b"
    assert "hunter2" not in str([api.get("destinations"), api.get("sources")])

    api.start_worker(trusted_hosts="127.0.0.1")
    api.send_message()
    api.wait_for_items("deliveries", state="delivered")
    [post] = endpoint.posts
    assert post.headers["authorization"] == "Basic bWU6aHVudGVyMg=="
