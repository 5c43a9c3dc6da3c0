"""The `unknown` tool calls of `uncertain` turns, and selecting turns by those calls."""

from collections.abc import Sequence
from dataclasses import replace
from uuid import UUID

import sqlalchemy as sa
from pydantic import BaseModel, Field

from wakeline.core.database import Queries
from wakeline.models.db.pagination import StoredJson
from wakeline.models.db.statements import Condition, Parameter
from wakeline.models.queries.turns import TURNS
from wakeline.models.tables.turn_states import StepState
from wakeline.models.tables.turns import steps, turns


class UncertainCall(BaseModel):
    turn_id: UUID
    conversation: str
    tool: str
    arguments: StoredJson
    executing: bool = Field(description="Whether a thread still runs the call, past its timeout.")


def _match_unknown_steps(condition: Condition) -> Condition:
    """Return whether all `unknown` steps of a turn meet `condition`: resolving settles them all."""
    return (
        sa.select(sa.func.bool_and(condition))
        .where(
            steps.c.turn_id == turns.c.id,
            steps.c.run == turns.c.run,
            steps.c.state == StepState.UNKNOWN,
        )
        .scalar_subquery()
        .is_(True)
    )


TURNS_BY_UNCERTAIN_CALL = replace(
    TURNS,
    conditions={
        **TURNS.conditions,
        "tool": _match_unknown_steps(steps.c.tool == Parameter("tool")),
        "server": _match_unknown_steps(
            sa.func.starts_with(steps.c.tool, Parameter("server", "text").op("||")("."))
        ),
    },
)


async def list_uncertain_calls(db: Queries, turn_ids: Sequence[UUID]) -> list[UncertainCall]:
    """Return the `unknown` calls of `turn_ids`, in log order. The caller checks visibility."""
    rows = await db.all(
        """
        SELECT turn_id, conversation, tool, arguments,
               (executing_until > now()) IS TRUE AS executing
        FROM turns t JOIN steps s ON s.turn_id = t.id AND s.run = t.run AND s.state = 'unknown'
        WHERE t.id = ANY(%(ids)b::uuid[]) ORDER BY position, t.id, request, call
        """,
        ids=list(turn_ids),
    )
    return [UncertainCall(**row) for row in rows]
