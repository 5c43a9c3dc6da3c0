"""The commands and their options. Implementations are imported lazily, so `--help` is fast."""

import sys
from pathlib import Path
from typing import Annotated

import typer
lazy import psycopg

from wakeline.cli.admin import (
    config,
    conversations,
    deliveries,
    events,
    keys,
    overview,
    recover,
    turns,
)
from wakeline.cli.admin.common import Json
from wakeline.core.errors import WakelineError
lazy from wakeline.cli import service_commands
lazy from wakeline.cli.apply import apply_file
lazy from wakeline.cli.demo.scenario import run_demo
lazy from wakeline.cli.doctor.main import run_checks
lazy from wakeline.cli.init import write_starter
lazy from wakeline.cli.login import sign_in
lazy from wakeline.cli.output import print_error
lazy from wakeline.cli.run import run_services
lazy from wakeline.cli.send import send_event
lazy from wakeline.core.database_faults import DatabaseFault, classify_database_error

app = typer.Typer(
    help="A durable webhook receiver and agent-turn worker.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(config.sources_app, name="sources")
app.add_typer(config.triggers_app, name="triggers")
app.add_typer(config.destinations_app, name="destinations")
app.add_typer(events.events_app, name="events")
app.add_typer(turns.turns_app, name="turns")
app.add_typer(turns.approvals_app, name="approvals")
app.add_typer(conversations.conversations_app, name="conversations")
app.add_typer(conversations.agents_app, name="agents")
app.add_typer(deliveries.deliveries_app, name="deliveries")
app.add_typer(deliveries.subscriptions_app, name="subscriptions")
app.add_typer(keys.keys_app, name="keys")
app.add_typer(keys.actions_app, name="actions")

DEFAULT_FILE = Path("wakeline.toml")
ConfigFile = Annotated[Path, typer.Argument(metavar="[FILE]", help="The config file.")]


@app.command("run")
def run_all_services(
    file: ConfigFile = DEFAULT_FILE,
    worker: Annotated[bool, typer.Option(help="Without it, events are only stored.")] = True,
) -> None:
    """Run everything on this machine, with embedded servers unless their URLs are set."""
    run_services(file, worker)


@app.command("demo")
def start_demo(
    exit_when_done: Annotated[
        bool, typer.Option("--exit", help="Stop once the events are handled.")
    ] = False,
    model: Annotated[
        str | None, typer.Option(help="A real model, as Pydantic AI names it.")
    ] = None,
) -> None:
    """Run a bundled example, send it signed events, and show the outcome of each."""
    run_demo(model, stop_when_done=exit_when_done)


@app.command("init")
def init_config(
    file: ConfigFile = DEFAULT_FILE,
    provider: Annotated[
        str, typer.Option(help="botozap, bird, polymorfa, github or standard.")
    ] = "standard",
) -> None:
    """Write a starter config file."""
    write_starter(file, provider)


@app.command("send")
def send_test_event(
    source: Annotated[str, typer.Argument(help="The source to send to.")],
    file: Annotated[
        Path | None, typer.Argument(help="The body, or - for standard input. Default: a sample.")
    ] = None,
    id: Annotated[
        str | None, typer.Option(help="The event's id. Reuse one to send a duplicate.")
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option("--header", "-H", help="A header, as 'Name: value'.")
    ] = None,
) -> None:
    """Sign a test event as the source's sender would, and post it."""
    send_event(source, file, id, header or [])


@app.command("login")
def authorize_server(
    server: Annotated[str, typer.Argument(help="A server that has `oauth = true`.")],
    scope: Annotated[list[str] | None, typer.Option(help="An additional scope to request.")] = None,
    browser: Annotated[bool, typer.Option(help="Open the link in a local browser.")] = True,
) -> None:
    """Sign in to an MCP server by OAuth, once for every worker."""
    sign_in(server, scope or (), open_browser=browser)


app.command("overview")(overview.show_overview)
app.command("recover")(recover.recover_database)


@app.command("doctor")
def run_doctor(as_json: Json = False) -> None:
    """Check the database, Redis, the clock, the public URL, model keys, servers and tools."""
    run_checks(as_json)


@app.command("migrate")
def migrate_schema() -> None:
    """Migrate the database to the current schema."""
    service_commands.migrate_schema()


@app.command("apply")
def apply_config(
    file: ConfigFile = DEFAULT_FILE,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the difference.")] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Remove entries without a prompt.")] = False,
) -> None:
    """Store a config file in the database. Running processes reload it within 2 s."""
    apply_file(file, dry_run=dry_run, yes=yes)


@app.command("rekey")
def rotate_secret_key() -> None:
    """Re-encrypt every stored secret with the first key in WAKELINE_SECRET_KEY."""
    service_commands.rotate_secret_key()


@app.command("receiver")
def run_receiver() -> None:
    """Receive webhooks and serve the admin API."""
    service_commands.run_receiver()


@app.command("worker")
def run_worker(
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /healthz and /readyz on this port.")
    ] = None,
) -> None:
    """Route events and run turns."""
    service_commands.run_worker(health_port)


def main() -> None:
    try:
        app(prog_name="wakeline")
    except Exception as error:
        print_error(error if isinstance(error, WakelineError) else _describe_database_error(error))
        sys.exit(1)


def _describe_database_error(error: Exception) -> str:
    """Return the cause and remedy of a known database error. Re-raise any other `error`."""
    if isinstance(error, psycopg.errors.UndefinedTable | psycopg.errors.UndefinedColumn):
        return "The database does not have Wakeline's current schema. Run `wakeline migrate`."
    if not isinstance(error, psycopg.OperationalError | psycopg.errors.ReadOnlySqlTransaction):
        raise error
    if (fault := classify_database_error(error)) is DatabaseFault.UNREACHABLE:
        return f"{fault}. Check WAKELINE_DATABASE_URL.\n{error}".strip()
    return fault.description
