from functools import partial
from uuid import UUID

from fastapi import Response

from wakeline.models.operations import access, deliveries
from wakeline.models.operations.deliveries import Resend, ResendSelection
from wakeline.models.queries.deliveries import (
    DELIVERIES,
    SUBSCRIPTIONS,
    DeliveryFilter,
    SubscriptionFilter,
    get_delivery_detail,
)
from wakeline.models.queries.revisions import compute_revision
from wakeline.models.tables.log_states import DeliveryState, SubscriptionState
from wakeline.receiver.dashboard.forms import require_unchanged
from wakeline.receiver.dashboard.list_filters import (
    list_choices,
    list_states,
    parse_filters,
    retry_previewed,
)
from wakeline.receiver.dashboard.request_context import (
    DashboardRequest,
    OperateRequest,
    ReadRequest,
)
from wakeline.receiver.dashboard.routing import create_router

router = create_router()


@router.get("/deliveries")
async def list_deliveries(request: ReadRequest) -> Response:
    return await request.render_page(
        "deliveries",
        page=await DELIVERIES.list_page(
            request.db, request.principal, parse_filters(request, DeliveryFilter)
        ),
        states=list_states(DeliveryState),
        destinations=await list_choices(request, "destinations"),
    )


@router.get("/deliveries/retry")
async def preview_retry(request: OperateRequest) -> Response:
    selection = parse_filters(request, ResendSelection, state="failed", force=False, dry_run=True)
    return await request.render_page(
        "retry",
        kind="deliveries",
        fresh=False,
        result=await deliveries.retry_deliveries(request.services, request.principal, selection),
        items=(await DELIVERIES.list_page(request.db, request.principal, selection)).items,
    )


@router.post("/deliveries/retry")
async def retry_selected(request: OperateRequest) -> Response:
    notice = await retry_previewed(
        request, "delivery", partial(_retry_if_unchanged, request, Resend())
    )
    return request.redirect_with_notice(notice, "/deliveries")


@router.get("/deliveries/{id}")
async def show_delivery(request: ReadRequest, id: UUID) -> Response:
    return await request.render_page(
        "delivery", delivery=await get_delivery_detail(request.db, request.principal, id)
    )


@router.post("/deliveries/{id}/retry")
async def retry_delivery(request: OperateRequest, id: UUID) -> Response:
    await _retry_if_unchanged(
        request, request.parse_form(Resend), id, request.get_field("revision")
    )
    return request.redirect_with_notice("Sending it now, under the same id.")


async def _retry_if_unchanged(
    request: DashboardRequest, options: Resend, id: UUID, revision: str
) -> None:
    require_unchanged(
        revision, compute_revision(await DELIVERIES.get(request.db, request.principal, id))
    )
    await deliveries.retry_delivery(request.services, request.principal, id, force=options.force)


@router.get("/subscriptions")
async def list_subscriptions(request: ReadRequest) -> Response:
    return await request.render_page(
        "subscriptions",
        page=await SUBSCRIPTIONS.list_page(
            request.db, request.principal, parse_filters(request, SubscriptionFilter)
        ),
        states=list_states(SubscriptionState),
        mcp_url=f"{request.services.settings.base_url}/mcp",
    )


@router.post("/subscriptions/{id}/end")
async def end_subscription(request: OperateRequest, id: UUID) -> Response:
    await access.end_subscription(request.services, request.principal, id)
    return request.redirect_with_notice(
        "Ended. To keep the client from subscribing again, revoke its key."
    )
