"""`wakeline conversations` and `agents`."""

import sys
from typing import Annotated, Any

import typer

from wakeline.cli.admin.common import (
    Json,
    create_command_group,
    is_id,
    print_fields,
    print_json,
    print_list,
)
from wakeline.cli.admin.filter_options import add_list_command
from wakeline.core.errors import ConflictError, NotFoundError, ValidationFailedError, WakelineError
lazy from wakeline.cli.api_client import ApiClient
lazy from wakeline.cli.output import print_message, to_single_line

conversations_app = create_command_group("Pause, resume or erase a conversation.")
agents_app = create_command_group("Show the state of agents, and pause or resume them.")

Key = Annotated[str, typer.Argument(metavar="KEY", help="The conversation's key, or its id.")]
Name = Annotated[str, typer.Argument(metavar="NAME")]
OptionalName = Annotated[str | None, typer.Argument(metavar="NAME", help="Or use --all.")]
AllAgents = Annotated[bool, typer.Option("--all", help="Every agent, in one transaction.")]

_ERASE_BY_SOURCE_HINT = "\nTo erase all that a source has under this key, add --source NAME."

add_list_command(
    conversations_app,
    "conversations",
    "agent source key paused",
    "id agent source key paused last_event_at",
    "No conversations.",
)


@conversations_app.command("show")
def show_conversation(key: Key, as_json: Json = False) -> None:
    """Show a conversation. For its turns, use `wakeline turns list --conversation KEY`."""
    print_fields(_find_conversation(key), as_json)


@conversations_app.command("pause")
def pause_conversation(
    key: Key,
    takeover: Annotated[
        bool, typer.Option("--takeover", help="An operator replies: its events never get a turn.")
    ] = False,
    pause_for: Annotated[
        str | None, typer.Option("--for", help="How long the takeover lasts, such as 2h.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Defer its events until it is resumed."""
    if pause_for and not takeover:
        raise ValidationFailedError(
            "--for requires --takeover. A plain pause lasts until `resume`."
        )
    body = {"takeover": takeover, "pause_for": pause_for}
    result = ApiClient().call(
        "POST", "conversations", _find_conversation(key)["id"], "pause", json=body
    )
    _print_pause_state(result, as_json)


@conversations_app.command("resume")
def resume_conversation(key: Key, as_json: Json = False) -> None:
    """End a pause or a takeover."""
    _print_pause_state(
        ApiClient().call("POST", "conversations", _find_conversation(key)["id"], "resume"), as_json
    )


@conversations_app.command("erase")
def erase_conversation(
    key: Key,
    source: Annotated[
        str | None, typer.Option(help="The key's source, if several sources have it.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Skip the confirmation prompt.")] = False,
    as_json: Json = False,
) -> None:
    """Erase every copy of its text and its key, permanently. An inexact key lists similar ones."""
    target: dict[str, Any] = {"source": source, "key": key}
    if not source:
        try:
            target = _find_conversation(key, _ERASE_BY_SOURCE_HINT)
        except ConflictError:
            raise
        except WakelineError:
            pass  # erasing by key also searches events, and reports its own errors
    if not yes:
        if not sys.stdin.isatty():
            raise ValidationFailedError("Erasing cannot be undone. Add --yes to confirm.")
        scope = f" on {to_single_line(target['source'])}" if target["source"] else ""
        typer.confirm(
            f"Erase {to_single_line(target['key'])}{scope} permanently?", abort=True, err=True
        )
    if "id" in target:
        erased = ApiClient().call("POST", "conversations", target["id"], "erase")
    else:
        erased = ApiClient().call("POST", "conversations", "erase", json=target)
    if as_json:
        print_json(erased)
        return
    print_message(f"Erased. Events: {erased['events']}. Turns: {erased['turns']}.")
    if erased["delivered_to"]:
        print_message(
            f"Copies delivered to these are not erased: {', '.join(erased['delivered_to'])}."
        )


@agents_app.command("list")
def list_agents(as_json: Json = False) -> None:
    """List the agents."""
    columns = ("name", "paused", "tokens_today", "daily_tokens", "backoff_until", "failure")
    items = ApiClient().call("GET", "agents")["items"]
    print_list(items, columns, as_json, "There are none. Add one to the config file.")


@agents_app.command("show")
def show_agent(name: Name, as_json: Json = False) -> None:
    """Show an agent's state, model and settings."""
    agents_by_name = {agent["name"]: agent for agent in ApiClient().call("GET", "agents")["items"]}
    if name not in agents_by_name:
        raise NotFoundError(f"There is no agent named {name!r}. See `wakeline agents list`.")
    print_fields(agents_by_name[name], as_json)


@agents_app.command("pause")
def pause_agent(
    name: OptionalName = None, on_all: AllAgents = False, as_json: Json = False
) -> None:
    """Start none of its turns, and stop running ones before their next request or call."""
    _apply_agent_action("pause", name, on_all, as_json)


@agents_app.command("resume")
def resume_agent(
    name: OptionalName = None, on_all: AllAgents = False, as_json: Json = False
) -> None:
    """End a pause, or the backoff after an outage."""
    _apply_agent_action("resume", name, on_all, as_json)


def _apply_agent_action(action: str, name: str | None, on_all: bool, as_json: bool) -> None:
    """Apply `action`, `pause` or `resume`, to the agent `name` or, with `on_all`, to all agents."""
    if (name is not None) == on_all:
        raise ValidationFailedError("Pass an agent's name, or else --all.")
    if name is not None:
        _print_pause_state(ApiClient().call("POST", "agents", name, action), as_json)
        return
    items = ApiClient().call("POST", "agents", action)["items"]
    print_list(items, ("name", "paused"), as_json, "There are no agents.")


def _find_conversation(key: str, hint: str = "") -> Any:
    """Return the conversation with this key or id. `hint` ends the error for an ambiguous key."""
    client = ApiClient()
    # A key may be a UUID too, so it is tried first.
    matches = list(client.iter_items("conversations", limit=10, key=key))
    if len(matches) > 1:
        choices = "".join(map("\n  {id} of {agent} on {source}".format_map, matches))
        raise ConflictError(f"Several conversations have this key. Pass one id:{choices}{hint}")
    if not matches and not is_id(key):
        raise NotFoundError(f"There is no conversation {key!r}. See `wakeline conversations list`.")
    return matches[0] if matches else client.call("GET", "conversations", key)


def _print_pause_state(item: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(item)
    else:
        print_message("Paused." if item["paused"] else "Resumed.")
