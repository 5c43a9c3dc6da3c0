from typing import Annotated
from uuid import UUID

from fastapi import APIRouter, Query
from pydantic import StrictBool

from wakeline.models.db.pagination import Page
from wakeline.models.operations import turns
from wakeline.models.operations.body import Body
from wakeline.models.operations.bulk import BulkResult
from wakeline.models.operations.turns import (
    ResolveResult,
    ResolveSelection,
    Retry,
    RetrySelection,
    Selection,
)
from wakeline.models.queries.turns import TURNS, TurnDetail, TurnFilter, TurnView, get_turn_detail
from wakeline.receiver.auth import Operator, Reader, ServicesDependency

router = APIRouter(prefix="/turns", tags=["turns"])


class Resolve(Body):
    happened: StrictBool


@router.get("")
async def list_turns(
    services: ServicesDependency, principal: Reader, filters: Annotated[TurnFilter, Query()]
) -> Page[TurnView]:
    return await TURNS.list_page(services.db, principal, filters)


@router.get("/{id}")
async def get_turn(services: ServicesDependency, principal: Reader, id: UUID) -> TurnDetail:
    return await get_turn_detail(services.db, services.config_store.config, principal, id)


@router.post("/retry")
async def retry_turns(
    services: ServicesDependency, principal: Operator, selection: RetrySelection
) -> BulkResult:
    """Retry every turn that matches the filter, in log order."""
    return await turns.retry_turns(services, principal, selection)


@router.post("/cancel")
async def cancel_turns(
    services: ServicesDependency, principal: Operator, selection: Selection
) -> BulkResult:
    """Cancel every turn that matches the filter."""
    return await turns.cancel_turns(services, principal, selection)


@router.post("/resolve")
async def resolve_turns(
    services: ServicesDependency, principal: Operator, selection: ResolveSelection
) -> ResolveResult:
    """Resolve every uncertain turn that matches the filter, in log order."""
    return await turns.resolve_turns(services, principal, selection)


@router.post("/{id}/retry")
async def retry_turn(
    services: ServicesDependency, principal: Operator, id: UUID, body: Retry | None = None
) -> TurnView:
    """Resume the journal. `fresh` starts a new run, and requires `force` after a write."""
    await turns.retry_turn(services, principal, id, **vars(body or Retry()))
    return await TURNS.get(services.db, principal, id)


@router.post("/{id}/cancel")
async def cancel_turn(
    services: ServicesDependency, principal: Operator, id: UUID, body: Body | None = None
) -> TurnView:
    """Cancel the turn. A call in flight finishes first."""
    await turns.cancel_turn(services, principal, id)
    return await TURNS.get(services.db, principal, id)


@router.post("/{id}/resolve")
async def resolve_turn(
    services: ServicesDependency, principal: Operator, id: UUID, body: Resolve
) -> TurnView:
    """Record whether an uncertain turn's call happened. If it did not, it is sent again."""
    await turns.resolve_turn(services, principal, id, happened=body.happened)
    return await TURNS.get(services.db, principal, id)
