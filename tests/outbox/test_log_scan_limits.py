"""The cost of a client's read is independent of the log's length."""

import pytest

from tests.harness import event_loop
from wakeline.core.database import Database, Queries
from wakeline.models.deliveries.event_filter import Selection
from wakeline.models.subscriptions import cursors, log_reader

EVENT_COUNT, OLD_COUNT, SCAN_LIMIT = 4000, 3000, 100
HOUR_MS = 3_600_000

# The first three events are the only ones with their source, type and conversation.
INSERT_EVENTS = f"""
INSERT INTO events (id, position, source, external_id, type, conversation, raw, state)
SELECT (lpad(to_hex(ms - CASE WHEN n <= {OLD_COUNT} THEN 2 * {HOUR_MS} ELSE 0 END), 12, '0')
        || lpad(to_hex(n), 20, '0'))::uuid, n,
       label, '', label || '_type', label, '{{}}', 'routed'
FROM generate_series(1, {EVENT_COUNT}) AS n, CAST(date_part('epoch', now()) * 1000 AS bigint) AS ms,
     CAST(CASE WHEN n <= 3 THEN 'rare' ELSE 'common' END AS text) AS label;
UPDATE log SET head = {EVENT_COUNT};
ANALYZE events
"""
COUNT_ROWS_READ = """
SELECT pg_stat_get_xact_tuples_returned('events'::regclass)
       + sum(pg_stat_get_xact_tuples_returned(indexrelid))
FROM pg_index WHERE indrelid = 'events'::regclass
"""


@pytest.mark.parametrize("plan_cache_mode", ["force_custom_plan", "force_generic_plan"])
def test_no_read_scans_the_whole_log(stack, monkeypatch, plan_cache_mode):
    for module in (cursors, log_reader):
        monkeypatch.setattr(module, "SCAN_POSITIONS", SCAN_LIMIT)
    stack.execute_sql(INSERT_EVENTS)

    async def read_latest(db, visible=None, **filters):
        page = await log_reader.read_latest_page(db, Selection.from_filters(visible, **filters), 2)
        assert (page.through.position, page.has_more) == (EVENT_COUNT, False)
        return [event.position for event in page.events], page.start.truncated

    async def replay_from(db, source, cursor, max_age_ms):
        selection = Selection.from_filters(None, source)
        start = await cursors.resolve_start(db, selection, cursor, max_age_ms)
        page = await log_reader.read_page(db, selection, start, 1)
        return start.cursor.position, start.truncated, len(page.events)

    async def check_reads():
        async with Database(stack.options["database_url"]) as pool, pool.transaction() as tx:
            await tx.run(f"SET LOCAL plan_cache_mode = {plan_cache_mode}")
            db = ScanLimitedQueries(tx)
            assert await read_latest(db) == ([EVENT_COUNT - 1, EVENT_COUNT], False)
            for filters in ({"source": "rare"}, {"type": "rare_type"}, {"conversation": "rare"}):
                assert await read_latest(db, **filters) == ([2, 3], False)
            assert await read_latest(db, frozenset(["rare", "other"])) == ([2, 3], False)
            assert await read_latest(db, source="other") == ([], False)
            assert await read_latest(db, type="rare*") == ([], True)
            assert await read_latest(db, source="common", type="rare*") == ([], True)

            assert await replay_from(db, "common", "0", HOUR_MS) == (OLD_COUNT, True, 1)
            assert await replay_from(db, "common", "0", 0) == (EVENT_COUNT, True, 0)
            assert await replay_from(db, "common", "0", 1e300) == (0, False, 1)
            assert await replay_from(db, "common", str(OLD_COUNT + 500), HOUR_MS) == (
                OLD_COUNT + 500,
                False,
                1,
            )
            assert await replay_from(db, "rare", str(OLD_COUNT - SCAN_LIMIT), HOUR_MS) == (
                OLD_COUNT,
                False,
                0,
            )
            assert await replay_from(db, "rare", "3", HOUR_MS) == (OLD_COUNT, True, 0)

    event_loop.run_coroutine(check_reads())


@pytest.mark.parametrize("new_event_count", [2, 20])
def test_a_restore_after_resolve_start_sets_truncated_and_skips_no_event(stack, new_event_count):
    def replace_events(first_position, last_position):
        stack.execute_sql(
            f"""
            DELETE FROM events WHERE position >= {first_position};
            INSERT INTO events (position, source, external_id, type, raw, state)
            SELECT n, 'shop', '', '', '{{}}', 'routed'
            FROM generate_series({first_position}, {last_position}) AS n;
            UPDATE log SET head = {last_position}
            """
        )

    async def check_reads():
        async with Database(stack.options["database_url"]) as db:
            replace_events(1, 10)
            start = await cursors.resolve_start(db, selection := Selection.from_filters(None), None)
            replace_events(6, 5 + new_event_count)
            page = await log_reader.read_page(db, selection, start, 100)
            assert page.start.truncated
            assert [event.position for event in page.events] == list(range(6, 6 + new_event_count))

    event_loop.run_coroutine(check_reads())


class ScanLimitedQueries(Queries):
    """Asserts that each statement reads few events. It runs 7 times, so that it is prepared."""

    def __init__(self, tx):
        self._tx = tx

    async def all(self, sql, /, **params):
        for _ in range(7):
            initial_count = await self._tx.value(COUNT_ROWS_READ)
            rows = await self._tx.all(sql, **params)
            assert await self._tx.value(COUNT_ROWS_READ) - initial_count < 5 * SCAN_LIMIT, (
                sql,
                params,
            )
        return rows
