"""Properties of the choice of turns, under any sequence of claims and releases."""

from collections import Counter
from datetime import UTC, datetime
from uuid import uuid4

from hypothesis import given
from hypothesis import strategies as st

from wakeline.models.turns.claims import Candidate
from wakeline.worker.turns.admission import Admission

MIB = 2**20
NOW = datetime.now(UTC)


def build_candidates(count, agent="a", source="s", **fields):
    return [Candidate(uuid4(), agent, source, NOW, **fields) for _ in range(count)]


def fill_worker(admission, **fields):
    allocations = []
    while chosen := admission.allocate_turns(build_candidates(16, **fields), 16):
        allocations += chosen.values()
    return allocations


@given(st.integers(2, 1200), st.integers(0, 20 * MIB))
def test_one_pair_never_takes_the_last_slot_or_the_last_bytes(max_turns, event_bytes):
    admission = Admission(max_turns, 512 * MIB)
    fill_worker(admission, event_memory_bytes=event_bytes)
    assert admission.allocate_turns(build_candidates(1, source="quiet"), 16)
    assert admission.allocate_turns(build_candidates(1, agent="other"), 16) or max_turns < 18


def test_one_pair_uses_nearly_all_of_an_idle_worker():
    assert len(fill_worker(Admission(1000, 512 * MIB))) == 941
    assert len(fill_worker(Admission(1, 512 * MIB))) == 1


def test_an_agent_with_many_sources_leaves_slots_to_other_agents():
    admission = Admission(100, 512 * MIB)
    for n in range(200):
        admission.allocate_turns(build_candidates(1, source=f"s{n}"), 16)
    assert admission.allocate_turns(build_candidates(1, agent="other"), 16)


@given(st.integers(1, 40), st.integers(1, 16))
def test_pairs_are_served_round_robin(pair_count, limit):
    admission, served = Admission(1000, 512 * MIB), Counter()
    for _ in range(50):
        due = [*build_candidates(limit, source=f"s{n}") for n in range(pair_count)]
        for candidate, allocation in admission.allocate_turns(due, limit).items():
            served[candidate.source] += 1
            admission.release(allocation)
        counts = [served[f"s{n}"] for n in range(pair_count)]
        assert max(counts) - min(counts) <= 1


candidates = st.builds(
    Candidate,
    id=st.uuids(),
    agent=st.sampled_from("ab"),
    source=st.sampled_from("xyz"),
    due_at=st.just(NOW),
    crash_count=st.integers(0, 4),
    event_memory_bytes=st.integers(0, 100 * MIB),
    agent_capacity=st.just(3),
)


@given(st.lists(st.tuples(st.lists(candidates, max_size=8), st.integers(0, 3)), max_size=10))
def test_no_limit_is_exceeded_and_everything_is_released(rounds):
    admission, running = Admission(6, 64 * MIB), []
    for due, release_count in rounds:
        chosen = admission.allocate_turns(due, 4)
        assert chosen or running or not due
        assert max(Counter(turn.agent for turn in chosen).values(), default=0) <= 3
        suspects = [turn.crash_count for turn in chosen if turn.crash_count >= 3]
        assert 4 not in suspects or suspects == [4]
        running += chosen.values()
        assert len(running) <= 6
        assert sum(allocation.size_bytes for allocation in running) <= 64 * MIB
        for allocation in running[:release_count]:
            admission.release(allocation)
        del running[:release_count]
    for allocation in running:
        admission.release(allocation)
    assert (admission.usage.total_bytes, admission.usage.pair_turns) == (0, {})


def test_a_very_large_turn_starts_once_the_largest_pair_has_shrunk():
    admission = Admission(1000, 512 * MIB)
    running = fill_worker(admission, event_memory_bytes=10 * MIB)
    [large] = build_candidates(1, source="large", event_memory_bytes=2000 * MIB)
    while large not in (
        chosen := admission.allocate_turns(
            [*build_candidates(4, event_memory_bytes=10 * MIB), large], 16
        )
    ):
        assert not chosen
        admission.release(running.pop())


def test_an_agent_with_many_sources_leaves_memory_to_other_agents():
    admission = Admission(1000, 512 * MIB)
    for n, size in enumerate([14 * MIB] * 40 + [300_000] * 400):
        admission.allocate_turns(build_candidates(1, source=f"s{n}", event_memory_bytes=size), 16)
    due = build_candidates(1, agent="other", event_memory_bytes=14 * MIB)
    assert admission.allocate_turns(due, 16)
