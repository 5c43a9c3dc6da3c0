"""Filters as options, and the list, show and bulk commands that resources share."""

import inspect
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from wakeline.cli.admin.common import Json, parse_id, print_fields, print_json, print_list
from wakeline.core.errors import ValidationFailedError
lazy from wakeline.cli.api_client import ApiClient, translate_fields_to_options
lazy from wakeline.cli.output import print_message

type Command = Callable[..., None]
Id = Annotated[str, typer.Argument(callback=parse_id, metavar="ID")]
OptionalId = Annotated[
    str | None, typer.Argument(callback=parse_id, metavar="ID", help="Or use --all.")
]
All = Annotated[bool, typer.Option("--all", help="Every item that the filters match.")]
DryRun = Annotated[
    bool, typer.Option("--dry-run", help="With --all: only print what would change.")
]

_TIME_FILTER_HELP = {
    "since": "A time, or how long ago: 2027-01-31T09:00, 15m, 2h, 7d.",
    "until": "As --since. A time with no zone is local.",
}
_DURATION_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days"}


def add_filter_options(names: str) -> Callable[[Command], Command]:
    """Add an option for each space-separated name. The command receives them as `**filters`."""

    def add_options(command: Command) -> Command:
        signature = inspect.signature(command)
        options = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None,
                annotation=Annotated[str | None, typer.Option(help=_TIME_FILTER_HELP.get(name))],
            )
            for name in names.split()
        ]
        *declared, _ = signature.parameters.values()
        vars(command)["__signature__"] = signature.replace(parameters=[*declared, *options])
        command.__annotations__ |= {option.name: option.annotation for option in options}
        return command

    return add_options


def parse_filters(filters: dict[str, Any]) -> dict[str, Any]:
    """Return the filters that are set, with times converted to ISO 8601 in UTC."""
    return {
        name: _parse_time(name, value) if name in _TIME_FILTER_HELP else value
        for name, value in filters.items()
        if value is not None
    }


def add_list_command(
    app: typer.Typer, resource: str, filter_names: str, columns: str, empty_message: str
) -> None:
    """Add a `list` command to `app`. `filter_names` and `columns` are space-separated."""

    @app.command("list", help=f"List {resource}, newest first.")
    @add_filter_options(f"{filter_names} since until")
    def list_items(
        limit: Annotated[int, typer.Option(min=1)] = 20, as_json: Json = False, **filters: Any
    ) -> None:
        items = ApiClient().iter_items(resource, limit=limit, **parse_filters(filters))
        print_list(items, columns.split(), as_json, empty_message)


def add_show_command(app: typer.Typer, resource: str, help: str) -> None:
    @app.command("show", help=help)
    def show_item(id: Id, as_json: Json = False) -> None:
        print_fields(ApiClient().call("GET", resource, id), as_json)


def apply_action(
    resource: str,
    action: str,
    id: str | None,
    on_all: bool,
    dry_run: bool,
    as_json: bool,
    filters: dict[str, Any],
    **body: Any,
) -> None:
    """Apply `action` to the item `id` or, with `on_all`, to every item that `filters` match."""
    filters = parse_filters(filters)
    if (id is not None) == on_all or (id is not None and (filters or dry_run)):
        raise ValidationFailedError(
            "Pass an id, or else --all. Filters and --dry-run require --all."
        )
    client = ApiClient()
    if id is not None:
        print_state(resource, client.call("POST", resource, id, action, json=body or None), as_json)
        return
    body |= filters | {"dry_run": dry_run, "order": "oldest"}
    pages = [client.call("POST", resource, action, json=body)]
    while cursor := pages[-1]["next"]:
        pages.append(client.call("POST", resource, action, json=body | {"cursor": cursor}))
    lists = {
        name: [*page[name] for page in pages]
        for name in ("ids", "skipped", "calls")
        if name in pages[0]
    }
    count = len(lists["ids"])
    if as_json:
        print_json({"dry_run": dry_run, "count": count, **lists})
        return
    if calls := lists.get("calls"):
        rows = [call | {"id": call["turn_id"]} for call in calls]
        print_list(rows, ("id", "conversation", "tool", "arguments"), as_json, "")
    for item in lists["skipped"]:
        print_message(f"Skipped {item['id']}: {translate_fields_to_options(item['reason'])}")
    past_tense = {"retry": "Retried", "cancel": "Cancelled", "resolve": "Resolved"}[action]
    print_message(f"{f'Would {action}' if dry_run else past_tense} {count} of the {resource}.")


def print_state(resource: str, item: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(item)
    else:
        singular = "delivery" if resource == "deliveries" else resource.removesuffix("s")
        print_message(f"The {singular} is {item['state']}. {item['reason'] or ''}".strip())


def _parse_time(option: str, text: str) -> str:
    """Convert a timestamp, or a duration before now such as `2h`, to ISO 8601 in UTC."""
    try:
        if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd])", text.strip().lower()):
            age = timedelta(**{_DURATION_UNITS[match[2]]: float(match[1])})
            return (datetime.now(UTC) - age).isoformat()
        return datetime.fromisoformat(text.strip()).astimezone(UTC).isoformat()
    except ValueError, OverflowError:
        raise ValidationFailedError(
            f"--{option} cannot be {text!r}. {_TIME_FILTER_HELP['since']}"
        ) from None
