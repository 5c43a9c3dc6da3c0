"""Routing a stored event again."""

from uuid import UUID

from wakeline.core.principal import Principal
from wakeline.core.wakeups import Queue
from wakeline.models.queries.events import EVENTS
from wakeline.models.routing import reroute
from wakeline.models.services import Services


async def reroute_event(services: Services, principal: Principal, event_id: UUID) -> list[str]:
    """Route the event under the current config. Return the names of newly matched triggers."""
    await EVENTS.get(services.db, principal, event_id)  # raises unless `principal` can access it
    triggers = await reroute.reroute_event(services.db, services.config_store, principal, event_id)
    services.wakeups.send(Queue.TURNS, Queue.ROUTE, Queue.DELIVERIES)
    return triggers
