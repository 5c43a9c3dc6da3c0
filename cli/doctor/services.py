"""Checks of PostgreSQL, Redis and Wakeline's own processes."""

import time
from collections.abc import AsyncIterator

import httpx2

from wakeline.cli.doctor.check_result import CheckResult, CheckStatus
from wakeline.core.database import Queries
from wakeline.core.errors import WakelineError
from wakeline.core.principal import ADMIN
from wakeline.core.settings import Settings
from wakeline.models.db import diagnostics
from wakeline.models.health import probes
from wakeline.models.health.monitor import HealthMonitor
from wakeline.models.health.problems import ProblemCode
from wakeline.models.queries.overview import list_failing_servers
from wakeline.models.spec.config import SPEC_MODELS, Config
from wakeline.models.stats import worker_heartbeats
from wakeline.providers.json_codec import get_path

_SKEW_WARNING_SECONDS = 2
_SKEW_FAILURE_SECONDS = 60


async def check_database(db: Queries) -> CheckResult:
    facts = await diagnostics.get_server_settings(db)
    if facts["read_only"]:
        detail = "It is read-only. Point WAKELINE_DATABASE_URL at the primary server."
        return CheckResult("database", CheckStatus.FAILED, detail)
    if not facts["fsync"]:
        detail = "fsync is off, so a power cut can lose acknowledged events. Turn it on."
        return CheckResult("database", CheckStatus.FAILED, detail)
    if not facts["full_page_writes"]:
        detail = "full_page_writes is off. Turn it on, unless the storage prevents torn pages."
        return CheckResult("database", CheckStatus.WARNING, detail)
    if not facts["autovacuum"]:
        detail = "autovacuum is off, so pruned and erased rows stay on disk. Turn it on."
        return CheckResult("database", CheckStatus.WARNING, detail)
    usage = f"{facts['connections']} of {facts['max_connections']} connections in use"
    if facts["connections"] > 0.8 * facts["max_connections"]:
        return CheckResult(
            "database", CheckStatus.WARNING, f"{usage}. Raise max_connections, or add a pooler."
        )
    return CheckResult(
        "database", CheckStatus.OK, f"PostgreSQL {facts['version']}, fsync on, {usage}"
    )


async def check_schema(db: Queries) -> CheckResult:
    if not await diagnostics.is_schema_current(db):
        detail = "The schema is not this version's. Run `wakeline migrate`."
        return CheckResult("schema", CheckStatus.FAILED, detail)
    if missing := await probes.list_missing_schema_objects(db):
        detail = f"The schema was changed, and lacks {', '.join(missing[:10])}. Undo that change."
        return CheckResult("schema", CheckStatus.FAILED, detail)
    return CheckResult("schema", CheckStatus.OK, "up to date")


async def check_problems(monitor: HealthMonitor) -> list[CheckResult]:
    monitor.request_thorough_check()
    return [
        CheckResult(
            problem.code.replace("_", " "),
            CheckStatus.FAILED,
            f"{problem.summary} {problem.detail or ''}".strip(),
        )
        for problem in await monitor.list_problems()
    ]


async def check_clock(db: Queries) -> CheckResult:
    before, database_time, after = time.time(), await diagnostics.get_database_time(db), time.time()
    skew = max(before - database_time, database_time - after, 0)
    if skew < _SKEW_WARNING_SECONDS:
        return CheckResult("clock", CheckStatus.OK, "agrees with the database's")
    detail = f"It is {skew:,.0f} s from the database's, and signatures expire. Turn NTP on."
    status = CheckStatus.WARNING if skew < _SKEW_FAILURE_SECONDS else CheckStatus.FAILED
    return CheckResult("clock", status, detail)


def check_redis(settings: Settings) -> CheckResult:
    try:
        problem = probes.probe_redis(settings.get_required("redis_url"))
    except WakelineError as error:
        return CheckResult("redis", CheckStatus.FAILED, str(error))
    if problem:
        return CheckResult(
            "redis", CheckStatus.FAILED, f"{problem} {ProblemCode.REDIS_UNUSABLE.summary}"
        )
    return CheckResult("redis", CheckStatus.OK, "usable")


async def check_receiver(settings: Settings) -> AsyncIterator[CheckResult]:
    url = settings.base_url
    check = "public URL" if settings.public_url else "receiver"
    try:
        async with httpx2.AsyncClient(timeout=5, trust_env=bool(settings.public_url)) as http:
            response = await http.get(f"{url}/readyz")
    except (httpx2.TransportError, httpx2.InvalidURL) as error:
        detail = f"{url} is unreachable ({type(error).__name__}: {error}). Start a receiver"
        if settings.public_url:
            yield CheckResult(check, CheckStatus.FAILED, f"{detail}, or check its proxy and DNS.")
        else:  # this may be a worker's machine
            yield CheckResult(check, CheckStatus.WARNING, f"{detail}, or set WAKELINE_PUBLIC_URL.")
        return
    if response.headers.get("content-type") == "application/problem+json":
        detail = f"{url} is not ready. {get_path(response.json(), 'detail')}"
        yield CheckResult(check, CheckStatus.FAILED, detail)
        return
    if not response.content.startswith(b'{"status":"ready"'):
        detail = f"{url}/readyz returned {response.status_code}, but not Wakeline's ready response."
        yield CheckResult(
            check, CheckStatus.FAILED, f"{detail} Check the receiver's log, and its proxy."
        )
        return
    yield CheckResult(check, CheckStatus.OK, f"ready at {url}")
    if not url.startswith("https://"):
        detail = "Most providers post only to https. Set WAKELINE_PUBLIC_URL to an https URL."
        yield CheckResult("public URL", CheckStatus.WARNING, detail)


async def check_workers(db: Queries) -> CheckResult:
    live_workers = await worker_heartbeats.list_live_workers(db)
    if not live_workers:
        return CheckResult(
            "workers", CheckStatus.WARNING, "None is running. Start `wakeline worker` or `run`."
        )
    versions = ", ".join(sorted({worker.version for worker in live_workers}))
    return CheckResult(
        "workers", CheckStatus.OK, f"{len(live_workers)} alive, of version {versions}"
    )


def check_config(config: Config) -> CheckResult:
    if not config.sources:
        return CheckResult(
            "config", CheckStatus.WARNING, "There is no source. Run `wakeline apply`."
        )
    return CheckResult(
        "config",
        CheckStatus.OK,
        ", ".join(f"{kind}: {len(config.get_section(kind))}" for kind in SPEC_MODELS),
    )


async def check_failing_servers(db: Queries) -> list[CheckResult]:
    """Report the servers that turns wait for: one may list its tools yet reject every call."""
    return [
        CheckResult(
            f"server {server.name}",
            CheckStatus.FAILED,
            f"Waiting turns: {server.waiting_turns}. {server.reason or ''}",
        )
        for server in await list_failing_servers(db, ADMIN)
    ]
