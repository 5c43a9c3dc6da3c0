"""Listing, pausing and resuming agents. An agent may serve any source, so all must be visible."""

from wakeline.core.errors import NotFoundError
from wakeline.core.principal import Principal
from wakeline.core.wakeups import Queue
from wakeline.models.audit import record_action
from wakeline.models.queries import conversations
from wakeline.models.queries.conversations import AgentView
from wakeline.models.services import Services
from wakeline.models.turns import agent_state


async def list_agents(services: Services, principal: Principal) -> list[AgentView]:
    principal.require_all_sources()
    config = await services.config_store.load_current(services.db)
    return await conversations.list_agents(services.db, config)


async def set_agent_paused(
    services: Services, principal: Principal, name: str, *, paused: bool
) -> AgentView:
    """Pause or resume the agent `name`, and return its new state."""
    principal.require_all_sources()
    async with services.db.transaction() as tx:
        config = await services.config_store.load_current(tx)
        if name not in config.agents:
            raise NotFoundError(f"There is no agent named {name!r}.")
        await agent_state.set_agent_paused_flag(tx, name, paused)
        await record_action(tx, principal, "agent.pause" if paused else "agent.resume", name)
    services.wakeups.send(Queue.TURNS)
    agents = await conversations.list_agents(services.db, config)
    return next(agent for agent in agents if agent.name == name)


async def set_all_agents_paused(
    services: Services, principal: Principal, *, paused: bool
) -> list[AgentView]:
    """Pause or resume every configured agent in one transaction, and return their new states."""
    principal.require_all_sources()
    async with services.db.transaction() as tx:
        config = await services.config_store.load_current(tx)
        for name in sorted(config.agents):  # one lock order, so concurrent calls cannot deadlock
            await agent_state.set_agent_paused_flag(tx, name, paused)
            await record_action(tx, principal, "agent.pause" if paused else "agent.resume", name)
    services.wakeups.send(Queue.TURNS)
    return await conversations.list_agents(services.db, config)
