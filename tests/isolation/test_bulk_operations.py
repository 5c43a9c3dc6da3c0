"""Resolving uncertain turns by filter, and pausing or resuming every agent."""

import json
from uuid import uuid4

import pytest

from tests.dashboard.client import DashboardClient, ParsedPage
from tests.harness.model import build_call
from tests.harness.tools import DISCONNECT
from tests.outbox.conftest import SOURCE, create_key

MARKUP = "<script>\x1b[2J"


@pytest.fixture
def create_uncertain_turn(stack, model, tools):
    """A function that returns the id of a new turn, whose refund got no response."""

    def respond(request):
        tool, customer = request.texts[0].split()
        return "Done." if request.step else build_call(tool, customer=customer, amount=MARKUP)

    model.respond = respond
    tools.after["refund"] = lambda call: DISCONNECT
    stack.start(
        agent={"allow": ["crm.refund", "crm2.refund"], "bind": {}},
        servers={"crm2": {"url": tools.url}},
        sources={"bank": SOURCE},
    )

    def create_turn(customer, tool="crm.refund"):
        stack.send_message(f"{tool} {customer}", customer)
        return stack.wait_for_turn("uncertain", conversation=customer)["id"]

    return create_turn


def list_refunded_customers(tools):
    return sorted(arguments["customer"] for arguments in tools.list_calls("refund"))


def test_turns_are_previewed_and_resolved_by_filter(stack, tools, create_uncertain_turn):
    first, other, last = (
        create_uncertain_turn(customer, tool)
        for customer, tool in (("a", "crm.refund"), ("b", "crm2.refund"), ("c", "crm.refund"))
    )
    del tools.after["refund"]

    def preview(**filters):
        return stack.post("turns/resolve", happened=True, dry_run=True, **filters)

    assert preview(tool="crm2.refund")["calls"] == [
        {
            "turn_id": other,
            "conversation": "b",
            "tool": "crm2.refund",
            "arguments": {"customer": "b", "amount": MARKUP},
            "executing": False,
        }
    ]
    assert preview(server="crm")["ids"] == [first, last]
    assert preview(server="crm", tool="crm2.refund")["ids"] == []
    stack.execute_sql("UPDATE turns SET position = 0 WHERE id = %(id)s", id=last)
    page = preview(limit=2)
    assert (page["ids"], preview(cursor=page["next"])["ids"]) == ([last, first], [other])
    assert len(stack.list_items("turns", state="uncertain")) == 3

    stack.execute_sql(
        "UPDATE steps SET executing_until = now() + '1h' WHERE turn_id = %(id)s", id=last
    )
    result = stack.post("turns/resolve", happened=False, server="crm")
    assert (result["ids"], [call["turn_id"] for call in result["calls"]]) == ([first], [first])
    [skipped] = result["skipped"]
    assert skipped["id"] == last
    assert "still executing" in skipped["reason"]
    assert stack.post("turns/resolve", happened=True)["ids"] == [last, other]

    stack.wait_for_items("turns", 3, state="completed")
    assert list_refunded_customers(tools) == ["a", "a", "b", "c"]
    assert [(a["action"], a["subject"]) for a in stack.list_items("actions")][-3:] == [
        ("turn.resolve_not_happened", first),
        ("turn.resolve_happened", last),
        ("turn.resolve_happened", other),
    ]


def test_resolving_requires_a_verdict_a_scope_and_the_source(stack, create_uncertain_turn):
    turn_id = create_uncertain_turn("a")
    for body in ({}, {"happened": "no"}, {"happened": True, "state": "failed"}):
        assert stack.call_api("POST", "turns/resolve", json=body).status_code == 422
    body = {"happened": True, "state": "uncertain", "tool": "crm.refund"}
    reader, outsider, owner = (
        create_key(stack, name, scopes, sources=source)["token"]
        for name, scopes, source in (
            ("reader", "read", "shop"),
            ("outsider", ["read", "operate"], "bank"),
            ("owner", "operate", "shop"),
        )
    )
    assert stack.call_api("POST", "turns/resolve", reader, json=body).status_code == 403
    result = stack.call_api("POST", "turns/resolve", outsider, json=body).json()
    assert (result["ids"], result["skipped"], result["calls"]) == ([], [], [])
    action = "/turns/resolve?happened=true"
    form = ParsedPage(DashboardClient(stack).sign_in().read("/turns/resolve")).forms[action]
    assert DashboardClient(stack).sign_in(outsider).post(action, **form).status_code == 204
    assert stack.call_api("POST", "turns/resolve", owner, json=body).json()["ids"] == [turn_id]


def test_the_dashboard_resolves_only_the_previewed_calls(stack, tools, create_uncertain_turn):
    previewed, repeated = create_uncertain_turn("a"), create_uncertain_turn("b")
    admin = DashboardClient(stack).sign_in()
    assert 'href="/turns/resolve?agent=support"' in admin.read("/turns?agent=support")
    assert "Nothing to resolve" in admin.read("/turns/resolve?server=crm2")
    page = admin.read("/turns/resolve")
    assert page.count("<h2>crm.refund</h2>") == page.count("&lt;script&gt;\\u001b[2J") == 2
    submit = admin.load_form("/turns/resolve", "/turns/resolve?happened=false")
    stack.post(f"turns/{repeated}/resolve", happened=False)
    stack.wait_for_turn("uncertain", conversation="b")
    later = create_uncertain_turn("c")
    del tools.after["refund"]

    assert submit().status_code == 204

    assert "Resolved 1 turn. 1 had changed since the preview." in admin.read("/turns")
    assert stack.wait_for_turn()["id"] == previewed
    assert [t["id"] for t in stack.list_items("turns", state="uncertain")] == [repeated, later]
    admin.load_form("/turns/resolve", "/turns/resolve?happened=true")()
    stack.wait_for_items("turns", 3, state="completed")
    assert list_refunded_customers(tools) == ["a", "a", "b", "b", "c"]


def test_the_cli_previews_and_resolves(stack, create_uncertain_turn):
    turn_id = create_uncertain_turn("a")
    command = ("turns", "resolve", "--all", "--happened", "--server", "crm")
    preview = stack.run_cli(*command, "--dry-run").stdout
    for text in (turn_id, "crm.refund", '"customer": "a"', "Would resolve 1 of the turns."):
        assert text in preview
    assert "\x1b" not in preview
    assert "Pass an id, or else --all" in stack.run_cli(*command, uuid4()).stderr
    result = json.loads(stack.run_cli(*command, "--json").stdout)
    assert (result["ids"], result["calls"][0]["tool"]) == ([turn_id], "crm.refund")
    assert stack.wait_for_turn()["id"] == turn_id


def list_paused_flags(stack):
    return [agent["paused"] for agent in stack.get("agents")["items"]]


def test_all_agents_are_paused_and_resumed(stack, model):
    stack.start(agents={"billing": {"model": model.name}})
    assert "or else --all" in stack.run_cli("agents", "pause").stderr
    items = json.loads(stack.run_cli("agents", "pause", "--all", "--json").stdout)["items"]
    assert [(item["name"], item["paused"]) for item in items] == [
        ("billing", True),
        ("support", True),
    ]
    stack.send_message()
    assert stack.wait_for_turn("queued")["held_by"] == "agent_pause"

    assert stack.run_cli("agents", "resume", "--all").returncode == 0

    stack.wait_for_turn()
    admin = DashboardClient(stack).sign_in()
    admin.load_form("/agents", "/agents/pause")()
    assert list_paused_flags(stack) == [True, True]
    admin.load_form("/agents", "/agents/resume")()
    assert list_paused_flags(stack) == [False, False]
    subjects = [action["subject"] for action in stack.list_items("actions", action="agent.pause")]
    assert subjects == ["billing", "support"] * 2


def test_pausing_all_agents_is_atomic_and_requires_every_source(stack, model):
    stack.configure(agents={"billing": {"model": model.name}})
    stack.start_receiver()
    limited_key = create_key(stack, scopes="operate", sources="shop")
    assert stack.call_api("POST", "agents/pause", limited_key["token"]).status_code == 403
    assert stack.call_api("POST", "agents/pause", json={"dry_run": True}).status_code == 422
    stack.execute_sql("ALTER TABLE agents ADD CHECK (name <> 'support' OR NOT paused)")

    headers = {"authorization": f"Bearer {stack.options['admin_token']}", "connection": "close"}
    assert stack.http.post("/api/v1/agents/pause", headers=headers).status_code == 500

    assert list_paused_flags(stack) == [False, False]
    assert stack.list_items("actions", action="agent.pause") == []
