"""The replay, cursor and termination of an existing MCP Events subscription.

A subscription is a destination with an expiry. It is `active` until it becomes `lapsed` or
`ended`. Both states are final, and its delivery queue then fails the pending deliveries.
"""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from wakeline.core.database import Database, Queries, Transaction
from wakeline.core.encryption import SecretCipher
from wakeline.core.settings import Settings
from wakeline.models.db.ids import hash_parts
from wakeline.models.deliveries import fanout, queues
from wakeline.models.spec.destination import Destination
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.subscriptions.cursors import Cursor, build_event_id_subquery
from wakeline.providers import json_codec
from wakeline.providers.mcp_events import Control, Dialect, EventsError

REPLAY_PAGE_POSITIONS = 2000  # so that a long replay is enqueued no faster than it is delivered

_LAPSE_REASON = "The client did not renew the subscription. It can subscribe again from its cursor."

# The cursor of the subscription `s`. Every delivery up to it is `delivered` or `failed`.
CURSOR_RELATION = f"""LATERAL (
    SELECT cursor_position, {build_event_id_subquery("cursor_position")} AS cursor_event_id
    FROM least(
        (SELECT head FROM log),
        (SELECT min(position) - 1 FROM deliveries
         WHERE destination = s.destination AND due_at IS NOT NULL),
        CASE WHEN s.replay_after < s.replay_through THEN s.replay_after END
    ) AS cursor_position
) subscription_cursor
"""

# True if the replay of `s` is incomplete, and at most one batch of it is unattempted.
_REPLAY_IS_DUE = f"""state = 'active' AND replay_after < replay_through AND NOT EXISTS (
    SELECT FROM deliveries WHERE destination = s.destination AND due_at IS NOT NULL
    AND position <= s.replay_after AND retry_index = 0 OFFSET {queues.MAX_BATCH_SIZE})
"""

_SOURCE_IS_REMOVED = f"""source <> '{SYSTEM_SOURCE}' AND NOT EXISTS (
    SELECT FROM config c WHERE kind = 'sources' AND c.name = s.source AND c.sealed IS NOT NULL)
"""


class SubscriptionConfig(Destination):
    """The encrypted part of a subscription, which is stored in `subscriptions.sealed`."""

    admin_token_hash: str | None = None  # set if the admin token created or last renewed it


@dataclass(frozen=True, slots=True)
class Subscription:
    """The state that a worker needs to send a subscription's deliveries."""

    id: UUID
    handle: str  # the id that the client knows
    dialect: Dialect
    encrypted_config: bytes
    end_reason: str | None  # None while it is `active`
    cursor: Cursor
    replay_is_due: bool


def hash_admin_token(settings: Settings) -> str:
    return hash_parts(settings.get_required("admin_token")).hex()


def build_key_revoked_error() -> EventsError:
    return EventsError("forbidden", "The key has been revoked.")


def build_source_removed_error() -> EventsError:
    return EventsError("not_found", "The source has been removed.", kind="event")


def encrypt_config(cipher: SecretCipher, config: SubscriptionConfig) -> bytes:
    return cipher.encrypt(config.model_dump_json().encode())


def decrypt_config(cipher: SecretCipher, encrypted_config: bytes) -> SubscriptionConfig:
    return SubscriptionConfig.model_validate_json(cipher.decrypt(encrypted_config), extra="ignore")


async def load_for_delivery(db: Queries, destination: str) -> Subscription | None:
    """Return the subscription of `destination`, or None. An expired one is set `lapsed` first."""
    row = await db.one(
        f"""
        SELECT id, handle, dialect, sealed AS encrypted_config, reason AS end_reason,
               cursor_position, cursor_event_id, {_REPLAY_IS_DUE} AS replay_is_due,
               state = 'active' AND expires_at <= now() AS is_expired
        FROM subscriptions s, {CURSOR_RELATION} WHERE destination = %(destination)s
        """,
        destination=destination,
    )
    if row is None:
        return None
    if row.pop("is_expired"):
        # Only `state` is final: a concurrent renewal may still extend `expires_at`.
        await expire_subscriptions(db)
        return await load_for_delivery(db, destination)
    cursor = Cursor(row.pop("cursor_position"), row.pop("cursor_event_id"))
    return Subscription(cursor=cursor, **row)


async def replay_next_page(db: Database, subscription_id: UUID) -> None:
    """Enqueue the next `REPLAY_PAGE_POSITIONS` of the replay, and a `gap` if any were pruned."""
    async with db.transaction() as tx:
        row = await tx.one(
            """
            SELECT destination, source, replay_after, replay_through
            FROM subscriptions WHERE id = %(id)s FOR UPDATE
            """,
            id=subscription_id,
        )
        if row is None:
            return
        after = row["replay_after"]
        through = min(after + REPLAY_PAGE_POSITIONS, row["replay_through"])
        await fanout.enqueue_replay(tx, subscription_id, after, through)
        # Read after the insert, so that concurrent pruning is detected.
        pruned_through = min(
            await tx.value("SELECT pruned_through FROM log"), row["replay_through"]
        )
        if pruned_through > after:
            notice = Control(type="gap")
            await _enqueue_notice(tx, row["destination"], row["source"], notice, pruned_through)
        await tx.run(
            "UPDATE subscriptions SET replay_after = %(after)s WHERE id = %(id)s",
            id=subscription_id,
            after=max(through, pruned_through),
        )


async def end_key_subscriptions(tx: Transaction, key_id: UUID) -> None:
    """End the subscriptions of the revoked key `key_id`."""
    await end_subscriptions_where(tx, "key_id = %(id)s", build_key_revoked_error(), id=key_id)


async def remove_source(tx: Transaction, name: str) -> None:
    """End the subscriptions that select only the source `name`, and remove it from the others."""
    selects_only_source = "(source = %(name)s OR visible = ARRAY[%(name)s::text])"
    await end_subscriptions_where(tx, selects_only_source, build_source_removed_error(), name=name)
    await tx.run(
        """
        UPDATE subscriptions SET visible = array_remove(visible, %(name)s::text)
        WHERE state = 'active' AND %(name)s::text = ANY(visible)
        """,
        name=name,
    )


async def end_subscriptions_where(
    tx: Transaction, condition: str, reason: EventsError | str, **params: Any
) -> bool:
    """End the active subscriptions `s` that meet the SQL `condition`. Return True if any did.

    A `reason` that is an `EventsError` is also sent to each client, as a `terminated` notice.
    """
    rows = await tx.all(
        f"""
        UPDATE subscriptions s
        SET state = 'ended', reason = %(reason)s, expires_at = least(expires_at, now())
        WHERE state = 'active' AND {condition} RETURNING destination, source, dialect
        """,
        reason=str(reason),
        **params,
    )
    if rows:
        await queues.end_backoff(tx, [row["destination"] for row in rows])
    if isinstance(reason, EventsError):
        for row in rows:
            notice = Control(type="terminated", error=reason.to_wire_error(row["dialect"]))
            await _enqueue_notice(tx, row["destination"], row["source"], notice)
    return bool(rows)


async def expire_subscriptions(db: Queries) -> None:
    """Set each active subscription whose `expires_at` has passed to `lapsed`."""
    await db.run(
        """
        UPDATE subscriptions SET state = 'lapsed', reason = %(reason)s WHERE id = ANY(ARRAY(
            SELECT id FROM subscriptions WHERE state = 'active' AND expires_at <= clock_timestamp()
            ORDER BY id FOR UPDATE))
        """,
        reason=_LAPSE_REASON,
    )


async def maintain_subscriptions(db: Database) -> None:
    """Expire subscriptions, end those of removed sources, and delete inactive ones' queues."""
    await expire_subscriptions(db)
    async with db.transaction() as tx:
        await end_subscriptions_where(tx, _SOURCE_IS_REMOVED, build_source_removed_error())
    # Every claim scans every queue, so a queue that can receive no more work is deleted.
    await db.run(
        """
        DELETE FROM delivery_queues q USING subscriptions s
        WHERE s.destination = q.destination AND s.state <> 'active'
          AND greatest(s.expires_at, q.lease_until) < now() - interval '1 minute'
          AND NOT EXISTS (
              SELECT FROM deliveries WHERE destination = q.destination AND state = 'pending')
        """
    )


async def _enqueue_notice(
    tx: Transaction, destination: str, source: str, notice: Control, position: int | None = None
) -> None:
    await tx.run(
        """
        INSERT INTO deliveries (destination, notice, position, source, event_source, type, due_at)
        VALUES (%(destination)s, %(notice)b, %(position)s, %(source)s, %(source)s, %(type)s, now())
        """,
        destination=destination,
        notice=json_codec.dump(notice.to_wire()),
        position=position,
        source=source,
        type=notice.type,
    )
