"""Store the results of matching: each event's state, its turns and its deliveries."""

from dataclasses import dataclass, field, replace

from wakeline.core.database import Transaction
from wakeline.models.db.ids import hash_parts
from wakeline.models.deliveries import fanout
from wakeline.models.deliveries.fanout import DestinationMatch
from wakeline.models.events.log import Event
from wakeline.models.events.matching import DUPLICATE_MESSAGE_REASON, Match, Mismatch
from wakeline.models.routing.evaluation import EvaluatedEvent, MatchResult
from wakeline.models.tables.log_states import EventState
from wakeline.models.turns import enqueue
from wakeline.providers import json_codec

_MAX_REASON_LENGTH = 1000


@dataclass
class RoutingResult:
    has_more: bool = False  # more events may be pending
    turn_delays: set[float] = field(default_factory=set)  # seconds until each turn is due
    has_deliveries: bool = False  # at least one delivery was enqueued


async def dispatch_events(
    tx: Transaction,
    evaluated: list[EvaluatedEvent],
    *,
    was_matched: bool = False,
    is_restored: bool = False,
) -> RoutingResult:
    """`was_matched` is true for an event that an earlier routing gave to a trigger."""
    await _deduplicate_messages(tx, [item.results for item in evaluated])
    for item in evaluated:
        _set_routing_state(item.event, item.results, was_matched)
    results = [*item.results for item in evaluated]
    destination_matches = [result for result in results if isinstance(result, DestinationMatch)]
    await fanout.enqueue_deliveries(tx, destination_matches)
    trigger_matches = [result for result in results if isinstance(result, Match)]
    if is_restored:
        # A resent event must not share a turn with a new one, which would change that turn's
        # idempotency keys, and could not be cancelled separately.
        trigger_matches = [
            replace(m, trigger=m.trigger.without_batching()) for m in trigger_matches
        ]
    delays = await enqueue.enqueue_matches(tx, trigger_matches)
    await _save_routing_states(tx, [item.event for item in evaluated])
    return RoutingResult(turn_delays=delays, has_deliveries=bool(destination_matches))


async def _deduplicate_messages(tx: Transaction, results_by_event: list[list[MatchResult]]) -> None:
    """Replace each `Match` with a `Mismatch` if its trigger already matched the same message.

    A provider may send one message as two events with different ids.
    """
    candidates = [
        (
            hash_parts("message", result.name, result.event.source, result.event.message),
            results,
            index,
        )
        for results in results_by_event
        for index, result in enumerate(results)
        if isinstance(result, Match) and result.event.message
    ]
    if not candidates:
        return
    new_keys = set(
        await tx.column(
            """
            INSERT INTO dedupe_keys (key) SELECT unnest(%(keys)b::bytea[])
            ON CONFLICT DO NOTHING RETURNING key
            """,
            keys=[key for key, _, _ in candidates],
        )
    )
    for key, results, index in candidates:
        if key in new_keys:
            new_keys.remove(key)
        else:
            results[index] = Mismatch(results[index].name, DUPLICATE_MESSAGE_REASON)


def _set_routing_state(event: Event, results: list[MatchResult], was_matched: bool) -> None:
    """Set the `state` and `reason` of `event` from its match `results`."""
    if event.state in (EventState.IGNORED, EventState.UNREADABLE, EventState.SET_ASIDE):
        return
    mismatches = [result for result in results if isinstance(result, Mismatch)]
    if failures := [mismatch for mismatch in mismatches if mismatch.failed]:
        event.state, event.reason = EventState.SET_ASIDE, _summarize_mismatches(failures)
    elif was_matched or len(mismatches) < len(results):
        event.state, event.reason = EventState.ROUTED, None
    else:
        event.state = EventState.UNMATCHED
        event.reason = _summarize_mismatches(mismatches) or "No trigger has this source."


def _summarize_mismatches(mismatches: list[Mismatch]) -> str:
    summary = "; ".join(f"{mismatch.name}: {mismatch.reason}" for mismatch in mismatches)
    return json_codec.sanitize_text(summary[:_MAX_REASON_LENGTH])


async def _save_routing_states(tx: Transaction, events: list[Event]) -> None:
    await tx.run(
        """
        UPDATE events e SET position = new.position, state = new.state, reason = new.reason
        FROM unnest(
            %(ids)b::uuid[], %(positions)b::bigint[], %(states)b::text[], %(reasons)b::text[]
        ) AS new (id, position, state, reason)
        WHERE e.id = new.id AND e.id = ANY(%(ids)b::uuid[])
        """,
        ids=[event.id for event in events],
        positions=[event.position for event in events],
        states=[event.state for event in events],
        reasons=[event.reason for event in events],
    )
