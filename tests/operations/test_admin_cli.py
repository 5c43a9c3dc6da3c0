import json
import re
import subprocess
import sys
import uuid
from io import StringIO
from unittest.mock import patch

import httpx2
import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from tests.harness.model import Status, build_call
from tests.harness.stack import build_message
from tests.harness.tools import DISCONNECT, respond_in_sequence
from tests.outbox.client import Client
from tests.outbox.conftest import SOURCE, build_destination, insert_events, wait_until_routed
from tests.sources.conftest import wakeline
from wakeline.cli import output
from wakeline.cli.admin import events
from wakeline.cli.api_client import ApiClient
from wakeline.cli.main import app
from wakeline.cli.output import to_single_line

__all__ = ["wakeline"]

CONTROL_TEXT = "[bold]x[/] \x1b]0;title\x07\x1b[2J\x9b1m\u202e\r\nforged row"
COMMAND_GROUPS = {
    name: group.commands
    for name, group in typer.main.get_command(app).commands.items()
    if hasattr(group, "commands")
}


class RequestInterceptedError(Exception):
    pass


def fetch_operations(stack):
    paths = stack.get("openapi.json")["paths"]
    return {
        (method.upper(), path.removeprefix("/api/v1/")): operation
        for path in paths
        if path.startswith("/api/v1/")
        for method, operation in paths[path].items()
    }


def test_every_operation_and_filter_of_the_api_has_a_command(stack, wakeline, monkeypatch):
    stack.start_receiver()
    id, requested = str(uuid.uuid4()), set()

    def intercept_request(self, method, *path, **options):
        """Respond to preliminary lookups. Any other request ends the command."""
        requested.add((method, "/".join(path).replace(id, "{}")))
        if (method, path) == ("GET", ("recovery",)):
            return httpx2.Response(200, json={"restore": id, "listed_at": "", "lost_actions": []})
        if method == "GET" and (len(path) == 1 or path[1:] == (id,)):
            return httpx2.Response(200, json={"items": [], "next": None, "id": id, "key": ""})
        raise RequestInterceptedError

    monkeypatch.setattr(ApiClient, "request", intercept_request)
    monkeypatch.setattr(ApiClient, "__init__", lambda self: None)
    extras = {
        "add": [["--scope", "read"]],
        "set": [["--url", "x"]],
        "resolve": [["--happened"]],
        "erase": [["--yes"], ["--yes", "--source", "shop"]],
    }
    commands = [["overview"], ["sources", "rejections"], ["recover", "--release"]]
    for resource, actions in COMMAND_GROUPS.items():
        for action, command in actions.items():
            names = {parameter.name for parameter in command.params}
            assert "as_json" in names, (resource, action)
            subject = [] if action in ("list", "tail") else [id]
            commands += [[resource, action, *subject, *extra] for extra in extras.get(action, [[]])]
            if "on_all" in names:
                state = ["--state", "x"] if "state" in names else []
                commands.append([resource, action, "--all", *state, *extras.get(action, [[]])[0]])
    for command in commands:
        typer.testing.CliRunner().invoke(app, [*command, "--json"])

    operations = fetch_operations(stack)
    assert {(method, re.sub(r"{\w+}", "{}", path)) for method, path in operations} == requested
    for resource, actions in COMMAND_GROUPS.items():
        filters = {
            parameter["name"] for parameter in operations["GET", resource].get("parameters", [])
        }
        options = {parameter.name for parameter in actions["list"].params}
        assert filters - {"cursor", "order", "limit"} == options - {"as_json", "limit"}, resource


def test_an_operator_can_recover_from_each_failure(stack, wakeline, model, tools, endpoint):
    def list_items(*arguments):
        return json.loads(wakeline(*arguments, "--json"))["items"]

    replies = {"bad": Status(400), "refund": build_call("crm.refund", customer="c", amount="9")}
    model.respond = lambda request: (
        "Done." if request.step else replies.get(request.texts[0], "Done.")
    )
    tools.after["refund"] = respond_in_sequence(DISCONNECT)
    endpoint.set_responses(500)
    stack.start(
        agent={"ask": ["crm.refund"]},
        destinations={"app": build_destination(endpoint.url, retry=[])},
    )
    for text, customer in (("bad", "c1"), ("bad", "c2"), ("refund", "c3")):
        stack.send_message(text, customer)
    stack.wait_for_items("turns", 2, state="failed")
    stack.wait_for_items("deliveries", 3, state="failed")
    stack.wait_for_items("approvals")
    assert "failed turns: 2  (wakeline turns list --state failed)" in wakeline("overview")

    del replies["bad"]
    assert "Would retry 2" in wakeline("turns", "retry", "--all", "--since", "1h", "--dry-run")
    assert "Retried 0" in wakeline("turns", "retry", "--all", "--until", "2020-01-01")
    assert "Retried 2" in wakeline("turns", "retry", "--all")
    stack.wait_for_items("turns", 2, state="completed")
    assert "or else --all" in wakeline("turns", "retry", fails=True)
    assert "or else --all" in wakeline("turns", "retry", uuid.uuid4(), "--dry-run", fails=True)
    assert wakeline("turns", "list", "--state", "faild", fails=True).startswith("--state: ")
    assert "not an id" in wakeline("turns", "show", "nope", fails=True)
    assert "how long ago" in wakeline("turns", "list", "--since", "yesterday", fails=True)

    [approval] = list_items("approvals", "list")
    wakeline("approvals", "approve", approval["id"], "--arguments", '{"amount": "5"}')
    wakeline("turns", "resolve", stack.wait_for_turn("uncertain")["id"], "--happened")
    assert "crm.refund" in wakeline("turns", "show", stack.wait_for_turn(conversation="c3")["id"])
    assert tools.list_effects("refund") == [{"customer": "c", "amount": "5"}]

    endpoint.set_responses(200)
    assert "Retried 3" in wakeline("deliveries", "retry", "--all", "--destination", "app")
    stack.wait_for_items("deliveries", 3, state="delivered")

    assert wakeline("conversations", "pause", "c1", "--takeover", "--for", "1h") == "Paused.\n"
    assert [c["key"] for c in list_items("conversations", "list", "--paused", "true")] == ["c1"]
    assert "--yes" in wakeline("conversations", "erase", "c1", fails=True)
    assert "app" in wakeline("conversations", "erase", "c1", "--yes")
    assert wakeline("agents", "pause", "support") == "Paused.\n"

    token = wakeline("keys", "add", "ci", "--scope", "read,subscribe").split()[-1]
    Client(stack, token=token).subscribe(endpoint.url)
    [subscription] = list_items("subscriptions", "list")
    assert "is ended" in wakeline("subscriptions", "end", subscription["id"])
    error = wakeline("agents", "resume", "support", fails=True, WAKELINE_ADMIN_TOKEN=token)
    assert "'operate' scope" in error
    wakeline("keys", "revoke", "ci")
    assert list_items("actions", "list", "--limit", "1")[0]["action"] == "key.revoke"


def test_explain_suggests_route_only_if_it_has_an_effect(stack, wakeline, endpoint):
    stack.start(trigger={"types": "order.*"})
    stack.send_message(id="m1")
    [event] = stack.wait_for_items("events", state="unmatched")
    wakeline("destinations", "add", "app", "--url", endpoint.url, "--source", "shop")
    assert "events route" in wakeline("events", "explain", "m1")
    wakeline("events", "route", "m1")
    assert wakeline("events", "explain", "m1").endswith("destinations.app: already routed\n")

    wakeline("triggers", "set", "inbound", "--types", "*")
    stack.execute_sql("UPDATE events SET message = 'one'")
    stack.post(f"events/{event['id']}/route")
    stack.execute_sql(
        """
        INSERT INTO events (source, external_id, type, message, raw)
        VALUES ('shop', 'duplicate', 'message.received', 'one', '{}')
        """
    )
    wait_until_routed(stack)
    explanation = wakeline("events", "explain", "duplicate")
    assert "inbound: no, it had this message from another event" in explanation
    assert "events route" not in explanation


def test_untrusted_escapes_and_markup_are_printed_literally(
    stack, wakeline, model, tools, endpoint
):
    model.set_replies(
        build_call("crm.send", text=CONTROL_TEXT),
        build_call("crm.refund", customer=CONTROL_TEXT, amount="1"),
    )
    tools.after["send"] = lambda call: CONTROL_TEXT
    endpoint.respond = lambda post: Status(500, body=CONTROL_TEXT).to_response()
    stack.start(
        agent={"ask": ["crm.refund"]},
        destinations={"app": build_destination(endpoint.url, retry=[])},
    )
    stack.post_webhook(build_message(CONTROL_TEXT, CONTROL_TEXT, CONTROL_TEXT))
    [approval], [delivery] = (
        stack.wait_for_items("approvals"),
        stack.wait_for_items("deliveries", state="failed"),
    )
    for command in (
        *[[resource, "list"] for resource in ("events", "turns", "approvals", "conversations")],
        *[["events", action, delivery["event_id"]] for action in ("show", "explain")],
        ["turns", "show", approval["turn_id"]],
        ["approvals", "show", approval["id"]],
        ["deliveries", "show", delivery["id"]],
        ["conversations", "show", CONTROL_TEXT],
    ):
        for rendered in (wakeline(*command), wakeline(*command, "--json")):
            assert "[bold]x[/]" in rendered, command
            assert rendered.replace("\n", "").isprintable(), command
            assert "\nforged" not in rendered.replace(" ", ""), command
    assert json.loads(wakeline("events", "raw", delivery["event_id"]))["type"] == CONTROL_TEXT


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_no_text_can_move_the_cursor_or_start_a_line(text):
    rendered = to_single_line(text)
    assert len(f"<{rendered}>".splitlines()) == 1
    assert not any(ord(character) < 32 or 127 <= ord(character) < 160 for character in rendered)


@given(st.lists(st.text("ab漢 ", max_size=120), min_size=1, max_size=5), st.integers(60, 200))
def test_a_table_fits_its_terminal_and_keeps_every_character_and_each_id_whole(cells, width):
    id, console = str(uuid.UUID(int=0)), Console(file=StringIO(), width=width, force_terminal=True)
    with patch.object(output, "stdout_console", console):
        output.print_table(["id", *"xyzvw"[: len(cells)]], [[id, *cells]])
    rendered = Text.from_ansi(console.file.getvalue()).plain
    assert max(map(cell_len, rendered.splitlines())) <= width
    assert id in rendered
    with patch.object(output, "stdout_console", console):
        output.print_table(["at", "x", "subject"], [[at := "2027-01-08T06:19:45", cells[0], id]])
    assert re.search(f"{at} .* {id}", console.file.getvalue())
    assert [rendered.count(c) for c in "ab漢"] == ["".join(cells).count(c) for c in "ab漢"]


def test_tail_skips_no_event_across_a_receiver_outage(stack, monkeypatch):
    for name, value in stack.build_environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(events, "_POLL_INTERVAL_SECONDS", 0.01)
    stack.start(sources={"bank": SOURCE})
    insert_events(stack, 12, source="bank")
    wait_until_routed(stack)
    event_stream = events._follow_events({"source": "bank"})
    assert [int(next(event_stream)["external_id"]) for _ in range(10)] == list(range(3, 13))

    original_request, failures = ApiClient.request, respond_in_sequence(True, True)

    def request_with_failures(*arguments, **options):
        if failures(None):
            raise events.UnavailableError("It is restarting.")
        return original_request(*arguments, **options)

    monkeypatch.setattr(ApiClient, "request", request_with_failures)
    stack.send_message()
    insert_events(stack, 1500, source="bank")
    # The lowest id simulates a long-running transaction that commits last.
    stack.execute_sql(
        "INSERT INTO events (id, source, external_id, type) VALUES (%(id)s, 'bank', '0', 'late')",
        id=uuid.UUID(int=1),
    )
    assert sorted(int(next(event_stream)["external_id"]) for _ in range(1501)) == list(range(1501))


def test_help_imports_no_slow_library():
    code = "import sys, wakeline.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-P", "-c", code], text=True).split()
    assert not {"pydantic", "rich", "httpx2", "psycopg", "fastapi"} & set(loaded)
    assert not {"sqlalchemy", "pydantic_ai"} & set(loaded)


def test_an_admin_command_imports_neither_sqlalchemy_nor_pydantic_ai(stack):
    stack.start_receiver()
    result = stack.run_cli("turns", "list", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.stdout == "No turns.\n"
    assert " httpx2" in result.stderr
    assert "sqlalchemy" not in result.stderr
    assert "pydantic_ai" not in result.stderr


@pytest.mark.parametrize(
    "command",
    ["turns show", "turns cancel", "approvals deny", "deliveries retry", "subscriptions end"],
)
def test_a_malformed_id_is_rejected_without_a_receiver(wakeline, command):
    assert "'1234' is not an id" in wakeline(*command.split(), "1234", fails=True)
