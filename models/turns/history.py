"""A conversation's history, read from the journals of its earlier turns.

It is not stored a second time. It is read as of the turn's start, so a turn that resumes sees the
same history as its first attempt.
"""

from dataclasses import dataclass, field

from wakeline.core.database import Queries
from wakeline.models.events.log import CONTENT_BYTES, Event, load_events
from wakeline.models.tables.turn_states import TurnState
from wakeline.models.turns.journal import Step
from wakeline.models.turns.scheduler import Attempt

MAX_HISTORY_BYTES = 256 * 1024
# Attachments have a budget of their own, so that a photo never displaces text.
MAX_ATTACHMENT_BYTES = 1024 * 1024


@dataclass
class EarlierTurn:
    prompt: bytes
    final_state: TurnState | None  # None if it had not finished when the reading turn started
    runs: dict[int, list[Step]] = field(default_factory=dict)
    is_collapsed: bool = False  # the model sees only which writes the turn made

    @property
    def size_bytes(self) -> int:
        return len(self.prompt) + sum(step.size_bytes for run in self.runs.values() for step in run)

    @property
    def has_steps(self) -> bool:
        return any(self.runs.values())


async def load_history(db: Queries, attempt: Attempt, limit: int) -> list[EarlierTurn | Event]:
    """Return the latest `limit` turns and notes that fit `MAX_HISTORY_BYTES`, oldest first."""
    if not limit:
        return []
    entries = await db.all(
        f"""
        WITH latest AS (
            (SELECT position, id AS turn_id, NULL::uuid AS event_id, run, journal_bytes AS size,
                    prompt, CASE WHEN finished_at < %(as_of)s THEN state END AS final_state
             FROM turns WHERE conversation_id = %(conversation)s AND started_at < %(as_of)s
             AND prompt IS NOT NULL ORDER BY started_at DESC LIMIT %(limit)s)
            UNION ALL
            (SELECT position, NULL, event_id, NULL,
                    (SELECT {CONTENT_BYTES} FROM events e WHERE id = event_id), NULL, NULL
             FROM trigger_matches WHERE conversation_id = %(conversation)s AND noted_at < %(as_of)s
             ORDER BY position DESC LIMIT %(limit)s)
        )
        SELECT turn_id, event_id, run, prompt, final_state FROM (
            SELECT latest.*,
                   sum(size) OVER (ORDER BY position DESC, turn_id DESC) - size AS bytes_after
            FROM latest
        ) sized
        WHERE bytes_after < {MAX_HISTORY_BYTES} ORDER BY position DESC, turn_id DESC LIMIT %(limit)s
        """,
        conversation=attempt.conversation_id,
        as_of=attempt.started_at,
        limit=limit,
    )
    turns = {
        entry["turn_id"]: EarlierTurn(entry["prompt"], entry["final_state"], {entry["run"]: []})
        for entry in entries
        if entry["turn_id"]
    }
    if turns:
        rows = await db.all(
            f"""
            SELECT turn_id, run, request, call, tool, safety,
                   CASE WHEN settled_at >= %(as_of)s THEN 'sent' ELSE state END AS state,
                   CASE WHEN settled_at < %(as_of)s THEN result END AS result,
                   CASE WHEN settled_at < %(as_of)s AND {MAX_ATTACHMENT_BYTES} >=
                       sum(octet_length(rich_result)) FILTER (WHERE settled_at < %(as_of)s)
                       OVER (ORDER BY created_at DESC) THEN rich_result END AS rich_result
            FROM steps WHERE turn_id = ANY(%(ids)b::uuid[]) AND created_at < %(as_of)s
            ORDER BY turn_id, run, request, call
            """,
            ids=list(turns),
            as_of=attempt.started_at,
        )
        for row in rows:
            turns[row.pop("turn_id")].runs.setdefault(row.pop("run"), []).append(Step(**row))
    note_ids = [entry["event_id"] for entry in entries if entry["event_id"]]
    notes = {event.id: event for event in await load_events(db, note_ids)} if note_ids else {}
    return [turns.get(entry["turn_id"]) or notes[entry["event_id"]] for entry in reversed(entries)]
