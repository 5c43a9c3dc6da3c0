from fastapi import Response

from wakeline.models.queries.audit_log import ACTIONS, ActionFilter
from wakeline.models.queries.overview import MAX_COUNT, get_overview
from wakeline.models.stats.rollups import PERIODS, Period
from wakeline.receiver.dashboard.charts import build_charts
from wakeline.receiver.dashboard.list_filters import parse_filters
from wakeline.receiver.dashboard.request_context import ReadRequest
from wakeline.receiver.dashboard.routing import create_router

router = create_router()


@router.get("/")
async def show_overview(request: ReadRequest, period: Period = "24h") -> Response:
    overview = await get_overview(request.services, request.principal, period)
    return await request.render_page(
        "overview",
        overview=overview,
        charts=build_charts(overview),
        periods=PERIODS,
        max_count=MAX_COUNT,
    )


@router.get("/activity")
async def list_actions(request: ReadRequest) -> Response:
    page = await ACTIONS.list_page(
        request.db, request.principal, parse_filters(request, ActionFilter)
    )
    return await request.render_page("activity", page=page)
