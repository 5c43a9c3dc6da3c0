from fastapi import Response

from wakeline.models.operations.recovery import Recovery, recover_database
from wakeline.models.queries.recovery import get_recovery_report
from wakeline.receiver.dashboard.request_context import OperateRequest, ReadRequest
from wakeline.receiver.dashboard.routing import create_router
from wakeline.receiver.dashboard.template_filters import format_count
from wakeline.receiver.problem_details import validate_input

router = create_router()


@router.get("/recovery")
async def show_recovery(request: ReadRequest) -> Response:
    report = await get_recovery_report(request.services, request.principal)
    return await request.render_page("recovery", report=report)


@router.post("/recovery/release")
async def release_work(request: OperateRequest) -> Response:
    await recover_database(request.services, request.principal, Recovery())
    return request.redirect_with_notice("The held work is released.", "/")


@router.post("/recovery/cancel")
async def cancel_work(request: OperateRequest) -> Response:
    recovery = validate_input(Recovery, {"cancel_received_before": request.get_field("before")})
    result = await recover_database(request.services, request.principal, recovery)
    notice = (
        f"Cancelled {format_count(result.cancelled_turns, 'turn')}, and set "
        f"{format_count(result.set_aside_events, 'event')} aside."
    )
    if result.is_released:
        return request.redirect_with_notice(f"{notice} The hold has ended.", "/")
    return request.redirect_with_notice(f"{notice} More remain, and are still held.", "/recovery")
