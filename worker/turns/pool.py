"""The turns that one worker runs. A job claims them and returns, so none uses a thread."""

import os
import socket
import time
from collections import Counter
from contextlib import AsyncExitStack
from typing import Self
from uuid import UUID

import structlog

from wakeline.core.periodic import flush_periodically, run_periodically
from wakeline.core.task_pool import TaskPool
from wakeline.core.wakeups import Queue
from wakeline.models.services import CONFIG_POLL_SECONDS
from wakeline.models.turns.agent_state import emit_budget_alerts
from wakeline.models.turns.claims import Candidate, claim_turns
from wakeline.models.turns.endings import RequeueError
from wakeline.providers.presets.base import MIB
from wakeline.worker.leases import Lease, LeaseKeeper
from wakeline.worker.turns.admission import Admission, Allocation
from wakeline.worker.turns.claim_pacer import MAX_CLAIM_SIZE, ClaimPacer
from wakeline.worker.turns.resources import TurnResources
from wakeline.worker.turns.runner import MAX_ACTIVE_SECONDS, TurnRunner

_PAIRS_PER_CLAIM = 4  # on a saturated worker
# A pair's turns that wait for an import or a tool list cause no load yet, and then all at once.
_MAX_STARTING_TURNS = 4
_STARTING_POLL_SECONDS = 0.05
_BUSY_TURN_COUNT = 4
_BUSY_ROUTING_SECONDS = 0.5
_SHUTDOWN = RequeueError("Its worker shut down, so it will resume on another.")

log = structlog.get_logger()


class TurnPool:
    def __init__(self, resources: TurnResources) -> None:
        settings = resources.services.settings
        self.name = f"{socket.gethostname()}:{os.getpid()}"
        self.lease_keeper = LeaseKeeper(settings)
        self._resources = resources
        self._services = resources.services
        self._admission = Admission(settings.max_turns, settings.max_turn_memory_mb * MIB)
        self._pacer = ClaimPacer(resources.db)
        self._runners = TaskPool[TurnRunner]()
        self._stack = AsyncExitStack()

    async def __aenter__(self) -> Self:
        await self._stack.enter_async_context(self.lease_keeper)
        for task in (
            self._resources.snapshots.warm_up,
            self._resources.model_monitor.report_hung_models,
            self._check_budgets,
        ):
            await self._stack.enter_async_context(run_periodically(CONFIG_POLL_SECONDS, task))
        await self._stack.enter_async_context(
            flush_periodically(self._resources.key_namespaces.flush)
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stack.aclose()

    async def claim(self) -> None:
        """Start due turns. Block while full or draining, so that other workers get the wake-ups."""
        if not await self._runners.run_claim(self._start_due_turns):
            self._services.wakeups.send(Queue.TURNS)
            await self._runners.wait_until_drained()
        elif len(self._runners) >= self._services.settings.max_turns:
            await self._runners.wait_for_any_task()

    async def drain(self) -> None:
        """Let the calls in flight finish within `shutdown_seconds`, then interrupt the rest."""
        log.info("worker is stopping", turns=len(self._runners))
        shutdown_seconds = self._services.settings.shutdown_seconds
        deadline = time.monotonic() + shutdown_seconds
        await self._runners.drain(
            (lambda runner: runner.stop_at_next_step(_SHUTDOWN), shutdown_seconds),
            (lambda runner: runner.interrupt(_SHUTDOWN), 3),
        )
        await self._resources.late_calls.drain(max(deadline - time.monotonic(), 0))

    async def _check_budgets(self) -> None:
        await emit_budget_alerts(self._services.db, self._services.config_store.config)

    async def _start_due_turns(self) -> None:
        services = self._services
        pair_limit = await self._pacer.wait_for_capacity(len(self._runners))
        limit = min(_PAIRS_PER_CLAIM * pair_limit, MAX_CLAIM_SIZE)
        allocations: dict[UUID, Allocation] = {}
        running = [runner.attempt for runner in self._runners]
        starting = Counter((a.agent, a.source) for a in running if a.started_at is None)
        can_run_isolated = not any(attempt.requires_isolation for attempt in running)
        candidate_count = 0

        def choose_turns(candidates: list[Candidate]) -> list[Candidate]:
            nonlocal candidate_count
            candidate_count = len(candidates)
            ready = [turn for turn in candidates if starting[turn.pair] < _MAX_STARTING_TURNS]
            chosen = self._admission.allocate_turns(ready, limit, pair_limit)
            allocations.update((turn.id, allocation) for turn, allocation in chosen.items())
            return list(chosen)

        self._admission.collect_garbage()
        lease_seconds, requested_at = services.settings.lease_seconds, time.monotonic()
        try:
            attempts = await claim_turns(
                self._resources.db,
                services.config_store.config.agents,
                choose_turns,
                worker=self.name,
                lease_seconds=lease_seconds,
                limit=limit,
                log_mark=services.restore_detector.mark,
                can_run_isolated=can_run_isolated,
            )
            for attempt in attempts:
                renew_until = requested_at + MAX_ACTIVE_SECONDS + 60
                lease = Lease(attempt, requested_at + lease_seconds, renew_until)
                self._start_turn(lease, allocations.pop(attempt.id))
        finally:
            for allocation in allocations.values():  # another worker was faster
                self._admission.release(allocation)
        # A pair's share of the candidates may have been less than its backlog.
        if attempts and candidate_count > 1:
            services.wakeups.send(Queue.TURNS)
        elif starting and candidate_count > len(attempts):
            services.wakeups.send_after(_STARTING_POLL_SECONDS, Queue.TURNS)

    def _start_turn(self, lease: Lease, allocation: Allocation) -> None:
        runner = TurnRunner(self._resources, lease, allocation)

        async def run_turn() -> None:
            try:
                await runner.run()
            finally:
                self.lease_keeper.leases.discard(lease)
                self._admission.release(allocation)
            # A busy worker routes the system events of many turns in one batch.
            is_busy = len(self._runners) >= _BUSY_TURN_COUNT
            delay = -time.monotonic() % _BUSY_ROUTING_SECONDS if is_busy else 0
            self._services.wakeups.send_after(delay, Queue.ROUTE)

        self.lease_keeper.leases.add(lease)
        self._runners.start_task(runner, run_turn())
