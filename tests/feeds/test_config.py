"""Feeds in the config and the API, and their leases."""

from datetime import timedelta

import httpx2
import pytest

from tests.feeds.helpers import list_feeds
from tests.harness import event_loop
from tests.harness.event_loop import wait_until
from tests.harness.stack import SECRET
from wakeline.core.database import Database
from wakeline.core.errors import ValidationFailedError
from wakeline.core.leases import LeaseLostError
from wakeline.models.events.parsing import parse_feed_item
from wakeline.models.events.sample_requests import build_signed_request
from wakeline.models.feeds import checkpoints, leases
from wakeline.models.feeds.checkpoints import Checkpoint
from wakeline.models.feeds.desired_state import restart_feeds
from wakeline.models.restores.detection import LogMark
from wakeline.models.spec.config import Config, validate_spec
from wakeline.models.spec.source import Source
from wakeline.worker.feeds.pool import FeedPool

INBOX = {"provider": "mcp-events", "server": "crm", "subscribe": [{"event": "a"}]}


@pytest.mark.parametrize(
    ("fields", "remedy"),
    [
        ({"server": None}, "require a server"),
        ({"subscribe": []}, "server is unused"),
        ({"provider": "github"}, 'subscribe requires provider = "mcp-events"'),
        ({"follow": True}, 'follow and register require provider = "botozap"'),
        ({"project_id": "p"}, 'project_id requires provider = "polymorfa"'),
        ({"subscribe": ["a", {"event": " a", "delivery": "poll"}]}, "a duplicate event"),
        ({"subscribe": [{"event": "a", "argument": {}}]}, "did you mean 'arguments'"),
        ({"subscribe": [{"event": "a", "delivery": "stream"}]}, "'webhook', 'poll' or 'push'"),
        ({"register": {"event": ["messages"]}}, "did you mean 'events'"),
        ({"registre": {}}, "did you mean 'register'"),
        ({"server": None, "subscribe": [], "secret": []}, "secret is empty"),
    ],
)
def test_invalid_feed_config_is_rejected_with_a_remedy(fields, remedy):
    for model, data in [(Source, INBOX | fields), (Config, {"sources": {"s": INBOX | fields}})]:
        with pytest.raises(ValidationFailedError, match=remedy):
            validate_spec(model, data)


def test_signing_a_test_event_requires_a_source_secret():
    with pytest.raises(ValidationFailedError, match="has no `secret`"):
        build_signed_request(validate_spec(Source, INBOX), "t1")


def test_a_webhook_to_a_source_without_a_secret_is_rejected_with_a_remedy(stack):
    stack.configure(sources={"zap": {"provider": "botozap", "server": "crm", "follow": True}})
    stack.start_receiver()
    url = f"{stack.build_settings().local_url}/hooks/zap"
    response = httpx2.post(url, json={}, headers={"x-webhook-signature": "00"}, trust_env=False)
    assert response.status_code == 401
    assert "Set its `secret` to the sender's secret" in response.json()["detail"]


def test_only_the_admin_token_can_attach_a_source_to_a_server(stack):
    stack.configure()
    stack.start_receiver()
    key = stack.post("keys", name="k", scopes=["read", "configure"])["token"]
    assert stack.call_api("PUT", "sources/inbox", key, json=INBOX).status_code == 403
    unknown = stack.call_api("PUT", "sources/inbox", json=INBOX | {"server": "crn"})
    assert "did you mean 'crm'" in unknown.json()["detail"]
    view = stack.call_api("PUT", "sources/inbox", json=INBOX).json()
    assert "secret" not in view
    assert [(feed["event"], feed["state"]) for feed in view["feeds"]] == [("a", "starting")]
    assert stack.call_api("POST", "sources/inbox/rotate").status_code == 422

    assert stack.call_api("PUT", "sources/inbox", key, json=view | {"ignore": "body.x"}).is_success
    for change in [{"subscribe": "b"}, {"url": "https://elsewhere.example"}, {"provider": "bird"}]:
        assert stack.call_api("PATCH", "sources/inbox", key, json=change).status_code == 403
    detached = stack.call_api("PATCH", "sources/inbox", json={"server": None, "subscribe": None})
    assert detached.json()["secret"].startswith("whsec_")
    assert list_feeds(stack, "inbox", state="closing")


def test_a_feed_keeps_its_cursor_until_it_is_removed(stack):
    def configure_and_get_cursors(**changes):
        stack.configure(sources={"inbox": INBOX | changes} if changes else {})
        return [
            row["cursor"] for row in stack.execute_sql("SELECT cursor FROM feeds ORDER BY event")
        ]

    configure_and_get_cursors(secret=SECRET)
    stack.execute_sql("UPDATE feeds SET cursor = 'c1'")
    subscriptions = ["b", {"event": "a", "delivery": "poll"}]
    assert configure_and_get_cursors(subscribe=subscriptions) == [b"c1", None]
    configure_and_get_cursors()
    assert configure_and_get_cursors(subscribe="a") == [None, None]


def test_a_worker_that_lost_its_lease_commits_nothing(stack):
    stack.configure(sources={"inbox": INBOX})
    event = parse_feed_item("inbox", validate_spec(Source, INBOX), {"eventId": "e1", "name": "a"})

    async def run_competing_claims():
        async with Database(stack.options["database_url"]) as db:
            [stale] = await leases.claim_feeds(db, "one", lease_seconds=0, log_mark=LogMark())
            [current] = await leases.claim_feeds(db, "two", lease_seconds=60, log_mark=LogMark())
            assert await leases.claim_feeds(db, "three", lease_seconds=60, log_mark=LogMark()) == []
            assert await leases.renew_feed_leases(db, [stale, current], 60) == [stale]
            with pytest.raises(LeaseLostError):
                await checkpoints.commit_checkpoint(db, stale, [event], Checkpoint("poll", "c1"), 0)
            await leases.release_feed(db, stale, timedelta(0))

    event_loop.run_coroutine(run_competing_claims())
    assert stack.execute_sql("SELECT worker, cursor FROM feeds") == [
        {"worker": "two", "cursor": None}
    ]
    assert stack.execute_sql("SELECT FROM events") == []


def test_restart_request_stops_renewal_and_overrides_the_release_delay(stack):
    stack.configure(sources={"inbox": INBOX})

    async def restart_while_leased():
        async with Database(stack.options["database_url"]) as db:
            [lease] = await leases.claim_feeds(db, "one", lease_seconds=60, log_mark=LogMark())
            assert await leases.renew_feed_leases(db, [lease], 60) == []
            await restart_feeds(db, ["inbox"])
            assert await leases.renew_feed_leases(db, [lease], 60) == [lease]
            assert await leases.claim_feeds(db, "two", lease_seconds=60, log_mark=LogMark()) == []
            await leases.release_feed(db, lease, timedelta(hours=1))
            assert (
                len(await leases.claim_feeds(db, "two", lease_seconds=60, log_mark=LogMark())) == 1
            )

    event_loop.run_coroutine(restart_while_leased())


def test_a_worker_without_feeds_queries_them_once_per_config_version(stack, monkeypatch):
    queried_pools, polled_pools = [], []
    has_feeds, poll_feeds = leases.has_feeds, FeedPool._poll_feeds

    async def record_poll(self):
        await poll_feeds(self)
        if self._services.settings.port == stack.options["port"]:  # not an earlier test's worker
            polled_pools.append(self._services.db)

    monkeypatch.setattr(leases, "has_feeds", lambda db: queried_pools.append(db) or has_feeds(db))
    monkeypatch.setattr(FeedPool, "_poll_feeds", record_poll)
    stack.configure()
    stack.start_worker()
    wait_until(lambda: len(polled_pools) >= 3)
    assert queried_pools.count(polled_pools[0]) == 1
