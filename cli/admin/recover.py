"""`wakeline recover`."""

from typing import Annotated, Any

import typer

from wakeline.cli.admin.common import Json, format_cell, print_json, print_list
from wakeline.core.errors import ValidationFailedError
lazy from wakeline.cli.api_client import ApiClient
lazy from wakeline.cli.output import print_message

_ITEM_COLUMNS = ("id", "source", "conversation", "external_id", "received_at", "in_backup")


def recover_database(
    release: Annotated[bool, typer.Option("--release", help="Run all the held work.")] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Cancel the held work, then end the hold.")
    ] = False,
    keep_new: Annotated[
        bool, typer.Option("--keep-new", help="With --cancel: run what arrived since the restore.")
    ] = False,
    as_json: Json = False,
) -> None:
    """After a restore: list the work at risk, and release or cancel it."""
    if (release and cancel) or (keep_new and not cancel):
        raise ValidationFailedError(
            "Use either --release, or --cancel with an optional --keep-new."
        )
    api = ApiClient()
    report = api.call("GET", "recovery")
    if as_json and not (report["restore"] and (release or cancel)):
        print_json(report)
    elif not report["restore"]:
        print_message("No restore was detected, so no work is held.")
    elif release or cancel:
        cutoff = report["restore"]["detected_at"] if keep_new else report["listed_at"]
        _end_hold(api, cutoff if cancel else None, report["lost_actions"], as_json)
    else:
        _print_report(report)


def _end_hold(api: ApiClient, cutoff: str | None, lost_actions: list[Any], as_json: bool) -> None:
    total = {"cancelled_turns": 0, "set_aside_events": 0, "is_released": False}
    while not total["is_released"]:
        result = api.call("POST", "recovery", json={"cancel_received_before": cutoff})
        counts = {name: total[name] + result[name] for name in total if name != "is_released"}
        total = result | counts
    if as_json:
        print_json(total | {"lost_actions": lost_actions})
        return
    if cutoff:
        print_message(
            f"Cancelled turns: {total['cancelled_turns']:,}. "
            f"Events set aside: {total['set_aside_events']:,}."
        )
    print_message("The hold has ended.")
    _print_lost_actions(lost_actions)


def _print_report(report: dict[str, Any]) -> None:
    last_activity = format_cell("at", report["restore"]["last_activity_at"])
    print_message("The database is a restored copy. Turns and feeds are held.", "bold")
    if last_activity:
        print_message(f"It last routed an event at {last_activity}. What followed is lost.")
    for title, items, count, columns in (
        ("Unfinished turns", report["turns"], report["turn_count"], ("agent", "state")),
        ("Unrouted events", report["events"], report["event_count"], ()),
    ):
        print_message(f"\n{title} that may already have been acted on: {count:,}", "bold")
        if items:
            print_list(items, (*_ITEM_COLUMNS, *columns), as_json=False, empty_message="")
    _print_lost_actions(report["lost_actions"])
    print_message(
        "\nCancel single turns with `wakeline turns cancel ID`. "
        "Then run `wakeline recover --release`, or `wakeline recover --cancel`."
    )


def _print_lost_actions(actions: list[Any]) -> None:
    print_message("\nRepeat the erasures, revocations and rotations made since the backup.", "bold")
    columns = ("created_at", "action", "subject", "source")
    print_list(actions, columns, as_json=False, empty_message="Redis recorded none.")
