from fastapi import APIRouter

from wakeline.models.operations import recovery
from wakeline.models.operations.recovery import Recovery, RecoveryResult
from wakeline.models.queries.recovery import RecoveryReport, get_recovery_report
from wakeline.receiver.auth import Operator, Reader, ServicesDependency

router = APIRouter(prefix="/recovery", tags=["recovery"])


@router.get("")
async def get_recovery(services: ServicesDependency, principal: Reader) -> RecoveryReport:
    """List the work that is held after a restore, and the erasures and revocations to repeat."""
    return await get_recovery_report(services, principal)


@router.post("")
async def recover_database(
    services: ServicesDependency, principal: Operator, body: Recovery
) -> RecoveryResult:
    """End the hold after a restore. The held work is released, unless it is cancelled."""
    return await recovery.recover_database(services, principal, body)
