"""The receiver's ASGI application: webhook ingress, admin API, dashboard and `/mcp`."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from wakeline.core.periodic import flush_periodically
from wakeline.core.wakeups import Queue
from wakeline.models.events.rejections import RejectionCounter
from wakeline.models.services import Services
from wakeline.receiver import api, health
from wakeline.receiver.authenticator import Authenticator
from wakeline.receiver.dashboard import add_dashboard
from wakeline.receiver.http_protocol import MAX_API_BODY_BYTES
from wakeline.receiver.mcp import oauth, server
from wakeline.receiver.problem_details import register_error_handlers
from wakeline.receiver.request_buffering import buffer_request_bodies
from wakeline.receiver.webhooks.body_buffer import BodyBuffer
from wakeline.receiver.webhooks.duplicate_counter import DuplicateCounter
from wakeline.receiver.webhooks.group_commit import GroupCommitWriter
from wakeline.receiver.webhooks.ingress import WEBHOOK_PATH_PREFIX, Ingress


@asynccontextmanager
async def open_app(services: Services, stop: asyncio.Event | None = None) -> AsyncIterator[ASGIApp]:
    """Yield the ASGI application, with its connection pools and background tasks running.

    Setting `stop` ends the MCP streams, which would otherwise delay shutdown until its timeout.
    """
    app = FastAPI(title="Wakeline", version=version("wakeline"), openapi_url=None)
    app.state.services = services
    app.state.authenticator = authenticator = Authenticator(services)
    register_error_handlers(app)
    app.include_router(health.router)
    app.include_router(api.router)
    add_dashboard(app)

    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        writer_db = await enter(services.create_pool(size=1, timeout_seconds=2))
        writer = GroupCommitWriter(writer_db, partial(services.wakeups.send, Queue.ROUTE))
        rejections, duplicates = RejectionCounter(), DuplicateCounter()
        for counter in (rejections, duplicates):
            await enter(flush_periodically(partial(counter.flush, services.db)))
        await enter(flush_periodically(authenticator.throttle.flush_log))
        mcp_endpoint = await enter(server.open_mcp(services, stop or asyncio.Event()))
        app.router.routes += [Route(oauth.MCP_PATH, mcp_endpoint), *oauth.build_routes(services)]
        body_buffer = BodyBuffer()
        ingress = Ingress(services, writer, rejections, duplicates, body_buffer)
        buffered_app = buffer_request_bodies(app, body_buffer, MAX_API_BODY_BYTES)

        async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
            handler = ingress if scope["path"].startswith(WEBHOOK_PATH_PREFIX) else buffered_app
            await handler(scope, receive, send)

        yield dispatch_request
