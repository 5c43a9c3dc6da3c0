"""Which due turns a worker starts: round-robin over pairs, within its turn and memory limits."""

import gc
import itertools
import math
from collections import Counter
from dataclasses import dataclass

from wakeline.models.turns.claims import Candidate, Pair
from wakeline.models.turns.scheduler import ISOLATION_CRASH_COUNT
from wakeline.providers.presets.base import MIB

BASE_TURN_BYTES = 256 * 1024  # Pydantic AI's state and the connection of a turn with no history
# Stored text is also decoded into messages, mapped for the provider and serialized for a request.
JOURNAL_BYTES_FACTOR = 6

_RESERVE_DIVISOR = 16  # a pair leaves this fraction of what it uses free for the others
_ADMISSION_FRACTION = 0.75  # the rest of the memory is for running turns to grow into
_MAX_CLAIM_BYTES = 16 * MIB  # parsing the events of one claim blocks the event loop
_MAX_ISOLATED_TURNS = 16


@dataclass(eq=False)
class Allocation:
    """What one running turn uses of its worker."""

    admission: Admission
    pair: Pair
    size_bytes: int = 0

    def add_bytes(self, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        self.admission.usage.add(self.pair, size_bytes)

    @property
    def must_release(self) -> bool:
        """Whether the worker is over its memory limit, and this turn's pair is a cause."""
        usage, max_bytes = self.admission.usage, self.admission.max_bytes
        return (
            usage.total_bytes > max_bytes
            and usage.pair_bytes[self.pair] > max_bytes / len(usage.pair_turns)
            and usage.pair_turns[self.pair] > 1  # so that every pair makes progress
        )


class Usage:
    def __init__(self) -> None:
        self.total_turns = self.total_bytes = 0
        self.agent_turns = Counter[str]()
        self.agent_bytes = Counter[str]()
        self.pair_turns = Counter[Pair]()
        self.pair_bytes = Counter[Pair]()

    def add(self, pair: Pair, size_bytes: int, turn_count: int = 0) -> None:
        self.total_turns += turn_count
        self.total_bytes += size_bytes
        self.agent_turns[pair[0]] += turn_count
        self.agent_bytes[pair[0]] += size_bytes
        self.pair_turns[pair] += turn_count
        self.pair_bytes[pair] += size_bytes
        if not self.pair_turns[pair]:
            del self.pair_turns[pair], self.pair_bytes[pair]


class Admission:
    def __init__(self, max_turns: int, max_bytes: int) -> None:
        self.usage = Usage()
        self.max_bytes = max_bytes
        self._max_turns = max_turns
        self._last_served: dict[Pair, int] = {}
        self._sequence = itertools.count(1)
        self._uncollected_bytes = 0

    def allocate_turns(
        self, candidates: list[Candidate], limit: int, pair_limit: int | None = None
    ) -> dict[Candidate, Allocation]:
        """Choose up to `limit` of `candidates`, which are oldest first. Release each afterwards."""
        chosen: dict[Candidate, Allocation] = {}
        blocked_pairs: set[Pair] = set()  # their later turns must not overtake an earlier one
        chosen_per_agent, chosen_bytes, is_starving = Counter[str](), 0, False
        for candidate in self._interleave_pairs(candidates, pair_limit):
            if len(chosen) >= limit or chosen_bytes >= _MAX_CLAIM_BYTES:
                break
            pair, size_bytes = candidate.pair, self._estimate_bytes(candidate)
            if (
                pair in blocked_pairs
                or chosen_per_agent[candidate.agent] >= (candidate.agent_capacity or limit)
                or not _can_share_worker(candidate, list(chosen))
                or not self._has_free_slot(pair)
                or (is_starving and self.usage.pair_bytes[pair] > self.max_bytes / 4)
            ):
                continue
            if not self._has_free_memory(pair, size_bytes):
                blocked_pairs.add(pair)
                is_starving |= pair not in self.usage.pair_turns  # the largest pairs must shrink
                continue
            chosen[candidate] = Allocation(self, pair, size_bytes)
            chosen_per_agent[candidate.agent] += 1
            chosen_bytes += size_bytes
            self.usage.add(pair, size_bytes, turn_count=1)
            self._last_served[pair] = next(self._sequence)
        return chosen

    def release(self, allocation: Allocation) -> None:
        self.usage.add(allocation.pair, -allocation.size_bytes, turn_count=-1)
        self._uncollected_bytes += allocation.size_bytes - BASE_TURN_BYTES

    def collect_garbage(self) -> None:
        """A run's objects form cycles, and the collector's own triggers ignore their size."""
        if self._uncollected_bytes > self.max_bytes / 4:
            self._uncollected_bytes = 0
            gc.collect()

    def _interleave_pairs(
        self, candidates: list[Candidate], pair_limit: int | None
    ) -> list[Candidate]:
        """Return every pair's first turn, then every second one. The longest unserved is first."""
        by_pair: dict[Pair, list[Candidate]] = {}
        for candidate in candidates:
            by_pair.setdefault(candidate.pair, []).append(candidate)
        pairs = sorted(by_pair, key=lambda pair: self._last_served.get(pair, 0))
        rounds = itertools.zip_longest(*(by_pair[pair][:pair_limit] for pair in pairs))
        return [candidate for candidates in rounds for candidate in candidates if candidate]

    def _estimate_bytes(self, candidate: Candidate) -> int:
        size_bytes = candidate.event_memory_bytes + JOURNAL_BYTES_FACTOR * candidate.journal_bytes
        return BASE_TURN_BYTES + min(size_bytes, self.max_bytes // 2)  # or it could never start

    def _has_free_slot(self, pair: Pair) -> bool:
        """An agent leaves a reserve too, because its model can hang for all of its sources."""
        reserve = max(
            math.ceil(self.usage.pair_turns[pair] / _RESERVE_DIVISOR),
            self.usage.agent_turns[pair[0]] // (2 * _RESERVE_DIVISOR),
        )
        return self.usage.total_turns + reserve < self._max_turns

    def _has_free_memory(self, pair: Pair, size_bytes: int) -> bool:
        if pair not in self.usage.pair_turns:
            reserve = 2 * self.usage.agent_bytes[pair[0]] / _RESERVE_DIVISOR
            return self.usage.total_bytes + size_bytes + reserve <= self.max_bytes
        reserve = self.usage.pair_bytes[pair] / _RESERVE_DIVISOR
        return self.usage.total_bytes + size_bytes + reserve <= _ADMISSION_FRACTION * self.max_bytes


def _can_share_worker(candidate: Candidate, chosen: list[Candidate]) -> bool:
    """Turns that may crash workers run in a small group, and for their last attempt one at a time.

    The turn that causes the crashes then uses up its own attempts, and not those of the others.
    """
    crash_counts = [
        turn.crash_count
        for turn in (*chosen, candidate)
        if turn.crash_count >= ISOLATION_CRASH_COUNT
    ]
    is_last_attempt = max(crash_counts, default=0) > ISOLATION_CRASH_COUNT
    return len(crash_counts) <= (1 if is_last_attempt else _MAX_ISOLATED_TURNS)
