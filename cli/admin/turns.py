"""`wakeline turns` and `approvals`."""

import json
from typing import Annotated, Any

import typer

from wakeline.cli.admin.common import (
    Json,
    create_command_group,
    print_fields,
    print_json,
    print_list,
)
from wakeline.cli.admin.filter_options import (
    All,
    DryRun,
    Id,
    OptionalId,
    add_filter_options,
    add_list_command,
    add_show_command,
    apply_action,
    print_state,
)
from wakeline.core.errors import ValidationFailedError
lazy from wakeline.cli.api_client import ApiClient
lazy from wakeline.cli.output import print_message

turns_app = create_command_group("Inspect, retry, cancel or resolve agent turns.")
approvals_app = create_command_group("Approve or deny the tool calls that require approval.")

_FILTERS = "state agent agent_version source conversation conversation_id trigger unconfirmed"

add_list_command(
    turns_app, "turns", _FILTERS, "id agent conversation state created_at reason", "No turns."
)


@turns_app.command("show")
def show_turn(id: Id, as_json: Json = False) -> None:
    """Show a turn with its events, and each model reply and tool call."""
    turn = ApiClient().call("GET", "turns", id)
    if as_json:
        print_json(turn)
        return
    events, steps = turn.pop("events"), turn.pop("steps")
    print_fields(turn, as_json)
    print_message()
    print_list(events, ("id", "received_at", "type", "external_id"), as_json, "No events.")
    print_message()
    rows = [_build_step_row(step) for step in steps]
    print_list(rows, ("run", "step", "state", "arguments", "result"), as_json, "No steps yet.")


@turns_app.command("retry")
@add_filter_options(f"{_FILTERS} since until")
def retry_turns(
    id: OptionalId = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Restart with the current agent.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="With --fresh: even if it may write again.")
    ] = False,
    on_all: All = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **filters: Any,
) -> None:
    """Resume a turn from its journal. With --all, the default --state is failed."""
    apply_action("turns", "retry", id, on_all, dry_run, as_json, filters, fresh=fresh, force=force)


@turns_app.command("cancel")
@add_filter_options(f"{_FILTERS} since until")
def cancel_turns(
    id: OptionalId = None,
    on_all: All = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **filters: Any,
) -> None:
    """Cancel a turn. A tool call in flight finishes first."""
    if on_all and not filters["state"]:
        raise ValidationFailedError("--all requires --state queued, running or waiting.")
    apply_action("turns", "cancel", id, on_all, dry_run, as_json, filters)


@turns_app.command("resolve")
@add_filter_options(f"{_FILTERS} tool server since until")
def resolve_turns(
    id: OptionalId = None,
    happened: Annotated[
        bool | None,
        typer.Option("--happened/--not-happened", help="If it did not, it is sent again."),
    ] = None,
    on_all: All = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    **filters: Any,
) -> None:
    """Record whether an uncertain turn's tool call happened. --tool and --server match the call."""
    if happened is None:
        raise ValidationFailedError(
            "Check whether the call happened, and add --happened or --not-happened."
        )
    apply_action("turns", "resolve", id, on_all, dry_run, as_json, filters, happened=happened)


add_list_command(
    approvals_app,
    "approvals",
    "state agent source conversation tool turn_id",
    "id conversation tool state created_at arguments",
    "No approvals. `--state all` lists those that were decided.",
)
add_show_command(
    approvals_app, "approvals", "Show a call, with the arguments that it would be sent with."
)


@approvals_app.command("approve")
def approve_call(
    id: Id,
    arguments: Annotated[
        str | None, typer.Option(help="A JSON object, whose members replace the model's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Approve the tool call."""
    try:
        edits = None if arguments is None else json.loads(arguments)
        json.dumps(edits, allow_nan=False)
    except ValueError as error:
        raise ValidationFailedError(
            f"--arguments must be JSON, such as '{{\"amount\": 5}}': {error}"
        ) from None
    approval = ApiClient().call("POST", "approvals", id, "approve", json={"arguments": edits})
    print_state("approvals", approval, as_json)


@approvals_app.command("deny")
def deny_call(
    id: Id,
    reason: Annotated[str | None, typer.Option(help="The reason sent to the model.")] = None,
    as_json: Json = False,
) -> None:
    """Deny the tool call."""
    approval = ApiClient().call("POST", "approvals", id, "deny", json={"reason": reason})
    print_state("approvals", approval, as_json)


def _build_step_row(step: dict[str, Any]) -> dict[str, Any]:
    """Return `step` with the columns that `turns show` prints."""
    result = step["result"]
    if step["kind"] == "model" and isinstance(result, dict):
        result = " ".join([result["text"], *(f"→ {call}" for call in result["calls"])]).strip()
    state = "executing" if step["executing"] else step["state"]
    return step | {"step": step["tool"] or "model", "state": state, "result": result}
