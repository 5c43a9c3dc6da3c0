from typing import Annotated

from fastapi import APIRouter, Query

from wakeline.models.db.pagination import Page
from wakeline.models.queries import overview
from wakeline.models.queries.audit_log import ACTIONS, ActionFilter, ActionView
from wakeline.models.queries.overview import Overview
from wakeline.models.stats.rollups import Period
from wakeline.receiver.auth import Reader, ServicesDependency

router = APIRouter(tags=["overview"])


@router.get("/overview")
async def get_overview(
    services: ServicesDependency, principal: Reader, period: Period = "24h"
) -> Overview:
    """Return what needs an operator, the backlog, and `period`'s totals, which lag by seconds."""
    return await overview.get_overview(services, principal, period)


@router.get("/actions")
async def list_actions(
    services: ServicesDependency, principal: Reader, filters: Annotated[ActionFilter, Query()]
) -> Page[ActionView]:
    """List the audit log: each operator action and its actor."""
    return await ACTIONS.list_page(services.db, principal, filters)
