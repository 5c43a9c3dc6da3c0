from typing import Annotated
from uuid import UUID

from fastapi import Query, Response

from wakeline.models.operations import agents, conversations, erasure
from wakeline.models.operations.conversations import Pause
from wakeline.models.queries.conversations import CONVERSATIONS
from wakeline.models.queries.timelines import load_small_bodies
from wakeline.models.queries.transcripts import (
    CONVERSATIONS_BY_KEY_SUBSTRING,
    KeySearch,
    load_latest_bodies,
    read_transcript,
)
from wakeline.models.queries.turns import APPROVALS, ApprovalFilter
from wakeline.receiver.dashboard.list_filters import list_choices, parse_filters
from wakeline.receiver.dashboard.request_context import OperateRequest, ReadRequest
from wakeline.receiver.dashboard.routing import create_router
from wakeline.receiver.dashboard.template_filters import format_count

router = create_router()


@router.get("/conversations")
async def list_conversations(request: ReadRequest) -> Response:
    page = await CONVERSATIONS_BY_KEY_SUBSTRING.list_page(
        request.db, request.principal, parse_filters(request, KeySearch)
    )
    return await request.render_page(
        "conversations",
        page=page,
        bodies=await load_latest_bodies(request.db, page.items),
        sources=await list_choices(request, "sources"),
        agents=await list_choices(request, "triggers", "agent"),
    )


@router.get("/conversations/{id}")
async def show_conversation(
    request: ReadRequest, id: UUID, before: Annotated[int | None, Query(ge=0, lt=2**63)] = None
) -> Response:
    db, principal = request.db, request.principal
    conversation = await CONVERSATIONS.get(db, principal, id)
    transcript = await read_transcript(db, request.config, principal, id, before)
    approvals = await APPROVALS.list_page(
        db, principal, ApprovalFilter(conversation=conversation.key)
    )
    return await request.render_page(
        "conversation",
        conversation=conversation,
        transcript=transcript,
        bodies=await load_small_bodies(db, [*exchange.events for exchange in transcript.exchanges]),
        approvals={approval.turn_id: approval for approval in approvals.items},
    )


@router.post("/conversations/{id}/pause")
async def pause_conversation(request: OperateRequest, id: UUID) -> Response:
    options = request.parse_form(Pause)
    await conversations.pause_conversation(
        request.services,
        request.principal,
        id,
        takeover=options.takeover,
        duration=options.pause_for,
    )
    return request.redirect_with_notice(
        "The conversation is yours." if options.takeover else "Paused. Its events wait."
    )


@router.post("/conversations/{id}/resume")
async def resume_conversation(request: OperateRequest, id: UUID) -> Response:
    await conversations.resume_conversation(request.services, request.principal, id)
    return request.redirect_with_notice("Resumed.")


@router.post("/conversations/{id}/erase")
async def erase_conversation(request: OperateRequest, id: UUID) -> Response:
    erased = await erasure.erase_conversation(request.services, request.principal, id)
    text = (
        f"Erased {format_count(erased.events, 'event')} and {format_count(erased.turns, 'turn')}."
    )
    if erased.delivered_to:
        text += f" Copies had been delivered to {', '.join(erased.delivered_to[:10])}."
    return request.redirect_with_notice(text)


@router.get("/agents")
async def list_agents(request: ReadRequest) -> Response:
    views = await agents.list_agents(request.services, request.principal)
    return await request.render_page("agents", agents=views, specs=request.config.agents)


@router.post("/agents/pause")
async def pause_agents(request: OperateRequest) -> Response:
    views = await agents.set_all_agents_paused(request.services, request.principal, paused=True)
    return request.redirect_with_notice(f"Paused {format_count(len(views), 'agent')}. Events wait.")


@router.post("/agents/resume")
async def resume_agents(request: OperateRequest) -> Response:
    views = await agents.set_all_agents_paused(request.services, request.principal, paused=False)
    return request.redirect_with_notice(f"Resumed {format_count(len(views), 'agent')}.")


@router.post("/agents/{name}/pause")
async def pause_agent(request: OperateRequest, name: str) -> Response:
    await agents.set_agent_paused(request.services, request.principal, name, paused=True)
    return request.redirect_with_notice(f"Paused {name}. Its events wait.")


@router.post("/agents/{name}/resume")
async def resume_agent(request: OperateRequest, name: str) -> Response:
    await agents.set_agent_paused(request.services, request.principal, name, paused=False)
    return request.redirect_with_notice(f"Resumed {name}.")
