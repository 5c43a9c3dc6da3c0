"""A key's access to a source ends when the source is removed, even if its name is reused."""

import psycopg
import pytest
from alembic import command

from tests.access.conftest import create_token, list_items
from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import wait_until
from tests.harness.stack import build_message
from tests.outbox.client import Client
from tests.outbox.conftest import SOURCE, configure_stack, start_stack, wait_until_routed
from wakeline.models.db.migrations import build_alembic_config, create_engine, migrate_database


def remove_by_api(stack):
    stack.call_api("DELETE", "sources/shop").raise_for_status()


def remove_by_apply(stack):
    stack.apply({"sources": {"bank": SOURCE}})


@pytest.mark.parametrize("remove_shop", [remove_by_api, remove_by_apply])
def test_a_key_reads_nothing_of_a_new_source_with_the_same_name(stack, endpoint, remove_shop):
    start_stack(stack)
    token = create_token(stack, ["shop"])
    client, browser = Client(stack, token=token), DashboardClient(stack).sign_in(token)
    client.subscribe(endpoint.url)
    client.subscribe(endpoint.url, name="turn.completed")

    remove_shop(stack)
    assert stack.call_api("PUT", "sources/shop", token, json=SOURCE).status_code == 403
    new_token = create_token(stack, ["shop"], "new-tenant")
    configure_stack(stack)
    stack.send_message("private-text")
    wait_until_routed(stack)

    assert len(list_items(stack, new_token, "events")) == 1
    assert list_items(stack, token, "events") == list_items(stack, token, "sources") == []
    assert "private-text" not in "".join(browser.crawl_pages().values())
    assert client.assert_request_fails("events/poll", name="shop.received", cursor=None)
    listed = client.request("tools/call", name="list_events", arguments={})
    assert listed["structuredContent"]["events"] == []
    assert [item["state"] for item in stack.list_items("subscriptions")] == ["ended", "ended"]
    assert [post.json["type"] for post in endpoint.wait_for_posts(2)] == [
        "terminated",
        "terminated",
    ]
    assert stack.list_items("keys", name="tenant")[0]["sources"] == []
    assert ">None<" in DashboardClient(stack).sign_in().read("/keys?name=tenant")


def test_the_commands_show_that_a_key_has_no_source_left(stack, wakeline):
    configure_stack(stack)
    stack.start_receiver()
    create_token(stack, ["shop"])

    remove_by_api(stack)

    assert "(none)" in wakeline("keys", "list")
    assert "(none)" in wakeline("keys", "show", "tenant")


def test_a_key_keeps_its_other_sources(stack, endpoint):
    stack.start(sources={"bank": SOURCE})
    token = create_token(stack, ["shop", "bank"])
    Client(stack, token=token).subscribe(endpoint.url, name="turn.completed")

    stack.configure()
    stack.configure(
        sources={"bank": SOURCE}, triggers={"bank": {"source": "bank", "agent": "support"}}
    )
    stack.post_webhook(build_message(), source="bank").raise_for_status()
    stack.wait_for_turn()
    stack.send_message()

    wait_until(lambda: endpoint.posts)
    assert len(stack.list_items("deliveries")) == 1
    assert endpoint.posts[0].json["data"]["source"] == "shop"
    assert [turn["source"] for turn in list_items(stack, token, "turns")] == ["shop"]


def test_an_open_stream_ends_with_the_keys_access(stack):
    start_stack(stack)
    client = Client(stack, token=create_token(stack, ["shop"]))

    with client.open("events/stream", name="turn.completed", cursor=None) as messages:
        assert next(messages)["method"].endswith("active")
        remove_by_apply(stack)
        configure_stack(stack)
        stack.execute_sql(
            "INSERT INTO events (source, origin, external_id, type, raw) "
            "VALUES ('wakeline', 'shop', 'turn', 'turn.completed', '{}')"
        )
        stack.send_message()  # wakes the router
        assert next(messages)["method"].endswith("terminated")


# For each source: its history before the upgrade, oldest first, and whether the key keeps it.
HISTORIES = {
    "unchanged": ("add key event", True),
    "added-after-the-key": ("key add event", True),
    "not-added-yet": ("key", True),
    "removed": ("add key event remove", False),
    "removed-by-apply": ("apply key unapply", False),
    "reused": ("add key remove add event", False),
    "reused-by-apply": ("add key remove apply", False),
    "reused-after-apply": ("apply key event unapply add", False),
    "key-for-the-next-source": ("add event remove key", True),
    "key-for-the-new-source": ("add event remove key add event", True),
    "recreated-by-the-key": ("add key event remove add-by-key", True),
}
_INSERT_KEY = """
WITH key AS (
    INSERT INTO keys (name, hash, hint, scopes, sources)
    VALUES (%(name)s, convert_to(%(name)s, 'UTF8'), '', '{read}', ARRAY[%(name)s, 'other'])
    RETURNING id, sources
)
INSERT INTO subscriptions (
    handle, key_id, holder, dialect, name, arguments, source, visible, host, sealed,
    replay_after, replay_through, expires_at)
SELECT source || %(name)s, id, %(name)s, 'beta', '', '{}', source, visible, '', '', 0, 0, now()
FROM key, LATERAL (VALUES (%(name)s, NULL), ('wakeline', sources)) AS selection (source, visible)
"""
_INSERT_EVENT = "INSERT INTO events (source, external_id, type) VALUES (%(name)s, '', '')"
_INSERT_ACTION = """
INSERT INTO actions (actor, action, subject, source)
VALUES (%(actor)s, %(action)s, %(name)s, %(name)s)
"""
_WRITE_SOURCE = """
INSERT INTO config VALUES ('sources', %(name)s, %(sealed)s, 'file', 0)
ON CONFLICT (kind, name) DO UPDATE SET sealed = excluded.sealed
"""


def write_history(connection, name, steps):
    for step in steps.split():
        is_removal = step in ("remove", "unapply")
        params = {
            "name": name,
            "sealed": None if is_removal else b"sealed",
            "actor": f"key:{name}" if step == "add-by-key" else "admin",
            "action": "source.remove" if is_removal else "source.add",
        }
        statement = {"key": _INSERT_KEY, "event": _INSERT_EVENT}.get(step, _WRITE_SOURCE)
        connection.execute(statement, params)
        if step in ("add", "add-by-key", "remove"):
            connection.execute(_INSERT_ACTION, params)


def test_the_migration_applies_earlier_removals_to_keys_and_subscriptions(stack):
    url = stack.options["database_url"] = stack.servers.create_database("template0")
    with create_engine(url).begin() as connection:
        command.upgrade(build_alembic_config(connection), "0001")
    with psycopg.connect(url, autocommit=True) as connection:
        for name, (steps, _) in HISTORIES.items():
            write_history(connection, name, steps)

    migrate_database(url)

    for name, (_, keeps_source) in HISTORIES.items():
        expected_sources = [name, "other"] if keeps_source else ["other"]
        [key] = stack.execute_sql("SELECT sources FROM keys WHERE name = %(name)s", name=name)
        assert key["sources"] == expected_sources, name
        assert stack.execute_sql(
            "SELECT state, visible FROM subscriptions "
            "WHERE principal_name = %(name)s ORDER BY visible",
            name=name,
        ) == [
            {"state": "active", "visible": expected_sources},
            {"state": "active" if keeps_source else "ended", "visible": None},
        ], name
