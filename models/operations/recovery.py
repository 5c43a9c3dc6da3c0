"""Ending the hold after a restore, by releasing or cancelling the work at risk."""

from datetime import datetime
from functools import partial

from pydantic import AwareDatetime, BaseModel, Field

from wakeline.core.errors import ConflictError
from wakeline.core.principal import Principal
from wakeline.core.wakeups import Queue
from wakeline.models.audit import record_action
from wakeline.models.events.log import lock_log
from wakeline.models.operations.body import Body
from wakeline.models.operations.bulk import apply_to_each
from wakeline.models.operations.turns import cancel_turn
from wakeline.models.queries.recovery import (
    IS_EVENT_AT_RISK,
    Restore,
    find_open_restore,
    list_cancellable_turns,
)
from wakeline.models.services import Services

_SET_ASIDE_REASON = "It was cancelled after a restore. Route it again if it was never handled."


class Recovery(Body):
    cancel_received_before: AwareDatetime | None = Field(
        None,
        description="Cancel the work for earlier events. Use the report's `listed_at` for all of "
        "it, or its `restore.detected_at` for that in the backup. By default, all is released.",
    )


class RecoveryResult(BaseModel):
    cancelled_turns: int = 0
    set_aside_events: int = 0
    is_released: bool = Field(False, description="If false, more is to cancel: send it again.")


async def recover_database(
    services: Services, principal: Principal, recovery: Recovery
) -> RecoveryResult:
    """Cancel one page of the selected work. If no more remains, release all the rest."""
    principal.require_all_sources()
    if (restore := await find_open_restore(services.db)) is None:
        raise ConflictError("No restore was detected, so no work is held.")
    result = RecoveryResult()
    if cutoff := recovery.cancel_received_before:
        result.set_aside_events = await _set_aside_unrouted_events(services, cutoff)
        turn_ids = await list_cancellable_turns(services.db, cutoff)
        cancel = partial(cancel_turn, services, principal)
        cancelled = await apply_to_each(turn_ids, cancel, dry_run=False, next_cursor=None)
        result.cancelled_turns = cancelled.count
        if await list_cancellable_turns(services.db, cutoff):
            return result
    await _release_hold(services, principal, restore, "cancel" if cutoff else "release")
    result.is_released = True
    return result


async def _set_aside_unrouted_events(services: Services, received_before: datetime) -> int:
    async with services.db.transaction() as tx:
        await lock_log(tx)  # so that every earlier event either has its turns or is set aside
        event_ids = await tx.column(
            f"""
            UPDATE events SET state = 'set_aside', reason = %(reason)s
            WHERE {IS_EVENT_AT_RISK} AND received_at < %(received_before)s
            RETURNING id
            """,
            reason=_SET_ASIDE_REASON,
            received_before=received_before,
        )
    return len(event_ids)


async def _release_hold(
    services: Services, principal: Principal, restore: Restore, verb: str
) -> None:
    async with services.db.transaction() as tx:
        # A held turn must not absorb the next one, which would change the keys of both.
        await tx.run(
            """
            UPDATE turns SET batch = 1, restarts_left = 0
            WHERE state IN ('queued', 'running', 'waiting', 'uncertain') AND batch > 1
            """
        )
        await tx.run("UPDATE restores SET recovered_at = now() WHERE id = %(id)s", id=restore.id)
        await record_action(tx, principal, f"restore.{verb}", restore.id)
    services.health.clear_cache()
    services.wakeups.send(Queue.TURNS, Queue.ROUTE)
