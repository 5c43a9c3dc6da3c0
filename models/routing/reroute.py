"""Route a stored event again, under the current config."""

from dataclasses import replace
from functools import partial
from uuid import UUID

from wakeline.core.database import Database, Queries
from wakeline.core.errors import ConflictError
from wakeline.core.expression_budget import evaluate_within_budget
from wakeline.core.principal import Principal
from wakeline.models.audit import record_action
from wakeline.models.config.store import ConfigStore
from wakeline.models.events.log import Event, load_events, lock_log
from wakeline.models.events.parsing import read_item
from wakeline.models.routing.dispatch import dispatch_events
from wakeline.models.routing.evaluation import EvaluatedEvent, EventMatcher
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.spec.source import Source
from wakeline.models.tables.log_states import EventState
from wakeline.models.turns import enqueue


async def reroute_event(
    db: Database, config_store: ConfigStore, principal: Principal, event_id: UUID
) -> list[str]:
    """Match an event against the triggers and destinations that have not received it.

    Return the names of the newly matched triggers.
    """
    [stored] = await load_events(db, [event_id])
    if stored.source == SYSTEM_SOURCE:  # its triggers and destinations serve every source
        principal.require_all_sources()
    if stored.position is None:
        raise ConflictError("The event has not been routed yet. Check that a worker is running.")
    # Expressions may be slow, so they are evaluated before the log is locked.
    config = await config_store.load_current(db)
    event = await _prepare_event(db, config, stored)
    results = await evaluate_within_budget(partial(EventMatcher(config).match_event, event))

    async with db.transaction() as tx:
        await lock_log(tx)
        if await load_events(tx, [event_id]) != [stored]:
            raise ConflictError("The event was erased or routed meanwhile. Reload it.")
        await tx.run(
            "UPDATE events SET type = %(type)s, conversation = %(conversation)s WHERE id = %(id)s",
            id=event.id,
            type=event.type,
            conversation=event.conversation,
        )
        matched = await enqueue.get_matched_triggers(tx, event_id)
        item = EvaluatedEvent(event, [result for result in results if result.name not in matched])
        await dispatch_events(tx, [item], was_matched=bool(matched))
        await record_action(tx, principal, "event.route", event_id, event.origin or event.source)
        return sorted(await enqueue.get_matched_triggers(tx, event_id) - matched)


async def _prepare_event(db: Queries, config: Config, stored: Event) -> Event:
    """Return a copy of `stored` to match. A dispatched event keeps its type and conversation."""
    if stored.state is not EventState.SET_ASIDE:
        return replace(stored)
    # If a source expression failed at ingest, the remaining ones were not applied.
    if (source := config.sources.get(stored.source)) and not await _was_dispatched(
        db, config, stored.id
    ):
        return await _reapply_source_expressions(source, stored)
    return replace(stored, state=EventState.PENDING)


async def _was_dispatched(db: Queries, config: Config, event_id: UUID) -> bool:
    """Return whether a trigger or a configured destination, not a subscription, has the event."""
    destinations = await db.column(
        "SELECT destination FROM deliveries WHERE event_id = %(id)s", id=event_id
    )
    has_delivery = any(destination in config.destinations for destination in destinations)
    return has_delivery or bool(await enqueue.get_matched_triggers(db, event_id))


async def _reapply_source_expressions(source: Source, event: Event) -> Event:
    """Apply the current expressions of `source`. Raise `ConflictError` if one fails."""
    parsed = await evaluate_within_budget(
        partial(read_item, event.source, source, event.body, event.headers, event.content or b"")
    )
    if parsed.state is EventState.SET_ASIDE:
        raise ConflictError(f"{parsed.reason}. Correct the expression, then route again.")
    return replace(
        event,
        type=parsed.type,
        conversation=parsed.conversation,
        state=parsed.state,
        reason=parsed.reason,
    )
