"""The worker process: its pools, its queue consumers and its maintenance tasks."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial

import structlog

from wakeline.core.http.webhook_client import WebhookClient
from wakeline.core.settings import Settings
from wakeline.core.wakeups import Queue
from wakeline.models.auth.oauth_client_store import OAuthClientStore
from wakeline.models.routing.router import Router
from wakeline.models.services import Services, open_services
from wakeline.models.stats.worker_heartbeats import MISSING_KEY
from wakeline.models.turns.tool_listings import ToolListingStore
from wakeline.worker import maintenance
from wakeline.worker.blocked_loop import BlockedLoopGuard
from wakeline.worker.broker import consume_queues
from wakeline.worker.deliveries.pool import DeliveryPool
from wakeline.worker.feeds.pool import FeedPool
from wakeline.worker.health_server import serve_health
from wakeline.worker.jobs import Job
from wakeline.worker.mcp_client.servers import Servers
from wakeline.worker.turns.pool import TurnPool
from wakeline.worker.turns.resources import TurnResources
from wakeline.worker.turns.tool_threads import TrackingExecutor

_MAX_THREADS = 128  # outside turns, whose calls get a thread each

log = structlog.get_logger()


async def serve(settings: Settings, stop: asyncio.Event, health_port: int | None = None) -> None:
    """Work until `stop` is set. Then let calls in flight finish, and requeue the other turns."""
    asyncio.get_running_loop().set_default_executor(TrackingExecutor(_MAX_THREADS))
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        services = await enter(open_services(settings))
        oauth_store = OAuthClientStore(services.db, settings.cipher)
        listing_store = ToolListingStore(services.db, settings.cipher)
        servers = await enter(Servers(services.config_store, oauth_store, listing_store))
        router = Router(
            await enter(services.create_pool(size=1)),
            services.config_store,
            services.restore_detector,
            on_ready=partial(services.wakeups.send, Queue.ROUTE),
        )
        turn_db = await enter(services.create_pool(size=10))
        turns = await enter(TurnPool(TurnResources(services, turn_db, servers)))
        webhook_client = await enter(WebhookClient(settings.trusted_hosts))
        delivery_db = await enter(services.create_pool(size=4))
        deliveries = DeliveryPool(services, delivery_db, webhook_client)
        await enter(BlockedLoopGuard(services, turns.name, turns.lease_keeper.leases))

        functions: dict[Queue, Callable[[], Awaitable[None]]] = {
            Queue.ROUTE: partial(_route_events, services, router),
            Queue.TURNS: turns.claim,
            Queue.DELIVERIES: deliveries.claim,
        }
        jobs = [
            Job(queue, partial(_run_with_all_keys, services, stop, function))
            for queue, function in functions.items()
        ]
        for job in jobs:
            services.wakeups.local_consumers[job.queue] = job.request_run
            stack.callback(job.cancel)
        find_problem = partial(_find_problem, services, jobs)
        if health_port:
            await enter(serve_health(services, health_port, stop, find_problem))
        await enter(consume_queues(settings.get_required("redis_url"), jobs))
        await enter(maintenance.run_tasks(services, turns.name, find_problem))
        async with FeedPool(services, servers, turns.name):
            log.info("worker started", name=turns.name)
            await stop.wait()
        await asyncio.gather(turns.drain(), deliveries.drain())


async def _route_events(services: Services, router: Router) -> None:
    routed = await router.route_batch()
    for delay in routed.turn_delays:
        services.wakeups.send_after(delay, Queue.TURNS)
    if routed.has_deliveries:
        services.wakeups.send(Queue.DELIVERIES)
    if routed.has_more:
        services.wakeups.send(Queue.ROUTE)


async def _run_with_all_keys(
    services: Services, stop: asyncio.Event, function: Callable[[], Awaitable[None]]
) -> None:
    """Block while another worker has a secret key that this one needs, then call `function`."""
    while await services.config_store.is_missing_key(services.db):
        if stop.is_set():
            return
        await asyncio.sleep(0.5)
    await function()


async def _find_problem(services: Services, jobs: Sequence[Job]) -> str | None:
    if await services.config_store.is_missing_key(services.db):
        return MISSING_KEY
    return next((job.problem for job in jobs if job.problem), None)
