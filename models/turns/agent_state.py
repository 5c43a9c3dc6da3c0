"""State that all workers share about an agent or a server: pauses, backoffs and rate limits."""

from datetime import timedelta
from typing import Literal

from wakeline.core.backoff import compute_backoff_seconds
from wakeline.core.database import Database, Queries, Transaction
from wakeline.models.db.ids import hash_parts
from wakeline.models.events.log import emit_event
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import Quota
from wakeline.models.spec.system_events import SystemEventType
from wakeline.models.turns.locking import LockedTurn
from wakeline.models.turns.scheduler import TODAY
from wakeline.providers import json_codec

MAX_AGENT_BACKOFF_SECONDS = 30
ALERT_FAILURE_THRESHOLD = 3

BUDGET_SPENT = "Its daily_tokens are spent. Turns wait until midnight UTC, or until that is raised."


async def set_agent_paused_flag(db: Queries, name: str, paused: bool) -> None:
    """Also end any backoff, since an operator who resumes an agent has fixed its cause."""
    await db.run(
        """
        INSERT INTO agents (name, paused) VALUES (%(name)s, %(paused)s)
        ON CONFLICT (name) DO UPDATE SET paused = excluded.paused, backoff_until = NULL
        """,
        name=name,
        paused=paused,
    )


async def back_off_agent(
    tx: Transaction, turn: LockedTurn, failure: str, min_delay: timedelta
) -> None:
    """Delay every turn of the agent of `turn`. Failures during one backoff count as one."""
    [agent] = await tx.all(
        """
        INSERT INTO agents AS a (name, failure, failures) VALUES (%(name)s, %(failure)s, 1)
        ON CONFLICT (name) DO UPDATE SET failure = excluded.failure,
            failures = a.failures + ((a.backoff_until > now()) IS NOT TRUE)::int
        RETURNING failures, alert_sent, (backoff_until > now()) IS TRUE AS is_backing_off
        """,
        name=turn.agent,
        failure=json_codec.sanitize_text(failure),
    )
    retry_count = 0 if agent["is_backing_off"] else agent["failures"] - 1
    backoff = timedelta(seconds=compute_backoff_seconds(retry_count, MAX_AGENT_BACKOFF_SECONDS))
    should_alert = not agent["alert_sent"] and is_lasting_failure(agent["failures"], min_delay)
    retry_at = await tx.value(
        """
        UPDATE agents SET backoff_until = greatest(backoff_until, now() + %(delay)s),
                          alert_sent = alert_sent OR %(should_alert)s
        WHERE name = %(name)s RETURNING backoff_until
        """,
        name=turn.agent,
        delay=max(backoff, min_delay),
        should_alert=should_alert,
    )
    if should_alert:
        body = {"agent": turn.agent, "reason": failure, "retry_at": retry_at}
        await emit_event(tx, "agent.failing", turn.agent, body, hops=turn.hops + 1)


async def report_hung_model(db: Database, name: str, failure: str) -> None:
    """Mark the agent as failing, with no backoff, until its model's next reply."""
    async with db.transaction() as tx:
        is_new = await tx.value(
            """
            INSERT INTO agents AS a (name, failure, alert_sent) VALUES (%(name)s, %(failure)s, true)
            ON CONFLICT (name) DO UPDATE SET failure = excluded.failure, alert_sent = true
            WHERE NOT a.alert_sent RETURNING true
            """,
            name=name,
            failure=failure,
        )
        if is_new:
            body = {"agent": name, "reason": failure, "retry_at": None}
            await emit_event(tx, "agent.failing", name, body)


def is_lasting_failure(failure_count: int, requested_delay: timedelta) -> bool:
    """Return whether a failure has repeated, or will last, long enough to alert an operator."""
    is_long_delay = requested_delay.total_seconds() >= MAX_AGENT_BACKOFF_SECONDS
    return is_long_delay or failure_count >= ALERT_FAILURE_THRESHOLD


async def emit_hourly_alert(
    tx: Transaction,
    turn: LockedTurn,
    kind: Literal["agent", "server"],
    name: str,
    reason: str,
    retry_delay: timedelta,
) -> None:
    """Emit `<kind>.failing` at most once an hour for each `name`, however many turns stall."""
    retry_at = await tx.value(
        """
        INSERT INTO dedupe_keys (key)
        VALUES (%(subject)b || timestamptz_send(date_trunc('hour', now())))
        ON CONFLICT DO NOTHING RETURNING now() + %(retry_delay)s
        """,
        subject=hash_parts("stall", kind, name),
        retry_delay=retry_delay,
    )
    if retry_at:
        body = {"agent": turn.agent, kind: name, "reason": reason, "retry_at": retry_at}
        event_type: SystemEventType = "agent.failing" if kind == "agent" else "server.failing"
        await emit_event(tx, event_type, name, body, hops=turn.hops + 1)


async def emit_budget_alerts(db: Database, config: Config) -> None:
    """Emit `agent.failing` once a day for each agent whose `daily_tokens` are spent."""
    budgets = {
        name: agent.daily_tokens for name, agent in config.agents.items() if agent.daily_tokens
    }
    if not budgets:
        return
    async with db.transaction() as tx:
        rows = await tx.all(
            f"""
            UPDATE agents a SET budget_alert_date = day
            FROM unnest(%(names)s::text[], %(budgets)s::bigint[]) AS configured (name, budget)
            WHERE a.name = configured.name AND day = {TODAY} AND tokens >= budget
              AND budget_alert_date IS DISTINCT FROM day
            RETURNING a.name AS agent, (day + 1)::timestamp AT TIME ZONE 'UTC' AS retry_at
            """,
            names=list(budgets),
            budgets=list(budgets.values()),
        )
        for row in rows:
            await emit_event(tx, "agent.failing", row["agent"], row | {"reason": BUDGET_SPENT})


async def acquire_call_slot(db: Queries, server: str, rate: Quota) -> timedelta:
    """Count one call against `rate` and return zero, or return the delay until a slot is free."""
    delay: timedelta | None = await db.value(
        """
        WITH acquired AS (
            INSERT INTO rate_windows AS w VALUES (%(server)s, ARRAY[clock_timestamp()])
            ON CONFLICT (server) DO UPDATE SET calls = (clock_timestamp() || w.calls)[:%(limit)s]
            WHERE (w.calls[%(limit)s] + %(period)s > clock_timestamp()) IS NOT TRUE
            RETURNING server
        )
        SELECT greatest(interval '10ms', (
            SELECT calls[%(limit)s] + %(period)s - now() FROM rate_windows
            WHERE server = %(server)s))
        WHERE NOT EXISTS (SELECT FROM acquired)
        """,
        server=server,
        limit=rate.limit,
        period=rate.period,
    )
    return delay or timedelta(0)
