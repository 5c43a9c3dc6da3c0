"""`wakeline overview`."""

from typing import Annotated, Any

import typer

from wakeline.cli.admin.common import Json, print_json, print_list
lazy from wakeline.cli.api_client import ApiClient
lazy from wakeline.cli.output import print_message, to_single_line

# For each count in the overview's `attention`, the command that lists its items.
_ATTENTION_COMMANDS = {
    "approvals": "approvals list",
    "uncertain_turns": "turns list --state uncertain",
    "paused_conversations": "conversations list --paused true",
    "failed_turns": "turns list --state failed",
    "unconfirmed_turns": "turns list --unconfirmed true",
    "failed_deliveries": "deliveries list --state failed",
    "set_aside_events": "events list --state set_aside",
    "unreadable_events": "events list --state unreadable",
}


def show_overview(
    period: Annotated[str, typer.Option(help="1h, 24h, 7d or 30d.")] = "24h", as_json: Json = False
) -> None:
    """Show what needs an operator, the backlog, and the totals for a recent period."""
    overview = ApiClient().call("GET", "overview", params={"period": period})
    if as_json:
        print_json(overview)
        return
    problems = _list_problems(overview)
    print_message("Needs attention" if problems else "Nothing needs attention.", "bold")
    for problem in problems:
        print_message(f"  {problem}", "yellow")

    total = overview["total"]
    print_message(f"\nLast {period}", "bold")
    print_message(f"  events   {total['events']:,}, and {total['repeats']:,} duplicates dropped")
    print_message(f"  turns    {total['completed']:,} completed, {total['failed']:,} failed")
    if total["latency_p50"] is not None:
        print_message(
            f"  latency  {total['latency_p50']:.2f} s median, {total['latency_p95']:.2f} s p95"
        )
    print_message(f"  cost     ${total['cost']:,.2f} for {total['tokens']:,} tokens")

    print_message("\nNow", "bold")
    print_message(f"  workers  {overview['live_workers']}")
    for kind, backlog in overview["backlog"].items():
        if backlog["count"]:
            age = backlog["age_seconds"]
            due = "none is due" if age is None else f"the oldest due for {age:,.0f} s"
            print_message(f"  waiting  {kind}: {backlog['count']:,}, {due}")
    print_message()
    sources = [source | {"source": source["name"]} for source in overview["sources"]]
    columns = ("source", "status", "events", "last_event_at", "last_rejection")
    print_list(sources, columns, as_json, "No sources yet. Try: wakeline sources add --help")


def _list_problems(overview: dict[str, Any]) -> list[str]:
    """Return one line for each condition that needs an operator."""
    problems = [] if overview["live_workers"] else ["No worker is running, so events wait."]
    for problem in overview["problems"]:
        problems.append(to_single_line(f"{problem['summary']} {problem['detail'] or ''}".strip()))
    for name, command in _ATTENTION_COMMANDS.items():
        if count := overview["attention"][name]:
            problems.append(f"{name.replace('_', ' ')}: {count:,}  (wakeline {command})")
    for agent in overview["agents"]:
        if agent["paused"] or agent["failure"]:
            problems.append(
                f"agent {agent['name']}: {to_single_line(agent['failure'] or 'paused')}"
            )
    for server in overview["failing_servers"]:
        reason = to_single_line(server["reason"] or "it keeps failing")
        problems.append(f"server {server['name']}: {reason}  (wakeline turns list --state queued)")
    for destination in overview["failing_destinations"]:
        command = f"wakeline deliveries list --destination {destination['name']}"
        error = to_single_line(destination["last_error"])
        problems.append(f"destination {destination['name']}: {error}  ({command})")
    for source in overview["sources"]:
        name = source["name"]
        if source["feed_error"]:
            problems.append(f"source {name}: {to_single_line(source['feed_error'])}")
        if source["status"] == "rejecting":
            problems.append(f"source {name} is rejecting  (wakeline sources rejections {name})")
    return problems
