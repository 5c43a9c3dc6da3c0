from uuid import UUID

from fastapi import Response

from wakeline.models.operations.events import reroute_event
from wakeline.models.queries.events import (
    EVENTS,
    EventFilter,
    explain_routing,
    get_event_detail,
    get_raw_body,
)
from wakeline.models.queries.timelines import get_timeline, list_event_deliveries, load_small_bodies
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.tables.log_states import EventState
from wakeline.receiver.dashboard.list_filters import list_choices, list_states, parse_filters
from wakeline.receiver.dashboard.request_context import OperateRequest, ReadRequest
from wakeline.receiver.dashboard.routing import create_router
from wakeline.receiver.dashboard.template_filters import MAX_DISPLAY_CHARS, truncate_text

router = create_router()


@router.get("/events")
async def list_events(request: ReadRequest) -> Response:
    page = await EVENTS.list_page(
        request.db, request.principal, parse_filters(request, EventFilter)
    )
    return await request.render_page(
        "events",
        page=page,
        bodies=await load_small_bodies(request.db, page.items),
        states=list_states(EventState),
        sources=[*await list_choices(request, "sources"), SYSTEM_SOURCE],
    )


@router.get("/events/{id}")
async def show_event(request: ReadRequest, id: UUID) -> Response:
    event = await get_event_detail(request.db, request.principal, id)
    turn_ids = dict.fromkeys(match.turn_id for match in event.taken if match.turn_id)
    config = await request.services.config_store.load_current(request.db)
    return await request.render_page(
        "event",
        event=event,
        # A large body is too expensive to load again every few seconds.
        auto_refresh=len(truncate_text(event.body)) <= MAX_DISPLAY_CHARS,
        explanation=await explain_routing(request.db, config, request.principal, id),
        timelines=[
            await get_timeline(request.db, request.config, request.principal, turn_id)
            for turn_id in turn_ids
        ],
        deliveries=await list_event_deliveries(request.db, request.principal, id),
    )


@router.get("/events/{id}/raw")
async def download_raw_body(request: ReadRequest, id: UUID) -> Response:
    return Response(
        await get_raw_body(request.db, request.principal, id),
        media_type="application/octet-stream",
        headers={"content-disposition": f'attachment; filename="{id}.txt"'},
    )


@router.post("/events/{id}/route")
async def route_event(request: OperateRequest, id: UUID) -> Response:
    triggers = await reroute_event(request.services, request.principal, id)
    text = f"Matched {', '.join(triggers[:10])}." if triggers else "No new trigger matched it."
    return request.redirect_with_notice(text)
