"""The admin API."""

from typing import Any

from fastapi import APIRouter, Depends, Request

from wakeline.core.errors import ValidationFailedError
from wakeline.receiver.api import (
    approvals,
    config,
    conversations,
    deliveries,
    events,
    keys,
    overview,
    recovery,
    turns,
)
from wakeline.receiver.auth import AuthenticatedPrincipal, Reader


async def _reject_ignored_query(request: Request, principal: AuthenticatedPrincipal) -> None:
    """Reject a query on a write: ignoring `?dry_run=true` or a filter would change too much."""
    if request.method != "GET" and request.query_params:
        raise ValidationFailedError(
            f"A {request.method} takes no query. Put its fields in the JSON body."
        )


router = APIRouter(prefix="/api/v1", dependencies=[Depends(_reject_ignored_query)])
for module in (
    overview,
    events,
    turns,
    approvals,
    conversations,
    config,
    keys,
    deliveries,
    recovery,
):
    router.include_router(module.router)


@router.get("/openapi.json", include_in_schema=False)
async def describe_api(request: Request, principal: Reader) -> Any:
    return request.app.openapi()
