"""Derive feeds from the config, and reconcile their rows in the transaction that changes it."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum

from wakeline.core.database import Queries
from wakeline.models.db.ids import hash_parts
from wakeline.models.spec.config import Config
from wakeline.models.spec.feed import Subscription
from wakeline.models.spec.source import Source
from wakeline.providers import json_codec


class FeedKind(StrEnum):
    SUBSCRIPTION = "subscription"
    STREAM = "stream"
    ENDPOINT = "endpoint"


@dataclass(frozen=True)
class DesiredFeed:
    kind: FeedKind
    subscription: Subscription | None = None


def get_desired_feeds(source_name: str, source: Source | None) -> dict[str, DesiredFeed]:
    """Return the feeds of `source` by id.

    A config change that preserves an id preserves the cursor. Any other creates a new feed.
    """
    if source is None or source.server is None:
        return {}

    def compute_feed_id(*identity: object) -> str:
        return hash_parts(source_name, json_codec.to_canonical_json(identity)).hex()

    feeds = {}
    for subscription in source.subscribe:
        feed_id = compute_feed_id(source.server, subscription.event, subscription.arguments)
        feeds[feed_id] = DesiredFeed(FeedKind.SUBSCRIPTION, subscription)
    if source.follow:
        feed_id = compute_feed_id(source.provider, source.server, source.project_id, "stream")
        feeds[feed_id] = DesiredFeed(FeedKind.STREAM)
    if source.registration:
        # The id excludes the server name. Otherwise, after a server is renamed, the old feed would
        # delete the new feed's endpoint.
        feed_id = compute_feed_id(source.provider, source.project_id, "endpoint")
        feeds[feed_id] = DesiredFeed(FeedKind.ENDPOINT)
    return feeds


async def sync_feeds(tx: Queries, old_config: Config, new_config: Config) -> None:
    """Add, restart or mark as removed the feeds of each source whose feed config changed."""
    changed_sources = [
        name
        for name in old_config.sources.keys() | new_config.sources.keys()
        if _get_feed_config(old_config, name) != _get_feed_config(new_config, name)
    ]
    if not changed_sources:
        return
    rows = [
        (feed_id, name, feed.kind.value, feed.subscription and feed.subscription.event)
        for name in changed_sources
        for feed_id, feed in get_desired_feeds(name, new_config.sources.get(name)).items()
    ]
    ids, sources, kinds, events = ([row[column] for row in rows] for column in range(4))
    await tx.run(
        """
        WITH removed AS (
            UPDATE feeds SET removed_at = now(), due_at = now(), failures = 0, announced = false
            WHERE source = ANY(%(changed_sources)s) AND id <> ALL(%(ids)s::text[])
              AND removed_at IS NULL
        )
        INSERT INTO feeds (id, source, kind, event, due_at)
        SELECT id, source, kind, event, now()
        FROM unnest(%(ids)s::text[], %(sources)s::text[], %(kinds)s::text[], %(events)s::text[])
            AS desired (id, source, kind, event)
        ON CONFLICT (id) DO UPDATE SET
            due_at = now(), removed_at = NULL,
            -- A removed feed that is added again before its row is deleted is reset, as if new.
            created_at = CASE WHEN feeds.removed_at IS NULL THEN feeds.created_at ELSE now() END,
            cursor = CASE WHEN feeds.removed_at IS NULL THEN feeds.cursor END,
            mode = CASE WHEN feeds.removed_at IS NULL THEN feeds.mode END,
            expires_at = CASE WHEN feeds.removed_at IS NULL THEN feeds.expires_at END,
            last_success_at = CASE WHEN feeds.removed_at IS NULL THEN feeds.last_success_at END
        """,
        changed_sources=changed_sources,
        ids=ids,
        sources=sources,
        kinds=kinds,
        events=events,
    )


async def restart_feeds(db: Queries, sources: Collection[str]) -> None:
    """Make the feeds of `sources` due now. Those that are running restart."""
    await db.run(
        "UPDATE feeds SET due_at = now() WHERE source = ANY(%(sources)s::text[])",
        sources=list(sources),
    )


def _get_feed_config(config: Config, source_name: str) -> object:
    """Return a comparable value of everything that affects the source's feeds, or None."""
    source = config.sources.get(source_name)
    if source is None or not source.server:
        return None
    return source.feed_config_key, config.servers.get(source.server)
