"""Claim, renew and release feed leases. The column `attempt` is the fencing token."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from wakeline.core.database import Queries
from wakeline.core.leases import LeasedTable, Renewal
from wakeline.models.feeds.desired_state import FeedKind
from wakeline.models.restores.detection import IS_HELD, IS_ORIGINAL, LogMark
from wakeline.providers.mcp_events import Mode

_CLAIM_BATCH_SIZE = 50  # bounded, so that many feeds are distributed across the workers

FEED_LEASES = LeasedTable("feeds", key_column="id", key_type="text", token_column="attempt")
# Setting `due_at` on a leased feed requests a restart. The lease is then no longer renewed, but its
# owner can still write and release it. The same holds after a restore.
_RENEWABLE_LEASES = replace(
    FEED_LEASES,
    leased_condition=f"{FEED_LEASES.leased_condition} AND due_at IS NULL AND NOT {IS_HELD}",
)


@dataclass(frozen=True)
class FeedLease:
    """A snapshot of a feed's row at `claimed_at`, which is read from the database clock."""

    id: str
    attempt: int
    source: str
    kind: FeedKind
    mode: Mode | None
    cursor: bytes | None
    cursor_fingerprint: str | None
    encrypted_registration: bytes | None
    expires_at: datetime | None
    interrupted_since: datetime | None  # the last success, if a later failure required an operator
    created_at: datetime
    removed_at: datetime | None
    claimed_at: datetime

    @property
    def fence(self) -> dict[str, object]:
        """The parameters of `FEED_LEASES.owned_condition`."""
        return {"id": self.id, "attempt": self.attempt}


async def has_feeds(db: Queries) -> bool:
    return bool(await db.value("SELECT EXISTS (SELECT FROM feeds)"))


async def recheck_webhook_feeds(db: Queries) -> None:
    """Make every healthy webhook feed that is idle between renewals due now."""
    await db.run(
        """
        UPDATE feeds SET due_at = now() WHERE id = ANY(ARRAY(
            SELECT id FROM feeds
            WHERE mode = 'webhook' AND failures = 0 AND lease_until IS NULL AND due_at > now()
            FOR UPDATE SKIP LOCKED))
        """
    )


async def claim_feeds(
    db: Queries, worker_name: str, lease_seconds: float, log_mark: LogMark
) -> list[FeedLease]:
    """Lease a batch of the feeds that are due or whose lease has expired, oldest first."""
    rows = await db.all(
        f"""
        UPDATE feeds SET {FEED_LEASES.claim_assignments}, worker = %(worker_name)s, due_at = NULL
        WHERE id = ANY(ARRAY(
            SELECT id FROM feeds WHERE coalesce(lease_until, due_at) <= now() AND {IS_ORIGINAL}
            ORDER BY coalesce(lease_until, due_at) LIMIT {_CLAIM_BATCH_SIZE}
            FOR UPDATE SKIP LOCKED))
        RETURNING id, attempt, source, kind, mode, cursor, cursor_fingerprint,
                  sealed AS encrypted_registration, expires_at,
                  CASE WHEN cut_off THEN last_success_at END AS interrupted_since,
                  created_at, removed_at, now() AS claimed_at
        """,
        **log_mark._asdict(),
        worker_name=worker_name,
        lease_seconds=lease_seconds,
    )
    return [FeedLease(kind=FeedKind(row.pop("kind")), **row) for row in rows]


async def renew_feed_leases(
    db: Queries, leases: Sequence[FeedLease], lease_seconds: float
) -> list[FeedLease]:
    """Extend `leases`. Return those whose tasks must stop: lost, or marked for a restart."""
    renewals = await _RENEWABLE_LEASES.renew_leases(
        db, [(lease.id, lease.attempt) for lease in leases], lease_seconds
    )
    return [
        lease for lease, renewal in zip(leases, renewals, strict=True) if renewal is Renewal.LOST
    ]


async def release_feed(db: Queries, lease: FeedLease, delay: timedelta) -> None:
    """Release `lease`. The feed is due after `delay`, or earlier if a restart was requested."""
    await db.run(
        f"""
        UPDATE feeds
        SET worker = NULL, lease_until = NULL, due_at = least(due_at, now() + %(delay)s)
        WHERE {FEED_LEASES.owned_condition}
        """,
        **lease.fence,
        delay=delay,
    )


async def delete_feed(db: Queries, lease: FeedLease) -> None:
    """Delete the feed's row, unless the feed was added to the config again since the claim."""
    await db.run(
        f"DELETE FROM feeds WHERE {FEED_LEASES.owned_condition} AND removed_at IS NOT NULL",
        **lease.fence,
    )
