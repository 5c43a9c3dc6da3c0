"""The steps that a live attempt has committed, and that a restore or a failover then lost."""

from collections.abc import Iterable

from wakeline.core.database import Queries
from wakeline.models.tables.turn_states import SETTLED_STEP_STATES, StepState
from wakeline.models.turns import journal
from wakeline.models.turns.journal import Step, StepIndex, Usage
from wakeline.models.turns.scheduler import OWNED_BY_ATTEMPT, Attempt

# Without its snapshot, a turn starts again and does not load its steps.
_SAVE_LOST_START_AND_LIST_STEPS = f"""
WITH started AS (
    UPDATE turns SET
        snapshot_digest = %(snapshot_digest)s, prompt = %(prompt)b, started_at = %(started_at)s,
        key_namespace = %(key_namespace)s
    WHERE {OWNED_BY_ATTEMPT} AND snapshot_digest IS NULL
)
SELECT request, call, state FROM steps WHERE turn_id = %(id)s AND run = %(run)s
"""


async def save_lost_steps(db: Queries, attempt: Attempt, steps: Iterable[Step]) -> None:
    """Journal each of `steps` again if the database lacks it, or lacks its outcome.

    Otherwise the next attempt would repeat the step, or fail at the gap before a later one.
    """
    rows = await db.all(
        _SAVE_LOST_START_AND_LIST_STEPS,
        id=attempt.id,
        attempt=attempt.attempt,
        run=attempt.run,
        snapshot_digest=attempt.snapshot_digest,
        prompt=attempt.prompt,
        started_at=attempt.started_at,
        key_namespace=attempt.key_namespace,
    )
    stored_states = {StepIndex(row["request"], row["call"]): row["state"] for row in rows}
    for step in sorted(steps, key=lambda step: step.index):
        state = stored_states.get(step.index)
        has_outcome = step.is_settled or step.state is StepState.WAITING
        if step.tool is None:
            if state is None:
                await journal.save_reply(db, attempt, step, Usage())
        elif state is None or (has_outcome and state not in (*SETTLED_STEP_STATES, step.state)):
            await journal.save_outcome(db, attempt, step)
