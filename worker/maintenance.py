"""Maintenance tasks. Every worker runs them: each is safe to run concurrently, with no leader."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from importlib.metadata import version

from wakeline.core.periodic import run_periodically
from wakeline.core.wakeups import Queue
from wakeline.models.due_work import find_queues_with_work
from wakeline.models.retention import prune_batch
from wakeline.models.services import Services
from wakeline.models.stats import rollups, worker_heartbeats
from wakeline.models.subscriptions import lifecycle
from wakeline.models.turns import approvals, recovery

SWEEP_SECONDS = 1
HEARTBEAT_SECONDS = 2
MAINTENANCE_SECONDS = 5
_BACKLOG_SECONDS = 2  # the time in each round for a task that has a backlog

_VERSION = version("wakeline")


@asynccontextmanager
async def run_tasks(
    services: Services, worker: str, find_problem: Callable[[], Awaitable[str | None]]
) -> AsyncIterator[None]:
    """`find_problem` returns what the heartbeat of `worker` reports."""
    async with (
        run_periodically(SWEEP_SECONDS, partial(poll_for_work, services)),
        run_periodically(SWEEP_SECONDS, partial(sweep_expired_leases, services)),
        run_periodically(
            HEARTBEAT_SECONDS, partial(send_heartbeat, services, worker, find_problem)
        ),
        run_periodically(MAINTENANCE_SECONDS, partial(run_maintenance, services)),
    ):
        yield


async def poll_for_work(services: Services) -> None:
    """Find the work whose wake-up was lost, or all work while Redis cannot be used."""
    services.wakeups.send(*await find_queues_with_work(services.db))


async def sweep_expired_leases(services: Services) -> None:
    if await recovery.recover_expired_turns(services.db, services.settings.lease_seconds):
        services.wakeups.send(Queue.TURNS, Queue.ROUTE)


async def send_heartbeat(
    services: Services, worker: str, find_problem: Callable[[], Awaitable[str | None]]
) -> None:
    fingerprints, problem = services.settings.cipher.fingerprints, await find_problem()
    await worker_heartbeats.record_heartbeat(services.db, worker, _VERSION, fingerprints, problem)


async def run_maintenance(services: Services) -> None:
    db, retention = services.db, timedelta(days=services.settings.retention_days)
    failure = None
    for task in (
        partial(approvals.expire_approvals, db),
        partial(recovery.fail_orphaned_turns, db),
        partial(lifecycle.maintain_subscriptions, db),
        partial(worker_heartbeats.delete_stale_workers, db),
        partial(_run_batches, partial(rollups.update_rollups, db)),
        partial(_run_batches, partial(prune_batch, db, retention)),
    ):
        try:
            await task()
        except Exception as error:  # a failing task must not block the others
            failure = failure or error
    if failure:
        raise failure


async def _run_batches(run_batch: Callable[[], Awaitable[bool]]) -> None:
    deadline = time.monotonic() + _BACKLOG_SECONDS
    while await run_batch() and time.monotonic() < deadline:
        pass
