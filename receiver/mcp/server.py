"""The MCP server: origin check, bearer authentication and method dispatch."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from typing import Any

from mcp import MCPError
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS, RequestParams
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from wakeline.core.database import DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error
from wakeline.core.errors import ForbiddenError, UnauthorizedError, ValidationFailedError
from wakeline.core.http.origins import normalize_origin
from wakeline.core.http.webhook_client import WebhookClient
from wakeline.core.periodic import log_error, run_periodically
from wakeline.models.operations.subscriptions import end_stale_admin_subscriptions
from wakeline.models.services import Services
from wakeline.providers.mcp_events import DRAFT_CAPABILITY, EXTENSION, EventsError
from wakeline.receiver.auth import BEARER, require_principal
from wakeline.receiver.mcp import events, oauth, resources, tools
from wakeline.receiver.mcp.log_poller import POLL_INTERVAL_SECONDS, LogPoller
from wakeline.receiver.mcp.request_context import Handler, McpRequest, SdkContext
from wakeline.receiver.problem_details import build_problem_response

MAX_REQUEST_BYTES = 64 * 1024
_TOKEN_CHECK_INTERVAL_SECONDS = 30


class McpEndpoint:
    """The ASGI app of `/mcp`. FastAPI's error handlers turn its exceptions into responses."""

    def __init__(self, services: Services, session_manager: StreamableHTTPSessionManager) -> None:
        self._services = services
        self._session_manager = session_manager

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        self._check_origin(request)
        try:
            principal = await require_principal(request, await BEARER(request), self._services.db)
        except UnauthorizedError as error:
            response = build_problem_response(error.status, str(error))
            response.headers["www-authenticate"] = oauth.build_challenge(self._services.settings)
            await response(scope, receive, send)
        else:
            await self._session_manager.handle_request({**scope, "user": principal}, receive, send)

    def _check_origin(self, request: Request) -> None:
        """Reject an `Origin` outside the allowlist. `Host` is not trusted, due to DNS rebinding."""
        for origin in request.headers.getlist("origin"):
            if normalize_origin(origin) not in self._services.settings.mcp_origins:
                raise ForbiddenError(
                    f"The Origin {origin[:100]!r} is not allowed. "
                    "To allow it, add it to WAKELINE_ALLOWED_ORIGINS."
                )


@asynccontextmanager
async def open_mcp(services: Services, stop: asyncio.Event) -> AsyncIterator[McpEndpoint]:
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        # A separate pool, so that many concurrent streams cannot starve the admin API.
        services = replace(services, db=await enter(services.create_pool(4, timeout_seconds=5)))
        webhook_client = await enter(WebhookClient(services.settings.trusted_hosts))
        log_poller = LogPoller(services.db, stop)
        await enter(run_periodically(POLL_INTERVAL_SECONDS, log_poller.poll_log))
        # Periodic, because other receivers accept the old admin token during a rolling restart.
        end_stale_subscriptions = partial(end_stale_admin_subscriptions, services)
        await enter(run_periodically(_TOKEN_CHECK_INTERVAL_SECONDS, end_stale_subscriptions))

        server: Server[Any] = Server(
            "wakeline",
            version=version("wakeline"),
            instructions=f"Received webhooks and agent results. {tools.UNTRUSTED_DATA_NOTICE}",
            get_tool_input_schema=tools.INPUT_SCHEMAS.get,
        )
        server.middleware.append(_add_capabilities)
        create_request = partial(McpRequest, services, webhook_client, log_poller)
        for method, handler in (events.HANDLERS | tools.HANDLERS | resources.HANDLERS).items():
            server.add_request_handler(
                method, RequestParams, partial(_handle_request, create_request, handler)
            )

        session_manager = StreamableHTTPSessionManager(
            server, stateless=True, max_request_body_size=MAX_REQUEST_BYTES
        )
        await enter(session_manager.run())
        yield McpEndpoint(services, session_manager)


async def _handle_request(
    create_request: Callable[[SdkContext], McpRequest],
    handler: Handler,
    sdk_context: SdkContext,
    _params: RequestParams,
) -> HandlerResult:
    """Return the result of `handler`, converting each exception to an `MCPError`."""
    request = create_request(sdk_context)
    try:
        return await handler(request)
    except EventsError as events_error:
        error = events_error.to_wire_error(request.dialect)
        raise MCPError(error.code, error.message, error.data) from None
    except ValidationFailedError as error:
        raise MCPError(INVALID_PARAMS, str(error)) from None
    except MCPError:
        raise
    except Exception as error:
        log_error(sdk_context.method, error)
        message = (
            classify_database_error(error).description
            if isinstance(error, DATABASE_ERRORS)
            else "Internal error. See the receiver's log."
        )
        raise MCPError(INTERNAL_ERROR, message) from None


async def _add_capabilities(ctx: SdkContext, call_next: CallNext) -> HandlerResult:
    """Add the Events capabilities to the serialized result, since the SDK drops unknown ones."""
    result = await call_next(ctx)
    if ctx.method in ("initialize", "server/discover") and isinstance(result, dict):
        result["capabilities"] |= {DRAFT_CAPABILITY: {}, "extensions": {EXTENSION: {}}}
        # The SDK infers `listChanged` from `subscriptions/listen`, but these lists are static.
        for capability in ("tools", "resources"):
            result["capabilities"][capability]["listChanged"] = False
    return result
