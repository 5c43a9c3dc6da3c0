"""Claiming due turns under a lease, from every (agent, source) pair that has any."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import datetime
from typing import Any
from uuid import UUID

from wakeline.core.database import Database, Queries
from wakeline.models.restores.detection import IS_HELD, IS_ORIGINAL, LogMark
from wakeline.models.spec.agent import Agent
from wakeline.models.turns.scheduler import CONFIG_VERSION, TODAY, TURN_LEASES, Attempt

type Pair = tuple[str, str]  # an agent and a source: the unit of fair scheduling


@dataclass(frozen=True)
class Candidate:
    """A due turn that no worker has claimed."""

    id: UUID
    agent: str
    source: str
    due_at: datetime
    crash_count: int = 0
    event_memory_bytes: int = 0
    journal_bytes: int = 0
    agent_capacity: int | None = None  # how many more turns the agent's `concurrency` permits

    @property
    def pair(self) -> Pair:
        return self.agent, self.source


# The agents that are neither paused, backing off nor over their budget.
_RUNNABLE_AGENTS = f"""
SELECT name, CASE WHEN concurrency IS NOT NULL THEN concurrency - (
    SELECT count(*) FROM turns WHERE state = 'running' AND agent = name) END AS capacity
FROM unnest(%(names)s::text[], %(concurrency)s::bigint[], %(daily_tokens)s::bigint[])
    AS configured (name, concurrency, daily_tokens)
LEFT JOIN agents USING (name)
WHERE (paused OR backoff_until > now() OR day = {TODAY} AND tokens >= daily_tokens) IS NOT TRUE
"""

# `pairs` costs one index lookup for each pair, whatever the size of its backlog.
_LIST_CANDIDATES = f"""
WITH RECURSIVE pairs AS (
    SELECT name, capacity, first.* FROM ({_RUNNABLE_AGENTS}) runnable, LATERAL (
        SELECT source, due_at FROM conversations WHERE agent = name AND due_at IS NOT NULL
        ORDER BY source, due_at LIMIT 1
    ) first WHERE (capacity <= 0) IS NOT TRUE AND {IS_ORIGINAL}
    UNION ALL
    SELECT name, capacity, next.* FROM pairs, LATERAL (
        SELECT source, due_at FROM conversations
        WHERE agent = name AND source > pairs.source AND due_at IS NOT NULL
        ORDER BY source, due_at LIMIT 1
    ) next
), due_pairs AS (
    SELECT name, capacity, source FROM pairs WHERE due_at <= now()
)
SELECT name AS agent, source, capacity AS agent_capacity, due_at, turn.*
FROM due_pairs, LATERAL (
    SELECT next_turn_id, due_at FROM conversations
    WHERE agent = name AND source = due_pairs.source AND due_at <= now()
      AND (%(can_run_isolated)s OR NOT requires_isolation)
    ORDER BY due_at, next_turn_id
    LIMIT (SELECT %(limit)s / greatest(count(*), 1) + 1 FROM due_pairs)
) oldest, LATERAL (
    SELECT id, crash_count, event_memory_bytes, journal_bytes FROM turns
    WHERE id = next_turn_id OFFSET 0
) turn
ORDER BY due_at, id
"""

_CLAIM = f"""
WITH due AS (
    SELECT next_turn_id FROM conversations
    WHERE id = ANY(ARRAY(SELECT conversation_id FROM turns WHERE id = ANY(%(ids)b::uuid[])))
      AND next_turn_id = ANY(%(ids)b::uuid[]) AND (due_at <= now()) IS TRUE
    FOR NO KEY UPDATE SKIP LOCKED
), claimed AS (
    UPDATE turns SET
        {TURN_LEASES.claim_assignments}, state = 'running', reason = NULL, worker = %(worker)s
    WHERE (state = 'queued') IS TRUE AND id = ANY(ARRAY(TABLE due))
    RETURNING id, attempt, run, conversation_id, agent, source, conversation, trigger, trigger_bind,
              snapshot_digest, prompt, started_at, restarts_left, crash_count, retry_count,
              active_seconds, key_namespace, {CONFIG_VERSION}
), unscheduled AS (
    UPDATE conversations SET next_turn_id = NULL, due_at = NULL
    WHERE id = ANY(ARRAY(SELECT conversation_id FROM claimed))
)
TABLE claimed ORDER BY id
"""


async def claim_turns(
    db: Database,
    agents: Mapping[str, Agent],
    choose: Callable[[list[Candidate]], Sequence[Candidate]],
    *,
    worker: str,
    lease_seconds: float,
    limit: int,
    log_mark: LogMark,
    can_run_isolated: bool = True,
) -> list[Attempt]:
    """Move the candidates that `choose` returns to `running`, unless another worker is faster.

    `choose` gets each pair's oldest due turns, a little more than its equal share of `limit`.
    There are none if the database is behind `log_mark`, or is held after a restore.
    """
    # SKIP LOCKED cannot enforce a shared quota, so claims are serialized if any agent has one.
    has_quota = any(agent.concurrency for agent in agents.values())
    async with db.transaction() if has_quota else nullcontext(db) as queries:
        if has_quota:
            await queries.run("SELECT pg_advisory_xact_lock(hashtext('wakeline.claim'))")
        rows = await queries.all(
            _LIST_CANDIDATES,
            **_bind_agents(agents),
            **log_mark._asdict(),
            limit=limit,
            can_run_isolated=can_run_isolated,
        )
        if not (ids := [chosen.id for chosen in choose([Candidate(**row) for row in rows])]):
            return []
        rows = await queries.all(_CLAIM, ids=ids, worker=worker, lease_seconds=lease_seconds)
    return [Attempt(**row) for row in rows]


async def count_claimable_turns(
    db: Queries, agents: Mapping[str, Agent], max_count: int
) -> dict[str, int]:
    """Return, for each of `agents`, how many turns an additional worker could start now."""
    rows = await db.all(
        f"""
        SELECT name, (
            SELECT count(*) FROM (
                SELECT FROM conversations WHERE agent = name AND due_at <= now()
                LIMIT greatest(least(capacity, %(max_count)s), 0)) due)
        FROM ({_RUNNABLE_AGENTS}) runnable WHERE NOT {IS_HELD}
        """,
        **_bind_agents(agents),
        max_count=max_count,
    )
    return dict.fromkeys(agents, 0) | {row["name"]: row["count"] for row in rows}


def _bind_agents(agents: Mapping[str, Agent]) -> dict[str, Any]:
    return {
        "names": list(agents),
        "concurrency": [agent.concurrency for agent in agents.values()],
        "daily_tokens": [agent.daily_tokens for agent in agents.values()],
    }
