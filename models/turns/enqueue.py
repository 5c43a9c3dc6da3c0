"""Adding matched events to their conversations: to a queued turn, or to the history as notes."""

from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple
from uuid import UUID

from wakeline.core.database import Queries, Row, Transaction
from wakeline.models.events.matching import Match
from wakeline.models.turns.conversations import begin_takeover
from wakeline.models.turns.scheduler import reschedule_conversations
from wakeline.providers import json_codec
from wakeline.providers.presets.base import MIB

MAX_DEBOUNCE_FACTOR = 5  # a turn waits at most this many debounces, however many events arrive
MAX_RESTARTS = 2
MAX_EVENT_MEMORY_BYTES = 32 * MIB  # of a turn with several events

type _ConversationKey = tuple[str, str, str]  # agent, source, key


class _LockedConversation(NamedTuple):
    id: UUID
    is_taken_over: bool


class _MatchRow(NamedTuple):
    match: Match
    conversation_id: UUID
    turn_id: UUID | None  # None for a note


@dataclass
class _OpenTurn:
    """A turn that has not started, to which further events can be added."""

    conversation_id: UUID
    grouping_key: bytes
    event_count: int = 0
    event_memory_bytes: int = 0
    turn_id: UUID | None = None
    new_matches: list[Match] = field(default_factory=list)

    def can_accept(self, match: Match) -> bool:
        return (
            self.grouping_key == match.grouping_key
            and self.event_count < match.trigger.batch
            and self.event_memory_bytes + match.event.memory_bytes <= MAX_EVENT_MEMORY_BYTES
        )

    def to_row(self) -> Row:
        first = self.new_matches[0]
        trigger, (agent, source, key) = first.trigger, first.conversation
        can_restart = first.chat if trigger.start_over is None else trigger.start_over
        is_full = self.event_count >= trigger.batch
        return {
            "id": self.turn_id,
            "conversation_id": self.conversation_id,
            "agent": agent,
            "source": source,
            "conversation": key,
            "trigger": first.name,
            "position": first.event.position,
            "grouping_key": self.grouping_key.hex(),
            "trigger_bind": json_codec.dump(trigger.bind).hex(),
            "event_count": self.event_count,
            "event_memory_bytes": self.event_memory_bytes,
            "batch": trigger.batch,
            "hops": max(match.event.hops for match in self.new_matches),
            "restarts_left": MAX_RESTARTS if can_restart else 0,
            "debounce_seconds": 0 if is_full else trigger.get_debounce(first.chat).total_seconds(),
        }


async def enqueue_matches(tx: Transaction, matches: list[Match]) -> set[float]:
    """Store `matches`, which are in log order. Return the seconds until their turns are due."""
    delays: set[float] = set()
    # A takeover changes what happens to the events after it, so it ends a group.
    for is_takeover, grouped in groupby(matches, lambda match: match.trigger.action == "pause"):
        group = list(grouped)
        conversations = await _lock_conversations(tx, group)
        if is_takeover:
            for match in group:
                conversation_id = conversations[match.conversation].id
                await begin_takeover(tx, conversation_id, match.trigger.pause_for, match.event.hops)
        delays |= await _assign_to_turns(tx, group, conversations)
    return delays


async def get_matched_triggers(db: Queries, event_id: UUID) -> set[str]:
    query = "SELECT trigger FROM trigger_matches WHERE event_id = %(id)s"
    return set(await db.column(query, id=event_id))


async def _lock_conversations(
    tx: Transaction, matches: list[Match]
) -> dict[_ConversationKey, _LockedConversation]:
    """Create the conversations that do not exist, and lock all of them."""
    agents, sources, keys = zip(*{match.conversation for match in matches}, strict=True)
    rows = await tx.all(
        """
        INSERT INTO conversations (agent, source, key)
        SELECT agent, source, key
        FROM unnest(%(agents)b::text[], %(sources)b::text[], %(keys)b::text[])
            AS matched (agent, source, key)
        ON CONFLICT (key, agent, source) DO UPDATE SET last_event_at = excluded.last_event_at
        RETURNING id, agent, source, key, (taken_over_until > now()) IS TRUE AS is_taken_over
        """,
        agents=list(agents),
        sources=list(sources),
        keys=list(keys),
    )
    return {
        (row["agent"], row["source"], row["key"]): _LockedConversation(
            row["id"], row["is_taken_over"]
        )
        for row in rows
    }


async def _assign_to_turns(
    tx: Transaction,
    matches: list[Match],
    conversations: dict[_ConversationKey, _LockedConversation],
) -> set[float]:
    conversation_ids = [conversation.id for conversation in conversations.values()]
    last_turns = await _load_open_turns(tx, conversation_ids)
    turns = list(last_turns.values())
    notes: list[_MatchRow] = []
    for match in matches:
        conversation = conversations[match.conversation]
        if match.trigger.action != "run" or conversation.is_taken_over:
            notes.append(_MatchRow(match, conversation.id, None))
            continue
        turn = last_turns.get(conversation.id)
        if turn is None or not turn.can_accept(match):
            turn = last_turns[conversation.id] = _OpenTurn(conversation.id, match.grouping_key)
            turns.append(turn)
        turn.new_matches.append(match)
        turn.event_count += 1
        turn.event_memory_bytes += match.event.memory_bytes

    turns = [turn for turn in turns if turn.new_matches]
    await _save_turns(tx, turns)
    assigned = [
        _MatchRow(match, turn.conversation_id, turn.turn_id)
        for turn in turns
        for match in turn.new_matches
    ]
    await _save_matches(tx, assigned + notes)
    return await reschedule_conversations(tx, conversation_ids)


async def _load_open_turns(tx: Transaction, conversation_ids: list[UUID]) -> dict[UUID, _OpenTurn]:
    """Return each conversation's last turn, if that has not started."""
    rows = await tx.all(
        """
        SELECT conversation_id, grouping_key, event_count, event_memory_bytes, id AS turn_id
        FROM unnest(%(ids)b::uuid[]) AS requested_id, LATERAL (
            SELECT id, conversation_id, grouping_key, event_count, event_memory_bytes, batch, state,
                   started_at
            FROM turns WHERE conversation_id = requested_id
            ORDER BY position DESC, id DESC LIMIT 1
        ) last_turn
        WHERE state = 'queued' AND started_at IS NULL AND batch > 1
        """,
        ids=conversation_ids,
    )
    return {row["conversation_id"]: _OpenTurn(**row) for row in rows}


async def _save_turns(tx: Transaction, turns: list[_OpenTurn]) -> None:
    """Insert or extend `turns`, and set the `turn_id` of each."""
    if not turns:
        return
    turn_ids = await tx.column(
        f"""
        WITH input AS MATERIALIZED (
            SELECT input.*, coalesce(id, next_id()) AS turn_id
            FROM json_to_recordset(%(turns)s::json) AS input (
                id uuid, conversation_id uuid, agent text, source text, conversation text,
                trigger text, position bigint, grouping_key text, trigger_bind text,
                event_count int, batch int, hops int, restarts_left int, debounce_seconds float8,
                event_memory_bytes bigint)
        ), saved AS (
            INSERT INTO turns AS t (
                id, conversation_id, agent, source, conversation, trigger, position, grouping_key,
                trigger_bind, event_count, batch, hops, restarts_left, created_at, not_before,
                event_memory_bytes)
            SELECT turn_id, conversation_id, agent, source, conversation, trigger, position,
                   decode(grouping_key, 'hex'), decode(trigger_bind, 'hex'), event_count, batch,
                   hops, restarts_left, now(), now() + debounce_seconds * interval '1s',
                   event_memory_bytes
            FROM input
            ON CONFLICT (id) DO UPDATE SET
                event_count = excluded.event_count,
                event_memory_bytes = excluded.event_memory_bytes,
                hops = greatest(t.hops, excluded.hops),
                not_before = least(
                    excluded.not_before,
                    t.created_at + {MAX_DEBOUNCE_FACTOR} * (excluded.not_before - now()))
        )
        SELECT turn_id FROM input
        """,
        turns=json_codec.dump([turn.to_row() for turn in turns]).decode(),
    )
    for turn, turn_id in zip(turns, turn_ids, strict=True):
        turn.turn_id = turn_id


async def _save_matches(tx: Transaction, rows: list[_MatchRow]) -> None:
    await tx.run(
        """
        INSERT INTO trigger_matches (
            event_id, trigger, position, conversation_id, turn_id, noted_at)
        SELECT event_id, trigger, position, conversation_id, turn_id,
               CASE WHEN turn_id IS NULL THEN clock_timestamp() END
        FROM unnest(
            %(events)b::uuid[], %(triggers)b::text[], %(positions)b::bigint[],
            %(conversations)b::uuid[], %(turns)b::uuid[]
        ) AS input (event_id, trigger, position, conversation_id, turn_id)
        """,
        events=[row.match.event.id for row in rows],
        triggers=[row.match.name for row in rows],
        positions=[row.match.event.position for row in rows],
        conversations=[row.conversation_id for row in rows],
        turns=[row.turn_id for row in rows],
    )
