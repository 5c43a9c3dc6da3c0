from functools import partial
from uuid import UUID

from fastapi import Response

from wakeline.models.operations import turns
from wakeline.models.operations.turns import ResolveSelection, Retry, RetrySelection
from wakeline.models.queries.revisions import compute_revision
from wakeline.models.queries.timelines import get_timeline, load_small_bodies
from wakeline.models.queries.turn_order import list_in_log_order, sort_in_log_order
from wakeline.models.queries.turns import TURNS, TurnFilter
from wakeline.models.tables.turn_states import TurnState
from wakeline.receiver.dashboard.forms import require_unchanged
from wakeline.receiver.dashboard.list_filters import (
    format_bulk_notice,
    list_choices,
    list_states,
    parse_filters,
    parse_previewed_revisions,
    retry_previewed,
)
from wakeline.receiver.dashboard.request_context import (
    DashboardRequest,
    OperateRequest,
    ReadRequest,
)
from wakeline.receiver.dashboard.routing import create_router

router = create_router()

_MAX_EVENTS = 20


@router.get("/turns")
async def list_turns(request: ReadRequest) -> Response:
    return await request.render_page(
        "turns",
        page=await TURNS.list_page(
            request.db, request.principal, parse_filters(request, TurnFilter)
        ),
        states=list_states(TurnState),
        sources=await list_choices(request, "sources"),
        agents=await list_choices(request, "triggers", "agent"),
    )


@router.get("/turns/retry")
async def preview_retry(request: OperateRequest) -> Response:
    selection = parse_filters(request, RetrySelection, state="failed", force=False, dry_run=True)
    return await request.render_page(
        "retry",
        kind="turns",
        fresh=selection.fresh,
        result=await turns.retry_turns(request.services, request.principal, selection),
        items=(await list_in_log_order(request.db, request.principal, selection)).items,
    )


@router.post("/turns/retry")
async def retry_selected(request: OperateRequest, fresh: bool = False) -> Response:
    async def retry_one(id: UUID, revision: str) -> None:
        await _require_unchanged(request, id, revision)
        await turns.retry_turn(request.services, request.principal, id, fresh=fresh)

    notice = await retry_previewed(
        request, "turn", retry_one, partial(sort_in_log_order, request.db)
    )
    return request.redirect_with_notice(notice, "/turns")


@router.get("/turns/resolve")
async def preview_resolve(request: OperateRequest) -> Response:
    # With `happened`, the dry run also lists the calls that are still executing.
    selection = parse_filters(request, ResolveSelection, happened=True, dry_run=True)
    return await request.render_page(
        "resolve", result=await turns.resolve_turns(request.services, request.principal, selection)
    )


@router.post("/turns/resolve")
async def resolve_selected(request: OperateRequest, happened: bool) -> Response:
    result = await turns.resolve_revisions(
        request.services, request.principal, parse_previewed_revisions(request), happened=happened
    )
    return request.redirect_with_notice(format_bulk_notice("Resolved", "turn", result), "/turns")


@router.get("/turns/{id}")
async def show_turn(request: ReadRequest, id: UUID) -> Response:
    timeline = await get_timeline(request.db, request.config, request.principal, id)
    events = timeline.turn.events[:_MAX_EVENTS]
    bodies = await load_small_bodies(request.db, events)
    return await request.render_page(
        "turn", timeline=timeline, turn=timeline.turn, events=events, bodies=bodies
    )


@router.post("/turns/{id}/retry")
async def retry_turn(request: OperateRequest, id: UUID) -> Response:
    options = request.parse_form(Retry)
    await _require_unchanged(request, id, request.get_field("revision"))
    await turns.retry_turn(
        request.services, request.principal, id, fresh=options.fresh, force=options.force
    )
    return request.redirect_with_notice(
        "The turn starts over." if options.fresh else "The turn resumes."
    )


@router.post("/turns/{id}/cancel")
async def cancel_turn(request: OperateRequest, id: UUID) -> Response:
    await turns.cancel_turn(request.services, request.principal, id)
    turn = await TURNS.get(request.db, request.principal, id)
    is_cancelled = turn.state == "cancelled"
    return request.redirect_with_notice(
        "Cancelled." if is_cancelled else "It stops once its call has returned."
    )


@router.post("/turns/{id}/happened")
async def confirm_call(request: OperateRequest, id: UUID) -> Response:
    await _resolve_turn(request, id, happened=True)
    return request.redirect_with_notice("The turn continues without sending the call again.")


@router.post("/turns/{id}/did-not-happen")
async def resend_call(request: OperateRequest, id: UUID) -> Response:
    await _resolve_turn(request, id, happened=False)
    return request.redirect_with_notice("The call is sent again.")


async def _resolve_turn(request: DashboardRequest, id: UUID, happened: bool) -> None:
    await _require_unchanged(request, id, request.get_field("revision"))
    await turns.resolve_turn(request.services, request.principal, id, happened=happened)


async def _require_unchanged(request: DashboardRequest, id: UUID, revision: str) -> None:
    require_unchanged(
        revision, compute_revision(await TURNS.get(request.db, request.principal, id))
    )
