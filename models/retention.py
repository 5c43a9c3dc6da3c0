"""Delete rows that are older than the retention period, in small batches.

Each pass scans a table in id order, from its oldest row to the cutoff. The table `pruning` stores
the scan's cursor, so a row that must be kept is read once per pass and never blocks later rows.
"""

from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from itertools import accumulate
from uuid import NIL, UUID

import sqlalchemy as sa

from wakeline.core.database import UNPREPARED, Database, Transaction
from wakeline.models.db.ids import get_first_id_at
from wakeline.models.db.statements import (
    IDS,
    Condition,
    Expression,
    Parameter,
    compile_unprepared_sql,
    match_any,
)
from wakeline.models.deliveries.queue_pruning import prune_removed_queues
from wakeline.models.events.log import lock_log
from wakeline.models.tables.config import actions
from wakeline.models.tables.deliveries import deliveries, delivery_queues, subscriptions
from wakeline.models.tables.events import batches, events, log
from wakeline.models.tables.log_states import DeliveryState, SubscriptionState
from wakeline.models.tables.turns import conversations, trigger_matches, turns
from wakeline.models.turns.agent_snapshots import delete_unused_snapshots
from wakeline.models.turns.tool_listings import delete_removed_listings
from wakeline.providers.presets.base import MIB

BATCH_ROWS = 500
BATCH_BYTES = 32 * MIB
BATCH_DEDUPE_KEYS = 10_000

# Added for dedupe keys and audit actions. A provider's retry or a manual resend may be weeks late.
EXTENDED_RETENTION = timedelta(days=60)
_MAX_PASS_INTERVAL = timedelta(minutes=10)

_UNREFERENCED_TABLES = "the rest"  # the stored `pruning.name` for `_prune_unreferenced_tables`
_CUTOFF = Parameter("cutoff")


@dataclass(frozen=True, eq=False)
class _RetentionRule:
    table: sa.Table
    is_deletable: Condition = field(default_factory=sa.true)  # for a row created before the cutoff
    size_bytes: Expression = field(default_factory=lambda: sa.literal(0))
    delete: sa.ClauseElement | None = None  # replaces the plain DELETE of the rows `IDS`
    extra_retention: timedelta = timedelta(0)

    @cached_property
    def scan_sql(self) -> str:
        id_column = self.table.c.id
        return compile_unprepared_sql(
            sa.select(
                id_column,
                self.size_bytes.label("size_bytes"),
                self.is_deletable.label("is_deletable"),
            )
            .where(id_column > Parameter("after"), id_column < Parameter("before"))
            .order_by(id_column)
            .limit(Parameter("limit"))
        )

    @cached_property
    def lock_sql(self) -> str:
        return compile_unprepared_sql(
            sa.select(self.table.c.id)
            .where(self.table.c.id == sa.any_(IDS), self.is_deletable)
            .with_for_update(skip_locked=True)
        )

    @cached_property
    def delete_sql(self) -> str:
        plain_delete = self.table.delete().where(self.table.c.id == sa.any_(IDS))
        return compile_unprepared_sql(plain_delete if self.delete is None else self.delete)


def _has_no_row(*conditions: Condition) -> Condition:
    """Return NOT EXISTS. `OFFSET 0` forces an index lookup per row instead of a table scan."""
    return ~sa.select(1).where(*conditions).offset(0).exists()


def _is_unused_as_history(conversation_id: Expression, created_at: Expression) -> Condition:
    """Return whether no unfinished turn started after `created_at`: it would reload its history."""
    later = turns.alias("later")
    return ~sa.exists().where(
        later.c.conversation_id == conversation_id,
        later.c.started_at > created_at,
        later.c.finished_at.is_(None),
    )


def _build_turn_deletion() -> sa.Delete:
    # The matches are kept, so that a retained event is not routed to the same trigger again.
    detach_matches = (
        trigger_matches.update()
        .where(trigger_matches.c.turn_id == sa.any_(IDS))
        .values(turn_id=sa.null())
    )
    return turns.delete().where(turns.c.id == sa.any_(IDS)).add_cte(detach_matches.cte("detached"))


def _build_event_deletion() -> sa.Update:
    """Delete the events `IDS`, their matches and emptied batches, and update `pruned_through`."""
    delete_matches = trigger_matches.delete().where(trigger_matches.c.event_id == sa.any_(IDS))
    deleted = (
        events.delete()
        .where(events.c.id == sa.any_(IDS))
        .returning(events.c.position, events.c.batch_id)
        .cte("deleted_events")
    )
    delete_batches = batches.delete().where(
        match_any(batches.c.id, sa.select(deleted.c.batch_id)),
        ~sa.exists().where(events.c.batch_id == batches.c.id, events.c.id != sa.all_(IDS)),
    )
    last_position = sa.select(sa.func.max(deleted.c.position)).scalar_subquery()
    return (
        log.update()
        .values(pruned_through=sa.func.greatest(log.c.pruned_through, last_position))
        .add_cte(delete_matches.cte("deleted_matches"), delete_batches.cte("deleted_batches"))
    )


def _get_stored_size(column: Expression) -> Expression:
    return sa.func.coalesce(sa.func.pg_column_size(column), 0)


_RULES = (
    _RetentionRule(
        turns,
        sa.and_(
            turns.c.finished_at < _CUTOFF,
            _is_unused_as_history(turns.c.conversation_id, turns.c.started_at),
        ),
        size_bytes=turns.c.journal_bytes,
        delete=_build_turn_deletion(),
    ),
    _RetentionRule(
        events,
        sa.and_(
            events.c.position.is_not(None),
            _has_no_row(deliveries.c.event_id == events.c.id, deliveries.c.due_at.is_not(None)),
            _has_no_row(
                trigger_matches.c.event_id == events.c.id,
                ~sa.and_(
                    trigger_matches.c.turn_id.is_(None),
                    _is_unused_as_history(
                        trigger_matches.c.conversation_id, trigger_matches.c.noted_at
                    ),
                ),
            ),
        ),
        size_bytes=_get_stored_size(events.c.raw) + _get_stored_size(events.c.item),
        delete=_build_event_deletion(),
    ),
    _RetentionRule(
        conversations,
        sa.and_(
            conversations.c.last_event_at < _CUTOFF,
            ~conversations.c.paused,
            (conversations.c.taken_over_until > sa.func.now()).is_not(True),
            _has_no_row(trigger_matches.c.conversation_id == conversations.c.id),
            _has_no_row(turns.c.conversation_id == conversations.c.id),
        ),
    ),
    # A delivery that has an event is deleted with it, by cascade.
    _RetentionRule(
        deliveries, deliveries.c.event_id.is_(None) & (deliveries.c.state != DeliveryState.PENDING)
    ),
    _RetentionRule(
        subscriptions,
        sa.and_(
            subscriptions.c.state != SubscriptionState.ACTIVE,
            subscriptions.c.expires_at < _CUTOFF,
            ~sa.exists().where(delivery_queues.c.destination == subscriptions.c.destination),
            _has_no_row(deliveries.c.destination == subscriptions.c.destination),
        ),
    ),
    _RetentionRule(actions, extra_retention=EXTENDED_RETENTION),
)


async def prune_batch(db: Database, retention: timedelta) -> bool:
    """Prune one batch from each table whose pass is due. Return whether a pass is unfinished."""
    rules = {rule.table.name: rule for rule in _RULES}
    names = [*rules, _UNREFERENCED_TABLES]
    due_names = await db.column(
        """
        WITH added AS (
            INSERT INTO pruning (name) SELECT unnest(%(names)s::text[])
            EXCEPT SELECT name FROM pruning ORDER BY 1 ON CONFLICT DO NOTHING RETURNING name
        )
        SELECT name FROM pruning WHERE (passed_at > now() - %(pass_interval)s) IS NOT TRUE
        UNION ALL SELECT name FROM added
        """,
        names=names,
        pass_interval=min(retention / 100, _MAX_PASS_INTERVAL),
    )
    has_more = False
    for name in names:
        if name in due_names:
            has_more |= await _advance_pass(db, name, rules.get(name), retention)
    return has_more


async def _advance_pass(
    db: Database, name: str, rule: _RetentionRule | None, retention: timedelta
) -> bool:
    """Prune one batch of the pass `name` and store its cursor. Return whether it is unfinished."""
    async with db.transaction() as tx:
        cursor = await tx.value(
            "SELECT after FROM pruning WHERE name = %(name)s FOR UPDATE SKIP LOCKED", name=name
        )
        if cursor is None:  # locked by another worker
            return False
        if rule:
            cursor = await _prune_table(tx, rule, cursor, retention + rule.extra_retention)
        elif not await _prune_unreferenced_tables(tx, retention):
            cursor = None
        await tx.run(
            """
            UPDATE pruning SET after = %(after)s, passed_at = CASE WHEN %(done)s THEN now() END
            WHERE name = %(name)s
            """,
            name=name,
            after=cursor or NIL,
            done=cursor is None,
        )
    return cursor is not None


async def _prune_table(
    tx: Transaction, rule: _RetentionRule, cursor: UUID, min_age: timedelta
) -> UUID | None:
    """Prune the batch after `cursor`. Return the next cursor, or None at the end of the pass."""
    cutoff = await tx.value("SELECT greatest(now() - %(age)s, 'epoch')", age=min_age)
    rows = await tx.all(
        rule.scan_sql, after=cursor, before=get_first_id_at(cutoff), cutoff=cutoff, limit=BATCH_ROWS
    )
    offsets = accumulate((row["size_bytes"] for row in rows), initial=0)
    batch = [row for row, offset in zip(rows, offsets, strict=False) if offset < BATCH_BYTES]
    if deletable_ids := [row["id"] for row in batch if row["is_deletable"]]:
        await lock_log(tx)  # prevents the router from creating work that references these rows
        locked_ids = await tx.column(rule.lock_sql, ids=deletable_ids, cutoff=cutoff)
        await tx.run(rule.delete_sql, ids=locked_ids)
    return None if len(batch) == len(rows) < BATCH_ROWS else batch[-1]["id"]


async def _prune_unreferenced_tables(tx: Transaction, retention: timedelta) -> bool:
    """Delete by age alone from tables that nothing references. Return whether more may remain."""
    has_more_queues = await prune_removed_queues(tx, retention)
    await delete_unused_snapshots(tx, retention)
    await delete_removed_listings(tx)
    deleted_key_count: int = await tx.value(
        f"""{UNPREPARED}
        WITH deleted_rejections AS (
            DELETE FROM rejections WHERE last_at < now() - %(retention)s
        ), deleted_challenges AS (
            DELETE FROM challenges WHERE resets_at < now() - interval '1 hour'
        ), deleted_keys AS (
            DELETE FROM dedupe_keys WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM dedupe_keys WHERE created_at < now() - %(key_retention)s
                LIMIT %(limit)s))
            RETURNING true
        )
        SELECT count(*) FROM deleted_keys
        """,
        retention=retention,
        key_retention=retention + EXTENDED_RETENTION,
        limit=BATCH_DEDUPE_KEYS,
    )
    return has_more_queues or deleted_key_count == BATCH_DEDUPE_KEYS
