"""The `events/*` methods."""

from mcp import MCPError, Method
from mcp.shared.inbound import decode_header_value
from mcp_types import HEADER_MISMATCH
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import RootModel

from wakeline.models.deliveries.event_filter import Selection
from wakeline.models.operations.subscriptions import SubscriptionService
from wakeline.models.subscriptions import cursors, event_types, log_reader, payloads
from wakeline.models.subscriptions.cursors import Cursor, ReadStart
from wakeline.models.subscriptions.log_reader import MAX_PAGE_EVENTS, EventPage
from wakeline.providers import mcp_events
from wakeline.providers.mcp_events import EventsError
from wakeline.receiver.mcp.request_context import Deadline, HandlersByMethod, Json, McpRequest
from wakeline.receiver.problem_details import validate_input

DEFAULT_POLL_LIMIT = 100
NEXT_POLL_MS = 1000
DEFAULT_HEARTBEAT_MS = 30_000
HEARTBEAT_RANGE_MS = (100, 60_000)


_RawParams = RootModel[Json]
_NOTIFICATIONS = {
    name: Method(name, _RawParams)
    for name in (mcp_events.ACTIVE, mcp_events.EVENT, mcp_events.HEARTBEAT, mcp_events.TERMINATED)
}


async def list_event_types(request: McpRequest) -> Json:
    request.require_scope("subscribe")
    return mcp_events.ListResult(
        events=event_types.list_event_types(await request.load_config(), request.principal)
    ).to_wire()


async def poll_events(request: McpRequest) -> Json:
    params = _parse_params(request, mcp_events.PollParams)
    selection, start = await _resolve_selection_and_start(request, params)
    if params.cursor is None:  # return only the position, even if an event was stored since
        page = EventPage(start, [], start.cursor, has_more=False)
    else:
        limit = params.max_events or DEFAULT_POLL_LIMIT
        page = await log_reader.read_page(request.services.db, selection, start, limit)
    return mcp_events.PollResult(
        events=[payloads.build_occurrence(event) for event in page.events],
        cursor=str(page.through),
        truncated=page.start.truncated,
        has_more=page.has_more,
        next_poll_ms=NEXT_POLL_MS,
    ).to_wire()


async def stream_events(request: McpRequest) -> Json:
    params = _parse_params(request, mcp_events.StreamParams)
    selection, start = await _resolve_selection_and_start(request, params)
    heartbeat_ms = mcp_events.clamp_duration_ms(
        params.heartbeat_ms, DEFAULT_HEARTBEAT_MS, *HEARTBEAT_RANGE_MS
    )
    heartbeat = Deadline(heartbeat_ms / 1000)
    meta = {"_meta": {mcp_events.STREAM_ID: request.sdk_context.request_id}}

    async def notify(method: str, message: Json) -> None:
        await request.sdk_context.session.notify(_NOTIFICATIONS[method], _RawParams(message | meta))
        heartbeat.restart()

    async def notify_active(position: ReadStart) -> None:
        active = mcp_events.Active(
            cursor=str(position.cursor), truncated=position.truncated, heartbeat_ms=heartbeat_ms
        )
        await notify(mcp_events.ACTIVE, active.to_wire())

    with request.log_poller.acquire_stream_slot(request.principal):
        await notify_active(start)
        start = ReadStart(start.cursor)
        try:
            async for page in request.follow_log(
                selection, start, heartbeat.get_remaining_seconds, MAX_PAGE_EVENTS
            ):
                await _build_selection(request, params)  # raises if the source was removed
                if page.start.truncated:
                    await notify_active(page.start)
                for event in page.events:
                    cursor = {"cursor": str(Cursor.from_event(event))}
                    await notify(mcp_events.EVENT, payloads.build_occurrence(event) | cursor)
                if not heartbeat.get_remaining_seconds():
                    await notify(
                        mcp_events.HEARTBEAT,
                        mcp_events.Heartbeat(cursor=str(page.through)).to_wire(),
                    )
        except EventsError as error:
            await notify(
                mcp_events.TERMINATED,
                mcp_events.StreamErrorParams(error=error.to_wire_error(request.dialect)).to_wire(),
            )
    return meta


async def subscribe(request: McpRequest) -> Json:
    params = _parse_params(request, mcp_events.SubscribeParams)
    return (
        await _create_subscription_service(request).subscribe(
            params, await _build_selection(request, params)
        )
    ).to_wire()


async def unsubscribe(request: McpRequest) -> Json:
    await _create_subscription_service(request).unsubscribe(
        _parse_params(request, mcp_events.UnsubscribeParams)
    )
    return {}


HANDLERS: HandlersByMethod = {
    mcp_events.LIST: list_event_types,
    mcp_events.POLL: poll_events,
    mcp_events.STREAM: stream_events,
    mcp_events.SUBSCRIBE: subscribe,
    mcp_events.UNSUBSCRIBE: unsubscribe,
}


def _create_subscription_service(request: McpRequest) -> SubscriptionService:
    return SubscriptionService(
        request.services, request.webhook_client, request.principal, request.dialect
    )


async def _build_selection(request: McpRequest, params: mcp_events.EventSelector) -> Selection:
    return event_types.build_selection(
        await request.load_config(), request.principal, params.name, params.arguments
    )


async def _resolve_selection_and_start(
    request: McpRequest, params: mcp_events.Resumable
) -> tuple[Selection, ReadStart]:
    selection = await _build_selection(request, params)
    start = await cursors.resolve_start(
        request.services.db, selection, params.cursor, params.max_age_ms
    )
    return selection, start


def _parse_params[Params: mcp_events.EventSelector](
    request: McpRequest, model: type[Params]
) -> Params:
    """Return the params as `model`. The SDK's validation error would not name the field."""
    request.require_scope("subscribe")
    params = validate_input(model, request.params)
    # A gateway may have authorized the request by its Mcp-Name. Draft clients omit that.
    name_header = request.sdk_context.request and request.sdk_context.request.headers.get(
        "mcp-name"
    )
    is_header_required = (
        request.dialect == "beta"
        and request.sdk_context.protocol_version in MODERN_PROTOCOL_VERSIONS
    )
    if (name_header or is_header_required) and decode_header_value(name_header) != params.name:
        raise MCPError(HEADER_MISMATCH, "The Mcp-Name header must equal `params.name`.")
    return params
