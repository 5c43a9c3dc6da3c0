"""Runs the probes, and names each fault by its cause."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from wakeline.core.database import DATABASE_ERRORS, Database
from wakeline.core.database_faults import DatabaseFault, classify_database_error
from wakeline.models.config.store import ConfigStore
from wakeline.models.health import probes
from wakeline.models.health.problems import Problem, ProblemCode
from wakeline.models.restores.detection import IS_HELD
from wakeline.models.stats.worker_heartbeats import list_live_workers
from wakeline.providers.presets.base import MIB

_CACHE_SECONDS = 1  # anyone may call /readyz
_DATABASE_TIMEOUT_SECONDS = 3
_REDIS_TIMEOUT_SECONDS = 1
_MAX_LISTED_NAMES = 5

_CODES_BY_FAULT = {
    DatabaseFault.DISK_FULL: ProblemCode.DISK_FULL,
    DatabaseFault.READ_ONLY: ProblemCode.READ_ONLY,
    DatabaseFault.SCHEMA_DRIFT: ProblemCode.SCHEMA_DRIFT,
}


class HealthMonitor:
    def __init__(self, db: Database, config_store: ConfigStore, redis_url: str | None) -> None:
        self.ingest_fault: DatabaseFault | None = None  # as of the last `list_problems`
        self._db = db
        self._config_store = config_store
        self._redis_url = redis_url
        self._check: asyncio.Task[list[Problem]] | None = None
        self._expires_at = 0.0
        self._needs_large_write = False

    def request_thorough_check(self) -> None:
        """Call after a failed write. On a full disk, a small row may still fit into a page."""
        if not self._needs_large_write:
            self._needs_large_write = True
            self.clear_cache()

    def clear_cache(self) -> None:
        self._check = None

    async def list_problems(self) -> list[Problem]:
        if self._check is None or (self._check.done() and time.monotonic() > self._expires_at):
            self._expires_at = time.monotonic() + _CACHE_SECONDS
            self._check = asyncio.create_task(self._find_problems())
        return await asyncio.shield(self._check)

    async def build_ready_body(self) -> dict[str, Any]:
        """Return the body of a 200 from /readyz, with the problems that leave a process ready."""
        problems = {problem.code: problem.summary for problem in await self.list_problems()}
        return {"status": "ready"} | ({"problems": problems} if problems else {})

    async def _find_problems(self) -> list[Problem]:
        database_problems, redis_problems = await asyncio.gather(
            self._find_database_problems(), self._find_redis_problems()
        )
        return database_problems + redis_problems

    async def _find_database_problems(self) -> list[Problem]:
        problems: dict[ProblemCode, Problem] = {}
        if problem := await self._probe_ingest():
            problems[problem.code] = problem
        if ProblemCode.DATABASE_UNAVAILABLE not in problems:
            try:
                async with asyncio.timeout(_DATABASE_TIMEOUT_SECONDS):
                    async for problem in self._iter_stored_problems():
                        problems[problem.code] = problem
            except DATABASE_ERRORS as error:
                problem = _describe_error(error)
                problems.setdefault(problem.code, problem)
        return list(problems.values())

    async def _probe_ingest(self) -> Problem | None:
        try:
            async with asyncio.timeout(_DATABASE_TIMEOUT_SECONDS):
                await probes.probe_ingest(self._db, MIB if self._needs_large_write else 0)
        except DATABASE_ERRORS as error:
            self.ingest_fault = classify_database_error(error)
            return _describe_error(error)
        self.ingest_fault, self._needs_large_write = None, False
        return None

    async def _iter_stored_problems(self) -> AsyncIterator[Problem]:
        db = self._db
        if missing := await probes.list_missing_schema_objects(db):
            yield Problem.create(ProblemCode.SCHEMA_DRIFT, f"Missing: {_join_names(missing)}.")
        if await db.value(f"SELECT {IS_HELD}"):
            yield Problem.create(ProblemCode.DATABASE_RESTORED)
        if unreadable := (await self._config_store.load_current(db)).unreadable:
            entries = [f"{kind}.{name} ({e.reason})" for (kind, name), e in unreadable.items()]
            yield Problem.create(ProblemCode.UNREADABLE_CONFIG, _join_names(entries))
        workers = await list_live_workers(db)
        if failures := [f"{worker.name}: {worker.problem}" for worker in workers if worker.problem]:
            yield Problem.create(ProblemCode.WORKER_FAILING, _join_names(failures))
        # With no worker, events wait as well, and that is reported as its own cause.
        if workers and (seconds := await probes.measure_router_stall(db)):
            detail = f"No event was routed for {seconds:,.0f} s. The workers' logs give the cause."
            yield Problem.create(ProblemCode.ROUTER_STALLED, detail)

    async def _find_redis_problems(self) -> list[Problem]:
        if self._redis_url is None:
            return []
        try:
            async with asyncio.timeout(_REDIS_TIMEOUT_SECONDS):
                error = await asyncio.to_thread(probes.probe_redis, self._redis_url)
        except TimeoutError:
            error = f"It did not respond within {_REDIS_TIMEOUT_SECONDS} s."
        return [Problem.create(ProblemCode.REDIS_UNUSABLE, error)] if error else []


def _describe_error(error: BaseException) -> Problem:
    fault = classify_database_error(error)
    if code := _CODES_BY_FAULT.get(fault):
        return Problem.create(code, str(error).partition("\n")[0])
    return Problem.create(ProblemCode.DATABASE_UNAVAILABLE, f"{fault}.")


def _join_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f", and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
