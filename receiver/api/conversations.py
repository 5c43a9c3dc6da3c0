from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Query
from pydantic import Field

from wakeline.models.db.pagination import Label, Page
from wakeline.models.operations import agents, conversations, erasure
from wakeline.models.operations.body import Body
from wakeline.models.operations.conversations import Pause
from wakeline.models.queries.conversations import (
    CONVERSATIONS,
    AgentView,
    ConversationFilter,
    ConversationView,
)
from wakeline.models.spec.fields import Name
from wakeline.receiver.auth import Operator, Reader, ServicesDependency

router = APIRouter(tags=["conversations"])


class Keyed(Body):
    source: Name | None = Field(None, description="Required if several sources have the key.")
    key: Label


@router.get("/conversations")
async def list_conversations(
    services: ServicesDependency, principal: Reader, filters: Annotated[ConversationFilter, Query()]
) -> Page[ConversationView]:
    return await CONVERSATIONS.list_page(services.db, principal, filters)


@router.get("/conversations/{id}")
async def get_conversation(
    services: ServicesDependency, principal: Reader, id: UUID
) -> ConversationView:
    return await CONVERSATIONS.get(services.db, principal, id)


@router.post("/conversations/{id}/pause")
async def pause_conversation(
    services: ServicesDependency, principal: Operator, id: UUID, body: Pause | None = None
) -> ConversationView:
    """Pause it, so its events wait. With `takeover`, they join the history and start no turn."""
    body = body or Pause()
    await conversations.pause_conversation(
        services, principal, id, takeover=body.takeover, duration=body.pause_for
    )
    return await CONVERSATIONS.get(services.db, principal, id)


@router.post("/conversations/{id}/resume")
async def resume_conversation(
    services: ServicesDependency, principal: Operator, id: UUID
) -> ConversationView:
    await conversations.resume_conversation(services, principal, id)
    return await CONVERSATIONS.get(services.db, principal, id)


@router.post("/conversations/{id}/erase")
async def erase_conversation(
    services: ServicesDependency, principal: Operator, id: UUID, body: Body | None = None
) -> erasure.Erasure:
    """Permanently erase every copy of its text and its key. Unfinished turns are cancelled."""
    return await erasure.erase_conversation(services, principal, id)


@router.post("/conversations/erase")
async def erase_key(
    services: ServicesDependency, principal: Operator, body: Keyed
) -> erasure.Erasure:
    """Erase a conversation by its exact key, including events that matched no trigger."""
    return await erasure.erase_key(services, principal, body.source, body.key)


@router.get("/agents", tags=["agents"])
async def get_agents(services: ServicesDependency, principal: Reader) -> Page[AgentView]:
    return Page(items=await agents.list_agents(services, principal), next=None)


@router.post("/agents/pause", tags=["agents"])
async def pause_agents(
    services: ServicesDependency, principal: Operator, body: Body | None = None
) -> Page[AgentView]:
    """Pause every agent, in one transaction."""
    views = await agents.set_all_agents_paused(services, principal, paused=True)
    return Page(items=views, next=None)


@router.post("/agents/resume", tags=["agents"])
async def resume_agents(
    services: ServicesDependency, principal: Operator, body: Body | None = None
) -> Page[AgentView]:
    """Resume every agent, including those that were paused individually."""
    views = await agents.set_all_agents_paused(services, principal, paused=False)
    return Page(items=views, next=None)


@router.post("/agents/{name}/pause", tags=["agents"])
async def pause_agent(services: ServicesDependency, principal: Operator, name: str) -> AgentView:
    """Pause the agent: no turn starts, and running ones stop before their next request or call."""
    return await agents.set_agent_paused(services, principal, name, paused=True)


@router.post("/agents/{name}/resume", tags=["agents"])
async def resume_agent(services: ServicesDependency, principal: Operator, name: str) -> AgentView:
    return await agents.set_agent_paused(services, principal, name, paused=False)
