"""Runs the checks in order, and skips those whose prerequisite has failed."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict

import psycopg
import structlog
import typer

from wakeline.cli.admin.common import print_json
from wakeline.cli.doctor import services
from wakeline.cli.doctor.check_result import CheckResult, CheckStatus
from wakeline.cli.output import print_message, to_single_line
from wakeline.core.database import Database, check_connection
from wakeline.core.errors import WakelineError
from wakeline.core.settings import Settings
from wakeline.models.auth.oauth_client_store import OAuthClientStore
from wakeline.models.config.store import ConfigStore
from wakeline.models.health.monitor import HealthMonitor
from wakeline.models.restores.detection import RestoreDetector
lazy from wakeline.cli.doctor.agents import check_agents

_STYLES = {CheckStatus.OK: "", CheckStatus.WARNING: "yellow", CheckStatus.FAILED: "red"}


def run_checks(as_json: bool) -> None:
    """Print every check's result, and exit with status 1 if any has failed."""
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    # Logging is disabled, because the results report the same errors.
    logging.disable()
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    results = asyncio.run(_collect_results(Settings.load(), should_print=not as_json))
    has_failed = any(result.status is CheckStatus.FAILED for result in results)
    if as_json:
        print_json({"ok": not has_failed, "items": [asdict(result) for result in results]})
    raise typer.Exit(1 if has_failed else 0)


async def _collect_results(settings: Settings, should_print: bool) -> list[CheckResult]:
    results = []
    async for result in iter_check_results(settings):
        results.append(result)
        if should_print:
            line = f"{result.status:<8} {result.check:<20} {to_single_line(result.detail)}"
            print_message(line, _STYLES[result.status])
    return results


async def iter_check_results(settings: Settings) -> AsyncIterator[CheckResult]:
    yield services.check_redis(settings)
    async for result in services.check_receiver(settings):
        yield result
    async with AsyncExitStack() as stack:
        try:
            await check_connection(url := settings.get_required("database_url"))
        except (psycopg.OperationalError, WakelineError) as error:
            cause = " ".join(str(error).split())
            yield CheckResult(
                "database", CheckStatus.FAILED, f"{cause} Nothing more can be checked without it."
            )
            return
        db = await stack.enter_async_context(Database(url, size=1))
        yield await services.check_database(db)
        yield await services.check_clock(db)
        yield (schema := await services.check_schema(db))
        if schema.status is not CheckStatus.OK:
            return
        yield await services.check_workers(db)
        try:
            config = await (config_store := ConfigStore(db, settings.cipher)).load_current(db)
        except WakelineError as error:
            yield CheckResult("config", CheckStatus.FAILED, str(error))
            return
        yield services.check_config(config)
        with suppress(psycopg.Error):  # the next check reports why it cannot write
            await RestoreDetector(db).refresh()
        for result in await services.check_problems(HealthMonitor(db, config_store, None)):
            yield result
        for result in await services.check_failing_servers(db):
            yield result

        async for result in check_agents(config_store, OAuthClientStore(db, settings.cipher)):
            yield result
