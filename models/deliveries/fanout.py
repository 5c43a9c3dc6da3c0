"""Create deliveries in the router's transaction, so that the outbox is consistent with the log."""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from wakeline.core.database import Transaction
from wakeline.models.deliveries.event_filter import SELECTION_CONDITION, is_deliverable
from wakeline.models.events.log import Event
from wakeline.models.events.matching import Mismatch
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import matches_any_pattern
from wakeline.providers import json_codec
from wakeline.providers.expressions import ExpressionError, evaluate_condition


@dataclass(frozen=True)
class DestinationMatch:
    event: Event
    name: str


class DestinationMatcher:
    """The destinations of one config, indexed by source."""

    def __init__(self, config: Config) -> None:
        self._destinations = config.destinations
        self._names_by_source: dict[str, list[str]] = {}
        for name, destination in sorted(config.destinations.items()):
            self._names_by_source.setdefault(destination.source, []).append(name)

    def match_event(self, event: Event) -> list[DestinationMatch | Mismatch]:
        """Return a match or a mismatch for each destination of `event.source`."""
        names = self._names_by_source.get(event.source, []) if is_deliverable(event) else []
        return [self._match_destination(event, name) for name in names]

    def _match_destination(self, event: Event, name: str) -> DestinationMatch | Mismatch:
        destination, key = self._destinations[name], f"destinations.{name}"
        if not matches_any_pattern(event.type, destination.types):
            return Mismatch(key, f"the type is none of {', '.join(destination.types)}")
        try:
            if destination.where and not evaluate_condition(destination.where, event.scope):
                return Mismatch(key, f"`{destination.where}` does not hold")
        except ExpressionError as error:
            return Mismatch(key, json_codec.sanitize_text(str(error)), failed=True)
        return DestinationMatch(event, name)


async def enqueue_deliveries(tx: Transaction, matches: Sequence[DestinationMatch]) -> None:
    """Insert a delivery for each match, unless its destination already has one for the event."""
    if not matches:
        return
    await tx.run(
        """
        WITH created_queues AS (
            INSERT INTO delivery_queues (destination, lease_until)
            SELECT name, now() FROM unnest(%(distinct_names)b::text[]) AS name
            WHERE NOT EXISTS (SELECT FROM delivery_queues WHERE destination = name)
            ORDER BY name ON CONFLICT DO NOTHING
        )
        INSERT INTO deliveries (destination, event_id, position, source, event_source, type, due_at)
        SELECT destination, event_id, position, source, event_source, type, now() FROM unnest(
            %(names)b::text[], %(event_ids)b::uuid[], %(positions)b::bigint[], %(origins)b::text[],
            %(sources)b::text[], %(types)b::text[]
        ) AS matches (destination, event_id, position, source, event_source, type)
        ON CONFLICT (event_id, destination) DO NOTHING
        """,
        distinct_names=list({match.name for match in matches}),
        names=[match.name for match in matches],
        event_ids=[match.event.id for match in matches],
        positions=[match.event.position for match in matches],
        origins=[match.event.origin or match.event.source for match in matches],
        sources=[match.event.source for match in matches],
        types=[match.event.type for match in matches],
    )


def _build_enqueue_statement(subscription_condition: str, due_at: str) -> str:
    return f"""
        WITH inserted AS (
            INSERT INTO deliveries (
                destination, event_id, position, source, event_source, type, due_at)
            SELECT s.destination, e.id, e.position, coalesce(e.origin, e.source), e.source, e.type,
                   {due_at}
            FROM subscriptions s JOIN events e ON e.source = s.source AND {SELECTION_CONDITION}
            WHERE e.position > %(after)s AND e.position <= %(through)s AND {subscription_condition}
            ORDER BY e.position RETURNING true
        )
        SELECT EXISTS (SELECT FROM inserted)
    """


_ENQUEUE_LIVE = _build_enqueue_statement(
    "s.state = 'active' AND s.expires_at > statement_timestamp()", due_at="now()"
)
_ENQUEUE_REPLAY = _build_enqueue_statement("s.id = %(subscription_id)s", due_at="s.created_at")


async def enqueue_for_subscriptions(tx: Transaction, after: int, through: int) -> bool:
    """Insert the active subscriptions' deliveries for the positions in (`after`, `through`].

    Return True if any was inserted.
    """
    return bool(await tx.value(_ENQUEUE_LIVE, after=after, through=through))


async def enqueue_replay(tx: Transaction, subscription_id: UUID, after: int, through: int) -> None:
    """Insert one subscription's deliveries for the positions in (`after`, `through`].

    They are due at the subscription's `created_at`, so they are sent before its live events.
    """
    await tx.run(_ENQUEUE_REPLAY, subscription_id=subscription_id, after=after, through=through)
