"""Retrying, cancelling and resolving turns at an operator's request."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from typing import Literal
from uuid import UUID

from pydantic import Field, StrictBool

from wakeline.core.database import Database, Transaction
from wakeline.core.errors import ConflictError, NotFoundError
from wakeline.core.principal import Principal
from wakeline.core.wakeups import Queue
from wakeline.models.audit import record_action
from wakeline.models.db.pagination import MAX_PAGE_SIZE, Label, Page
from wakeline.models.operations.body import Body
from wakeline.models.operations.bulk import BulkResult, apply_to_each
from wakeline.models.queries.revisions import compute_revision
from wakeline.models.queries.turn_order import list_in_log_order, sort_in_log_order
from wakeline.models.queries.turns import TURNS, TurnFilter, TurnView
from wakeline.models.queries.uncertain_calls import (
    TURNS_BY_UNCERTAIN_CALL,
    UncertainCall,
    list_uncertain_calls,
)
from wakeline.models.services import Services
from wakeline.models.tables.turn_states import TurnState
from wakeline.models.turns import transitions
from wakeline.models.turns.locking import LockedTurn, lock_turn
from wakeline.providers import json_codec

_CONFIRMED_RESULT = (
    "The call was made. An operator confirmed that, and its result was not recorded."
)

_REMEDY_BY_STATE = {
    TurnState.RUNNING: "Wait for it, or cancel it.",
    TurnState.WAITING: "Approve or deny its call, or cancel it.",
    TurnState.UNCERTAIN: "Only resolve ends that state: check whether its call happened.",
    TurnState.COMPLETED: 'Retry it with "fresh" to run it again from the start.',
}

_CONFIRM_UNKNOWN_STEP = """
UPDATE steps SET state = 'done', result = %(result)b, settled_at = clock_timestamp()
WHERE turn_id = %(id)s AND run = %(run)s AND state = 'unknown'
"""

_RESET_UNKNOWN_STEP = """
UPDATE steps SET state = 'ready', result = NULL, send_count = 0, first_sent_at = NULL
WHERE turn_id = %(id)s AND run = %(run)s AND state = 'unknown'
"""


class Retry(Body):
    fresh: bool = False
    force: bool = False


class Selection(TurnFilter):
    state: TurnState
    limit: int = Field(MAX_PAGE_SIZE, ge=1, le=MAX_PAGE_SIZE)
    dry_run: bool = Field(False, exclude=True)


class RetrySelection(Selection):
    state: TurnState = TurnState.FAILED
    order: Literal["newest", "oldest"] = Field("oldest", description="Ignored: always log order.")
    fresh: bool = Field(False, exclude=True)
    force: bool = Field(False, exclude=True)


class ResolveSelection(Selection):
    state: Literal[TurnState.UNCERTAIN] = TurnState.UNCERTAIN
    order: Literal["newest", "oldest"] = Field("oldest", description="Ignored: always log order.")
    tool: Label | None = Field(None, description="The uncertain call's tool, as `server.tool`.")
    server: Label | None = Field(None, description="The server of the uncertain call's tool.")
    happened: StrictBool = Field(exclude=True)


class ResolveResult(BulkResult):
    calls: list[UncertainCall] = Field(description="The uncertain calls of the turns in `ids`.")
    revisions: dict[UUID, str] = Field(exclude=True)  # for `resolve_revisions`


async def retry_turn(
    services: Services,
    principal: Principal,
    turn_id: UUID,
    *,
    fresh: bool = False,
    force: bool = False,
) -> None:
    """Queue the turn to resume its journal, with the same idempotency keys.

    With `fresh`, it starts a new run instead, which requires `force` if it has sent a write.
    """
    await _requeue_turn(services.db, principal, turn_id, fresh=fresh, force=force)
    _wake_workers(services)


async def retry_turns(
    services: Services, principal: Principal, selection: RetrySelection
) -> BulkResult:
    """Retry one page of the turns that match `selection`, in log order."""
    page = await list_in_log_order(services.db, principal, selection)
    requeue = partial(_requeue_turn, fresh=selection.fresh, force=selection.force)
    return await _apply_to_page(services, principal, page, requeue, dry_run=selection.dry_run)


async def cancel_turn(services: Services, principal: Principal, turn_id: UUID) -> None:
    """Cancel a `queued`, `running` or `waiting` turn. A call in flight finishes first."""
    await _stop_turn(services.db, principal, turn_id)
    _wake_workers(services)


async def cancel_turns(
    services: Services, principal: Principal, selection: Selection
) -> BulkResult:
    """Cancel one page of the turns that match `selection`."""
    page = await TURNS.list_page(services.db, principal, selection)
    return await _apply_to_page(services, principal, page, _stop_turn, dry_run=selection.dry_run)


async def resolve_turn(
    services: Services, principal: Principal, turn_id: UUID, *, happened: bool
) -> None:
    """Settle the `unknown` step of an `uncertain` turn, and queue the turn.

    If `happened`, the step becomes `done`. Otherwise it becomes `ready`, and is sent again.
    """
    await _settle_unknown_steps(services.db, principal, turn_id, happened=happened)
    _wake_workers(services)


async def resolve_turns(
    services: Services, principal: Principal, selection: ResolveSelection
) -> ResolveResult:
    """Resolve one page of the `uncertain` turns that match `selection`, in log order."""
    page = await TURNS_BY_UNCERTAIN_CALL.list_ascending(
        services.db, principal, selection, "position"
    )
    revisions = {turn.id: compute_revision(turn) for turn in page.items}
    calls = await list_uncertain_calls(services.db, list(revisions))
    result = await resolve_revisions(
        services, principal, revisions, happened=selection.happened, dry_run=selection.dry_run
    )
    resolved_ids = set(result.ids)
    return ResolveResult(
        **vars(result) | {"next": page.next},
        calls=[call for call in calls if call.turn_id in resolved_ids],
        revisions=revisions,
    )


async def resolve_revisions(
    services: Services,
    principal: Principal,
    revisions: Mapping[UUID, str],
    *,
    happened: bool,
    dry_run: bool = False,
) -> BulkResult:
    """Resolve the turns in `revisions`, in log order. Skip each whose revision has changed."""

    async def resolve_one(id: UUID) -> None:
        await _settle_unknown_steps(
            services.db, principal, id, happened=happened, revision=revisions[id], dry_run=dry_run
        )

    ids = await sort_in_log_order(services.db, revisions)
    result = await apply_to_each(ids, resolve_one, dry_run=dry_run, next_cursor=None)
    _wake_workers(services)
    return result


def _wake_workers(services: Services) -> None:
    # ROUTE is for the system events that a transition emits.
    services.wakeups.send(Queue.TURNS, Queue.ROUTE)


async def _apply_to_page(
    services: Services,
    principal: Principal,
    page: Page[TurnView],
    operation: Callable[..., Awaitable[None]],
    *,
    dry_run: bool,
) -> BulkResult:
    result = await apply_to_each(
        [turn.id for turn in page.items],
        partial(operation, services.db, principal, dry_run=dry_run),
        dry_run=dry_run,
        next_cursor=page.next,
    )
    # Once, at the end: an earlier wake-up could start a turn that is about to be cancelled.
    _wake_workers(services)
    return result


async def _requeue_turn(
    db: Database,
    principal: Principal,
    turn_id: UUID,
    *,
    fresh: bool,
    force: bool,
    dry_run: bool = False,
) -> None:
    allowed_states = (
        TurnState.FAILED,
        TurnState.CANCELLED,
        TurnState.QUEUED,
        *([TurnState.COMPLETED] if fresh else []),
    )
    async with _lock_turn_in_state(db, principal, turn_id, allowed_states) as (tx, turn):
        if turn.erased:
            raise ConflictError("The turn's events were erased, so it cannot run again.")
        if fresh and not force and (write_tools := await _list_called_write_tools(tx, turn_id)):
            raise ConflictError(
                f"The turn has called {', '.join(write_tools)}, and a fresh start may do so again. "
                'Add "force" to accept that, or retry without "fresh" to resume.'
            )
        if dry_run:
            return
        if fresh:
            await transitions.begin_next_run(tx, turn)
        await tx.run(
            """
            UPDATE turns
            SET crash_count = 0, retry_count = 0, stalled_since = NULL, active_seconds = 0,
                restarts_left = 0
            WHERE id = %(id)s
            """,
            id=turn_id,
        )
        await transitions.transition_turn(tx, turn, TurnState.QUEUED)
        action = "turn.retry_fresh" if fresh else "turn.retry"
        await record_action(tx, principal, action, turn_id, turn.source)


async def _stop_turn(
    db: Database, principal: Principal, turn_id: UUID, *, dry_run: bool = False
) -> None:
    async with _lock_turn_in_state(
        db, principal, turn_id, (TurnState.QUEUED, TurnState.RUNNING, TurnState.WAITING)
    ) as (
        tx,
        turn,
    ):
        if not dry_run:
            await transitions.stop_turn(tx, turn, f"Cancelled by {principal.name}.")
            await record_action(tx, principal, "turn.cancel", turn_id, turn.source)


async def _settle_unknown_steps(
    db: Database,
    principal: Principal,
    turn_id: UUID,
    *,
    happened: bool,
    revision: str | None = None,
    dry_run: bool = False,
) -> None:
    async with _lock_turn_in_state(db, principal, turn_id, (TurnState.UNCERTAIN,)) as (tx, turn):
        if revision not in (None, compute_revision(turn)):
            raise ConflictError(
                "The turn has run again since it was selected. Check its latest call first."
            )
        if not happened and (tool := await _find_executing_tool(tx, turn_id)):
            raise ConflictError(
                f"{tool} is still executing on its worker, and may yet take effect. The turn "
                "continues when the call returns. To abandon the call, stop that worker first."
            )
        if dry_run:
            return
        if happened:
            result = json_codec.dump(_CONFIRMED_RESULT)
            await tx.run(_CONFIRM_UNKNOWN_STEP, id=turn_id, run=turn.run, result=result)
        else:
            await tx.run(_RESET_UNKNOWN_STEP, id=turn_id, run=turn.run)
        await tx.run(
            """
            UPDATE turns SET crash_count = 0, retry_count = 0, stalled_since = NULL
            WHERE id = %(id)s
            """,
            id=turn_id,
        )
        await transitions.transition_turn(tx, turn, TurnState.QUEUED)
        action = "turn.resolve_happened" if happened else "turn.resolve_not_happened"
        await record_action(tx, principal, action, turn_id, turn.source)


async def _find_executing_tool(tx: Transaction, turn_id: UUID) -> str | None:
    tool: str | None = await tx.value(
        """
        SELECT tool FROM steps
        WHERE turn_id = %(id)s AND state = 'unknown' AND executing_until > clock_timestamp()
        """,
        id=turn_id,
    )
    return tool


async def _list_called_write_tools(tx: Transaction, turn_id: UUID) -> list[str]:
    """Return the tools whose writes may have taken effect, in any run of the turn."""
    return await tx.column(
        """
        SELECT DISTINCT tool FROM steps
        WHERE turn_id = %(id)s AND safety <> 'read_only'
          AND state IN ('sent', 'unknown', 'done', 'unconfirmed')
        """,
        id=turn_id,
    )


@asynccontextmanager
async def _lock_turn_in_state(
    db: Database, principal: Principal, turn_id: UUID, allowed_states: tuple[TurnState, ...]
) -> AsyncIterator[tuple[Transaction, LockedTurn]]:
    """Yield a transaction and the locked turn, whose state must be in `allowed_states`."""
    async with db.transaction() as tx:
        turn = await lock_turn(tx, turn_id)
        if turn is None or not principal.can_access(turn.source):
            raise NotFoundError(f"There is no turn {turn_id}.")
        if (state := turn.state) not in allowed_states:
            remedy = _REMEDY_BY_STATE.get(state, "")
            raise ConflictError(
                f"The turn is {state}, not {' or '.join(allowed_states)}. {remedy}".strip()
            )
        yield tx, turn
