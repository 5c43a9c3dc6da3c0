"""Read the log for a client in pages. The cost of a read is independent of the log's length."""

from dataclasses import dataclass

from wakeline.core.database import UNPREPARED, Queries
from wakeline.models.db.skip_scan import build_ordered_equality
from wakeline.models.deliveries.event_filter import (
    EVENT_FIELD_NAMES,
    FILTERED_COLUMNS,
    SELECTION_CONDITION,
    SELECTION_RELATION,
    Selection,
    build_outgoing_columns,
)
from wakeline.models.events.log import CONTENT_BYTES, Event
from wakeline.models.subscriptions import cursors
from wakeline.models.subscriptions.cursors import (
    SCAN_POSITIONS,
    Cursor,
    ReadStart,
    build_event_id_subquery,
)
from wakeline.providers.presets.base import MIB

MAX_PAGE_EVENTS = 1000
MAX_PAGE_BYTES = MIB  # a page's last event may exceed it

_EVENT_COLUMNS = build_outgoing_columns(omit_oversized=True)


@dataclass(frozen=True)
class EventPage:
    start: ReadStart
    events: list[Event]
    through: Cursor  # the next page starts after it
    has_more: bool  # the log continues after `through`


async def read_page(db: Queries, selection: Selection, start: ReadStart, limit: int) -> EventPage:
    """Return up to `limit` events after `start`, within `MAX_PAGE_BYTES` and `SCAN_POSITIONS`."""
    statement = _build_page_statement(
        last_position=f"after + {SCAN_POSITIONS}", position_condition="position <= through"
    )
    return await _fetch_page(db, statement, selection, start, limit)


async def read_latest_page(db: Queries, selection: Selection, limit: int) -> EventPage:
    """Return the newest `limit` events.

    `start.truncated` is set if the scan reached `SCAN_POSITIONS` before it found that many.
    """
    index_column, index_values = selection.choose_index_keys()
    newest_first = _build_newest_first_query(index_column)
    [scan] = await db.all(
        f"""{UNPREPARED}
        SELECT head, positions, cardinality(positions) < %(limit)s AND EXISTS (
            SELECT FROM unnest(%(index_values)s::text[]) AS value,
                 LATERAL ({newest_first} OFFSET {SCAN_POSITIONS} LIMIT 1) unscanned
        ) AS truncated
        FROM log, LATERAL (SELECT ARRAY(
            SELECT position FROM unnest(%(index_values)s::text[]) AS value, LATERAL (
                SELECT position FROM ({newest_first} LIMIT {SCAN_POSITIONS}) e, {SELECTION_RELATION}
                WHERE position > pruned_through AND {SELECTION_CONDITION} LIMIT %(limit)s
            ) value_matches ORDER BY position DESC LIMIT %(limit)s
        ) AS positions OFFSET 0) matches
        """,
        index_values=index_values,
        limit=limit,
        **vars(selection),
    )
    head, positions = scan["head"], scan["positions"]
    first_position = min(positions, default=head + 1)
    start = ReadStart(await cursors.load_cursor(db, first_position - 1), scan["truncated"])
    statement = _build_page_statement(
        last_position="%(head)s", position_condition="position = ANY(%(positions)s::bigint[])"
    )
    return await _fetch_page(db, statement, selection, start, limit, head=head, positions=positions)


def _build_newest_first_query(index_column: str | None) -> str:
    """Return SQL for the routed events, newest first, whose `index_column` equals `value`."""
    query = f"SELECT position, {FILTERED_COLUMNS} FROM events WHERE position IS NOT NULL"
    if index_column is None:
        return f"{query} ORDER BY id DESC"
    condition = build_ordered_equality(index_column, "value")
    return f"{query} AND {condition} ORDER BY {index_column} DESC, id DESC"


def _build_page_statement(last_position: str, position_condition: str) -> str:
    """Return SQL that scans the events that meet `position_condition`, up to `last_position`.

    It is one statement, so the events, `head` and `pruned_through` come from one snapshot.
    An empty page is one row, whose event columns are null.
    """
    return f"""
        SELECT head, after, through, {build_event_id_subquery("through")} AS last_id,
               {build_event_id_subquery("%(after)s::bigint")} AS start_id, page.*
        FROM log, greatest(%(after)s::bigint, pruned_through) AS after,
             least(head, {last_position}) AS through
        LEFT JOIN LATERAL (
            SELECT match_count, event.* FROM (
                SELECT id, count(*) OVER () AS match_count,
                       sum(size) OVER (ORDER BY position) - size AS bytes_before
                FROM (
                    SELECT e.id, e.position, {CONTENT_BYTES} AS size FROM (
                        SELECT id, position, {FILTERED_COLUMNS} FROM events
                        WHERE position > after AND {position_condition}
                        ORDER BY position LIMIT {SCAN_POSITIONS}
                    ) e, {SELECTION_RELATION} WHERE {SELECTION_CONDITION}
                    ORDER BY e.position LIMIT %(limit)s + 1
                ) matches
            ) sized, LATERAL (
                SELECT {_EVENT_COLUMNS} FROM events e WHERE e.id = sized.id LIMIT 1
            ) event
            WHERE bytes_before < {MAX_PAGE_BYTES} ORDER BY event.position LIMIT %(limit)s
        ) page ON true ORDER BY position
    """


async def _fetch_page(
    db: Queries,
    statement: str,
    selection: Selection,
    start: ReadStart,
    limit: int,
    **params: object,
) -> EventPage:
    rows = await db.all(
        statement,
        after=start.cursor.position,
        limit=min(limit, MAX_PAGE_EVENTS),
        **params,
        **vars(selection),
    )
    log = rows[0]
    if start.cursor.is_rolled_back(log["head"], log["start_id"]):  # by a failover since `start`
        new_start = await cursors.resolve_start(db, selection, str(start.cursor))
        return await read_page(db, selection, ReadStart(new_start.cursor, truncated=True), limit)
    events = [Event(**{name: row[name] for name in EVENT_FIELD_NAMES}) for row in rows if row["id"]]
    is_full = events and len(events) < log["match_count"]
    through = Cursor.from_event(events[-1]) if is_full else Cursor(log["through"], log["last_id"])
    if log["after"] != start.cursor.position:  # pruned since `start` was resolved
        start = ReadStart(Cursor(log["after"], None), truncated=True)
    return EventPage(start, events, through, has_more=through.position < log["head"])


async def get_change_token(db: Queries) -> tuple[int, ...]:
    """Return a value that changes with the log's head, the config, and each key revocation."""
    [row] = await db.all(
        """
        SELECT head, (SELECT coalesce(max(version), 0) FROM config) AS config_version,
               (SELECT count(revoked_at) FROM keys) AS revocation_count
        FROM log
        """
    )
    return tuple(row.values())
