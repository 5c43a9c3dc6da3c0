"""The event log: appending events with deduplication, and loading them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any
from uuid import UUID, uuid4

from wakeline.core.database import DURABLE_COMMIT, Queries, Transaction
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.spec.system_events import SystemEventType
from wakeline.models.tables.log_states import EventState
from wakeline.providers import json_codec


@dataclass(slots=True, eq=False)
class Batch:
    """A signed request that contains several events."""

    headers: bytes
    raw: bytes
    id: UUID = field(default_factory=uuid4)


@dataclass(slots=True)
class NewEvent:
    key: bytes  # the dedupe key, equal for duplicates
    source: str
    external_id: str
    type: str
    conversation: str | None = None
    message: str | None = None
    state: EventState = EventState.PENDING
    reason: str | None = None
    headers: bytes | None = None
    raw: bytes | None = None
    item: bytes | None = None
    batch: Batch | None = None
    body_key: bytes | None = None  # a second dedupe key, for a body that identifies its event


# Keys are inserted in sorted order, or two writers with overlapping keys could deadlock.
_INSERT_KEYS = """new_keys AS (
    INSERT INTO dedupe_keys (key) SELECT unnest(%(key)b::bytea[]) ORDER BY 1
    ON CONFLICT DO NOTHING RETURNING key
)"""

# An event with a `body_key` is new only if both of its keys are. A duplicate by one key does not
# insert the other, which may belong to a later event. All body keys are inserted before any `key`.
_INSERT_KEYS_AND_BODY_KEYS = """key_pairs AS (
    SELECT key, body_key, arrival FROM unnest(%(key)b::bytea[], %(body_key)b::bytea[])
        WITH ORDINALITY AS pair (key, body_key, arrival)
), first_by_body AS (
    SELECT DISTINCT ON (body_key) key, body_key FROM key_pairs pair
    WHERE body_key IS NOT NULL AND NOT EXISTS (
        SELECT FROM dedupe_keys existing WHERE existing.key = pair.key OFFSET 0)
    ORDER BY body_key, arrival
), new_body_keys AS (
    INSERT INTO dedupe_keys (key) SELECT body_key FROM first_by_body ORDER BY 1
    ON CONFLICT DO NOTHING RETURNING key AS body_key
), new_keys AS (
    INSERT INTO dedupe_keys (key)
    SELECT key FROM key_pairs WHERE body_key IS NULL
    UNION ALL SELECT key FROM first_by_body JOIN new_body_keys USING (body_key) ORDER BY 1
    ON CONFLICT DO NOTHING RETURNING key
)"""

# Events are inserted in arrival order, because the router processes them in id order.
_APPEND_TEMPLATE = f"""
WITH incoming AS (
    SELECT key, source, external_id, type, conversation, message, state, reason,
           headers, raw, item, batch_id, arrival
    FROM unnest(
        %(key)b::bytea[], %(source)b::text[], %(external_id)b::text[], %(type)b::text[],
        %(conversation)b::text[], %(message)b::text[], %(state)b::text[], %(reason)b::text[],
        %(headers)b::bytea[], %(raw)b::bytea[], %(item)b::bytea[], %(batch_id)b::text[]
    ) WITH ORDINALITY AS incoming (
        key, source, external_id, type, conversation, message, state, reason,
        headers, raw, item, batch_id, arrival)
), {{insert_keys}}, inserted_events AS (
    INSERT INTO events (
        source, external_id, type, conversation, message, state, reason,
        headers, raw, item, batch_id)
    SELECT source, external_id, type, conversation, message, state, reason,
           headers, raw, item, batch_id::uuid
    FROM incoming WHERE (key IN (SELECT key FROM new_keys)) IS TRUE ORDER BY arrival
    RETURNING batch_id
), inserted_batches AS (
    INSERT INTO batches (id, headers, raw)
    SELECT id::uuid, headers, raw
    FROM unnest(%(batch_ids)b::text[], %(batch_headers)b::bytea[], %(batch_raws)b::bytea[])
        AS batch (id, headers, raw)
    WHERE id::uuid IN (SELECT batch_id FROM inserted_events)
)
SELECT ARRAY(SELECT key FROM new_keys) AS keys, {DURABLE_COMMIT}
"""
_APPEND = _APPEND_TEMPLATE.format(insert_keys=_INSERT_KEYS)
_APPEND_WITH_BODY_KEYS = _APPEND_TEMPLATE.format(insert_keys=_INSERT_KEYS_AND_BODY_KEYS)


async def append_events(db: Queries, events: Sequence[NewEvent]) -> list[bool]:
    """Insert the `events` that are not duplicates. Return, for each one, whether it was new."""
    first_by_key: dict[bytes, NewEvent] = {}
    for event in events:
        first_by_key.setdefault(event.key, event)
    unique_events = first_by_key.values()
    batches = {event.batch for event in unique_events if event.batch}
    body_keys = [event.body_key for event in unique_events]
    inserted_keys = await db.value(
        _APPEND_WITH_BODY_KEYS if any(body_keys) else _APPEND,
        key=list(first_by_key),
        body_key=body_keys,
        source=[event.source for event in unique_events],
        external_id=[event.external_id for event in unique_events],
        type=[event.type for event in unique_events],
        conversation=[event.conversation for event in unique_events],
        message=[event.message for event in unique_events],
        state=[event.state for event in unique_events],
        reason=[event.reason for event in unique_events],
        headers=[event.headers for event in unique_events],
        raw=[event.raw for event in unique_events],
        item=[event.item for event in unique_events],
        batch_id=[event.batch and event.batch.id.hex for event in unique_events],
        batch_ids=[batch.id.hex for batch in batches],
        batch_headers=[batch.headers for batch in batches],
        batch_raws=[batch.raw for batch in batches],
    )
    new_keys = set(inserted_keys)
    return [event.key in new_keys and first_by_key[event.key] is event for event in events]


async def emit_event(
    db: Queries,
    type: SystemEventType,
    subject: object,
    data: dict[str, Any],
    *,
    origin: str | None = None,
    conversation: str | None = None,
    hops: int = 1,
) -> None:
    """Append a system event. `db` must be the transaction that commits the event's cause."""
    await db.run(
        """
        INSERT INTO events (source, origin, external_id, type, conversation, hops, raw)
        VALUES (%(source)s, %(origin)s, %(subject)s, %(type)s, %(conversation)s, %(hops)s, %(raw)s)
        """,
        source=SYSTEM_SOURCE,
        origin=origin,
        subject=str(subject),
        type=type,
        conversation=conversation,
        hops=hops,
        raw=json_codec.dump(data),
    )


# The select list for `Event(**row)`. The events table must have the alias `e`.
EVENT_COLUMNS = """
    e.id, e.position, e.source, e.origin, e.external_id, e.type, e.conversation, e.message,
    e.state, e.reason, e.hops, e.received_at, coalesce(e.item, e.raw) AS content,
    coalesce(e.headers, (SELECT headers FROM batches WHERE id = e.batch_id)) AS header_json
"""
CONTENT_BYTES = "coalesce(octet_length(e.item), octet_length(e.raw), 0)"
_BYTES_PER_JSON_VALUE = 48
_MAX_SCANNED_BYTES = 16 * 1024  # longer content is sampled
_SAMPLE_STRIDE = 61  # a prime, so that it rarely equals the length of a repeated item


@dataclass
class Event:
    id: UUID
    position: int | None
    source: str
    origin: str | None
    external_id: str
    type: str
    conversation: str | None
    message: str | None
    state: EventState
    reason: str | None
    hops: int
    received_at: datetime
    content: bytes | None = field(repr=False)
    header_json: bytes | None = field(repr=False)

    def __post_init__(self) -> None:
        self.state = EventState(self.state)

    @cached_property
    def body(self) -> Any:
        is_readable = self.state != EventState.UNREADABLE
        return json_codec.parse(self.content) if self.content and is_readable else None

    @cached_property
    def memory_bytes(self) -> int:
        """Estimate the memory of the content and its parsed form, without parsing it."""
        content = self.content or b""
        stride = 1 if len(content) < _MAX_SCANNED_BYTES else _SAMPLE_STRIDE
        value_count = stride * sum(map(content[::stride].count, b",[{"))
        return 3 * len(content) + _BYTES_PER_JSON_VALUE * value_count

    @cached_property
    def headers(self) -> dict[str, str]:
        return json_codec.parse(self.header_json) if self.header_json else {}

    @cached_property
    def scope(self) -> dict[str, Any]:
        """The root object that JMESPath expressions are evaluated against."""
        return {
            "id": self.external_id,
            "type": self.type,
            "source": self.source,
            "conversation": self.conversation,
            "headers": self.headers,
            "body": self.body,
        }


async def load_events(db: Queries, ids: Sequence[UUID]) -> list[Event]:
    rows = await db.all(
        f"SELECT {EVENT_COLUMNS} FROM events e WHERE id = ANY(%(ids)s::uuid[]) ORDER BY position",
        ids=list(ids),
    )
    return [Event(**row) for row in rows]


async def lock_log(tx: Transaction) -> int:
    """Lock the log row until `tx` ends, and return the last assigned position.

    The lock serializes routers, so positions follow commit order.
    """
    head: int = await tx.value("SELECT head FROM log FOR UPDATE")
    return head
