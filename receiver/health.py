"""Unauthenticated liveness and readiness probes, and the authenticated metrics endpoint."""

from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from prometheus_client.core import Metric

from wakeline.core.database_faults import SCHEMA_ERRORS
from wakeline.core.errors import UnavailableError
from wakeline.core.principal import Principal
from wakeline.models.queries import metrics
from wakeline.receiver.auth import ServicesDependency, build_scope_dependency

router = APIRouter(tags=["health"])


# `name` determines the OpenAPI operation id, which is public.
@router.get("/healthz", name="alive")
async def check_liveness() -> dict[str, str]:
    return {"status": "alive"}


@router.get("/readyz", name="ready")
async def check_readiness(services: ServicesDependency) -> dict[str, Any]:
    """Return 200 if an event can be stored, with any other `problems`. Otherwise return 503."""
    body = await services.health.build_ready_body()
    if fault := services.health.ingest_fault:
        raise UnavailableError(fault.description)
    return body


class _StaticCollector(list[Metric]):
    def collect(self) -> list[Metric]:
        return self


@router.get("/metrics", response_class=Response)
async def get_metrics(
    services: ServicesDependency, principal: Annotated[Principal, build_scope_dependency("metrics")]
) -> Response:
    """Return the metrics of all receivers and workers, in the Prometheus text format."""
    principal.require_all_sources()
    problems = await services.health.list_problems()
    collector = _StaticCollector(metrics.build_problem_gauges(problems))
    with suppress(*SCHEMA_ERRORS):  # then the scrape has only the cause
        collector += await metrics.collect_metrics(services.db, services.config_store.config)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_PLAIN_0_0_4)
