"""Events, and the explanation of how each is routed."""

from datetime import datetime
from typing import Any
from uuid import UUID

import sqlalchemy as sa
from pydantic import BaseModel, ConfigDict, Field

from wakeline.core.database import Queries
from wakeline.core.errors import GoneError
from wakeline.core.principal import Principal
from wakeline.models.db.ids import hash_parts
from wakeline.models.db.pagination import MAX_PAGE_SIZE, Filter, Label, Listing, select_view
from wakeline.models.db.statements import Parameter, match_any, match_parameter
from wakeline.models.db.visibility import EVENT_OWNER, build_source_condition, is_limited
from wakeline.models.deliveries.fanout import DestinationMatch, DestinationMatcher
from wakeline.models.events.log import Event, load_events
from wakeline.models.events.matching import Mismatch, match_triggers
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.tables.events import events
from wakeline.models.tables.log_states import EventState
from wakeline.models.tables.turns import trigger_matches


class EventView(BaseModel):
    id: UUID
    source: str
    external_id: str
    type: str
    conversation: str | None
    state: EventState
    reason: str | None
    position: int | None
    received_at: datetime


class EventFilter(Filter):
    source: Label | None = None
    external_id: Label | None = None
    type: Label | None = None
    conversation: Label | None = None
    state: EventState | None = None
    turn_id: UUID | None = None


class Taken(BaseModel):
    trigger: str
    conversation_id: UUID
    turn_id: UUID | None


class EventDetail(EventView):
    headers: dict[str, str]
    body: Any
    taken: list[Taken]


class Verdict(BaseModel):
    trigger: str
    matches: bool
    reason: str | None = None
    agent: str | None = None
    action: str | None = None
    conversation: str | None = None
    bind: dict[str, dict[str, Any]] = {}
    already_taken: bool


class DestinationVerdict(BaseModel):
    destination: str
    matches: bool
    reason: str | None = None
    already_taken: bool


class Explanation(EventView):
    triggers: list[Verdict]
    destinations: list[DestinationVerdict]
    routable: bool = Field(description="Whether `route` would match a new trigger or destination.")


class TailFilter(BaseModel):
    model_config = ConfigDict(extra="forbid")

    after: int | None = Field(
        None, ge=0, lt=2**62, description="If omitted, the latest ten events are returned."
    )
    source: Label | None = None
    type: Label | None = None
    conversation: Label | None = None
    state: EventState | None = None


class Tail(BaseModel):
    items: list[EventView]
    position: int = Field(description="The `after` of the next request.")
    more: bool


class _PositionRangeFilter(EventFilter):
    after: int | None
    through: int


# The router's reason for a system event names triggers and destinations that serve every source.
_IS_REASON_VISIBLE = sa.or_(
    events.c.source != SYSTEM_SOURCE,
    events.c.state.not_in([EventState.UNMATCHED, EventState.SET_ASIDE]),
)
_TURN_EVENT_IDS = sa.select(trigger_matches.c.event_id).where(
    match_parameter(trigger_matches.c.turn_id, "turn_id")
)

EVENTS = Listing(
    "event",
    EventView,
    select_view(EventView, events, owner=EVENT_OWNER),
    visibility=lambda row: build_source_condition(row.owner),
    redactions={"reason": sa.case((_IS_REASON_VISIBLE, events.c.reason))},
    conditions={"through": events.c.position <= Parameter("through")},
    selective_conditions={
        "external_id": match_parameter(events.c.external_id, "external_id"),
        "turn_id": match_any(events.c.id, _TURN_EVENT_IDS),
        "after": events.c.position > Parameter("after"),
    },
    index_prefix=("type", "source", "owner", "state"),
    ordered_filter="conversation",
)


async def tail_events(db: Queries, principal: Principal, filters: TailFilter) -> Tail:
    """Return routed events in position order. Unlike ids, positions are committed in order."""
    head = await db.value("SELECT head FROM log")
    through = head if filters.after is None else min(head, filters.after + MAX_PAGE_SIZE)
    limit = 10 if filters.after is None else MAX_PAGE_SIZE
    in_range = _PositionRangeFilter.model_construct(**vars(filters), through=through, limit=limit)
    page = await EVENTS.list_page(db, principal, in_range)
    items = sorted(page.items, key=lambda event: event.position or 0)
    return Tail(items=items, position=through, more=through < head)


async def get_event_detail(db: Queries, principal: Principal, event_id: UUID) -> EventDetail:
    view = await EVENTS.get(db, principal, event_id)
    [event] = await load_events(db, [event_id])
    matches = await _list_trigger_matches(db, event_id)
    return EventDetail(**vars(view), headers=event.headers, body=event.body, taken=matches)


async def get_raw_body(db: Queries, principal: Principal, event_id: UUID) -> bytes:
    await EVENTS.get(db, principal, event_id)
    raw: bytes | None = await db.value(
        """
        SELECT CASE WHEN batch_id IS NULL THEN coalesce(raw, item)
                    ELSE (SELECT raw FROM batches WHERE id = batch_id) END
        FROM events WHERE id = %(id)s
        """,
        id=event_id,
    )
    if raw is None:
        raise GoneError("The signed request body was erased with a conversation that it contained.")
    return raw


async def explain_routing(
    db: Queries, config: Config, principal: Principal, event_id: UUID
) -> Explanation:
    """Return how the triggers and destinations in `config` would route the event now."""
    view = await EVENTS.get(db, principal, event_id)
    [event] = await load_events(db, [event_id])
    matched = {match.trigger for match in await _list_trigger_matches(db, event_id)}
    verdicts = []
    for result in match_triggers(config, event):
        verdict = Verdict(trigger=result.name, matches=False, already_taken=result.name in matched)
        if isinstance(result, Mismatch):
            verdict.reason = result.reason
        elif result.name not in matched and await _is_duplicate_message(db, result.name, event):
            verdict.reason = "it had this message from another event"
        else:
            verdict.matches, verdict.conversation, verdict.bind = True, result.key, result.bound
            verdict.agent, verdict.action = result.trigger.agent, result.trigger.action
        verdicts.append(verdict)
    delivered_to = await _list_delivery_destinations(db, event_id)
    destinations = [
        DestinationVerdict(
            destination=(name := result.name.removeprefix("destinations.")),
            already_taken=name in delivered_to,
            matches=isinstance(result, DestinationMatch),
            reason=None if isinstance(result, DestinationMatch) else result.reason,
        )
        for result in DestinationMatcher(config).match_event(event)
    ]
    if is_limited(principal) and event.source == SYSTEM_SOURCE:
        verdicts, destinations = [], []  # hidden, because they serve every source
    all_verdicts: list[Verdict | DestinationVerdict] = [*verdicts, *destinations]
    has_new_match = any(verdict.matches and not verdict.already_taken for verdict in all_verdicts)
    return Explanation(
        **vars(view),
        triggers=verdicts,
        destinations=destinations,
        routable=has_new_match and event.position is not None,
    )


async def _list_delivery_destinations(db: Queries, event_id: UUID) -> set[str]:
    sql = "SELECT destination FROM deliveries WHERE event_id = %(id)s"
    return set(await db.column(sql, id=event_id))


async def _is_duplicate_message(db: Queries, trigger: str, event: Event) -> bool:
    if not event.message:
        return False
    key = hash_parts("message", trigger, event.source, event.message)
    return bool(await db.value("SELECT true FROM dedupe_keys WHERE key = %(key)b", key=key))


async def _list_trigger_matches(db: Queries, event_id: UUID) -> list[Taken]:
    rows = await db.all(
        """
        SELECT trigger, conversation_id, turn_id FROM trigger_matches
        WHERE event_id = %(id)s ORDER BY trigger
        """,
        id=event_id,
    )
    return [Taken.model_validate(row) for row in rows]
