"""A tool server's circuit breaker, which keeps writes unsent while their outcome would be unknown.

Each worker has its own. A hung server gives no outcome before its timeout, so the number of writes
that await one is limited as well. Both rules apply to the server as a whole and to each tool,
because one tool may hang while the others respond.
"""

import asyncio
import itertools
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from wakeline.core.backoff import compute_backoff_seconds

FAILURE_THRESHOLD = 3  # turns in a row with an unknown outcome
MAX_UNANSWERED_WRITES = 4  # since the latest response, so each response admits as many more
_MIN_COOLDOWN_EXPONENT = 2  # the first probe follows after 4 s
_MAX_COOLDOWN_SECONDS = 30
_WAIT_SECONDS = 1


class CircuitOpenError(Exception):
    def __init__(self) -> None:
        super().__init__(
            "The server's circuit breaker is open, because several writes in a row had an unknown "
            "outcome. Writes wait until the server responds again."
        )


@dataclass(eq=False)
class Permit:
    """One write's permission to be sent."""

    tool: str
    caller: object


@dataclass
class _Circuit:
    """The writes to a server or a tool since its latest response."""

    unanswered: set[Permit] = field(default_factory=set)  # only those that cannot be resent
    failed_callers: set[object] = field(default_factory=set)
    opened_at: float | None = None
    trials: dict[str, tuple[int, float]] = field(default_factory=dict)  # count and next time

    @property
    def is_full(self) -> bool:
        """A write that has timed out still counts, or each timeout would admit another."""
        return len(self.unanswered) + len(self.failed_callers) >= MAX_UNANSWERED_WRITES

    def is_trial_due(self, tool: str, now: float) -> bool:
        first_at = (self.opened_at or 0) + _compute_cooldown_seconds(0)
        is_pending = any(permit.tool == tool for permit in self.unanswered)
        return now >= self.trials.get(tool, (0, first_at))[1] and not is_pending

    def schedule_trial(self, tool: str, now: float, added_count: int) -> None:
        count = self.trials.get(tool, (0, 0))[0] + added_count
        self.trials[tool] = (count, now + _compute_cooldown_seconds(count))


class CircuitBreaker:
    def __init__(
        self, probe: Callable[[], Awaitable[bool]], clock: Callable[[], float] = time.monotonic
    ) -> None:
        """`probe` returns whether the server responds to a request that has no effect."""
        self._probe = probe
        self._clock = clock
        self._circuits = defaultdict[str | None, _Circuit](_Circuit)  # None is the whole server
        self._waiters: dict[asyncio.Future[None], str] = {}  # each one's tool, oldest first

    async def acquire_permit(self, tool: str, caller: object, *, is_unsafe: bool) -> Permit | None:
        """Return None after a short wait, for the caller to try again, if too many are unanswered.

        `is_unsafe` is true for a write that cannot be resent. Raise `CircuitOpenError` while a
        circuit is open, except for a trial after a successful probe.
        """
        circuits = self._get_circuits(tool)
        if open_circuits := [circuit for circuit in circuits if circuit.opened_at is not None]:
            await self._begin_trial(tool, open_circuits)
        elif is_unsafe and any(circuit.is_full for circuit in circuits):
            await self._wait_for_release(tool)
            return None
        permit = Permit(tool, caller)
        for circuit in self._get_circuits(tool) if is_unsafe else ():
            circuit.unanswered.add(permit)
        return permit

    def record_response(self, permit: Permit) -> None:
        """Record a known outcome, even an error, which closes its circuits."""
        self._circuits[None], self._circuits[permit.tool] = _Circuit(), _Circuit()

    def record_unknown(self, permit: Permit) -> None:
        """One turn's resends count once, because its own arguments may be the cause."""
        for circuit in self._get_circuits(permit.tool):
            if circuit.opened_at is None:
                circuit.failed_callers.add(permit.caller)
                if len(circuit.failed_callers) >= FAILURE_THRESHOLD:
                    circuit.opened_at = self._clock()
            else:
                circuit.schedule_trial(permit.tool, self._clock(), added_count=0)

    def release_permit(self, permit: Permit) -> None:
        for circuit in self._get_circuits(permit.tool):
            circuit.unanswered.discard(permit)
        ready = (w for w, tool in self._waiters.items() if not self._circuits[tool].is_full)
        for waiter in list(itertools.islice(ready, MAX_UNANSWERED_WRITES)):
            del self._waiters[waiter]
            waiter.set_result(None)

    def _get_circuits(self, tool: str) -> tuple[_Circuit, _Circuit]:
        return self._circuits[None], self._circuits[tool]

    async def _wait_for_release(self, tool: str) -> None:
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = tool
        try:
            await asyncio.wait([waiter], timeout=_WAIT_SECONDS)
        finally:
            self._waiters.pop(waiter, None)

    async def _begin_trial(self, tool: str, circuits: list[_Circuit]) -> None:
        now = self._clock()
        if not all(circuit.is_trial_due(tool, now) for circuit in circuits):
            raise CircuitOpenError
        for circuit in circuits:
            circuit.schedule_trial(tool, now, added_count=1)
        if not await self._probe():
            raise CircuitOpenError


def _compute_cooldown_seconds(trial_count: int) -> float:
    return compute_backoff_seconds(_MIN_COOLDOWN_EXPONENT + trial_count, _MAX_COOLDOWN_SECONDS)
