"""No API key can set, change or bypass a trigger's `bind`."""

import pytest

from tests.access.conftest import create_token
from tests.dashboard.client import DashboardClient
from tests.harness.model import build_call
from tests.harness.stack import SECRET

BIND = {"crm.send": {"to": "'a'"}}
OTHER_BIND = {"crm.send": {"to": "'b'"}}
UNBOUND_TRIGGER = {"source": "shop", "agent": "support"}
SOURCE = {"provider": "standard", "secret": SECRET}


def configure_bound_trigger(stack, bind=BIND, **triggers):
    stack.configure(
        agent={"bind": {}},
        trigger={"bind": bind},
        sources={"bank": SOURCE},
        agents={"sales": {"model": stack.model.name, "allow": ["crm.send"]}},
        triggers={"leads": {"source": "shop", "agent": "sales", "types": "lead"}} | triggers,
    )


@pytest.mark.parametrize("sources", [["shop", "bank"], None], ids=["limited", "unlimited"])
def test_a_key_cannot_change_or_bypass_a_binding(stack, model, tools, sources):
    configure_bound_trigger(stack, notes=UNBOUND_TRIGGER | {"action": "note", "types": "note"})
    stack.start_receiver()
    token = create_token(stack, sources)
    triggers_before = stack.get("triggers")

    for method, name, fields in [
        ("PATCH", "inbound", {"bind": OTHER_BIND}),
        ("PATCH", "inbound", {"bind": {}}),
        ("PATCH", "inbound", {"bind": None}),
        ("PUT", "inbound", UNBOUND_TRIGGER),
        ("PATCH", "inbound", {"agent": "sales"}),
        ("PATCH", "inbound", {"source": "bank"}),
        ("DELETE", "inbound", None),
        ("PUT", "second", UNBOUND_TRIGGER),
        ("PUT", "second", UNBOUND_TRIGGER | {"source": "bank"}),
        ("PUT", "second", UNBOUND_TRIGGER | {"bind": OTHER_BIND}),
        ("PATCH", "leads", {"bind": OTHER_BIND}),
        ("PATCH", "leads", {"agent": "support"}),
        ("PATCH", "notes", {"action": "run"}),
    ]:
        response = stack.call_api(method, f"triggers/{name}", token, json=fields)
        assert (response.status_code, "bind" in response.text) == (403, True), (name, fields)
    form = (
        DashboardClient(stack)
        .sign_in(token)
        .load_form("/triggers/inbound/edit", "/triggers/inbound")
    )
    assert form(bind="").status_code == 403

    assert stack.get("triggers") == triggers_before
    model.set_replies(build_call("crm.send", to="b", text="Hi"))
    stack.start_worker()
    stack.send_message()
    stack.wait_for_turn()
    assert [arguments["to"] for arguments in tools.list_effects("send")] == ["a"]


def test_a_key_edits_other_fields_and_the_admin_edits_the_binding(stack):
    configure_bound_trigger(stack)
    stack.start_receiver()
    token = create_token(stack, ["shop"])

    trigger = stack.call_api("PATCH", "triggers/inbound", token, json={"batch": 3}).json()
    assert (trigger["batch"], trigger["bind"]) == (3, BIND)
    for method, path, fields in [
        ("PUT", "triggers/inbound", trigger | {"where": "body.data.text"}),
        ("PUT", "triggers/notes", UNBOUND_TRIGGER | {"action": "note"}),
        ("PUT", "triggers/more-leads", {"source": "shop", "agent": "sales"}),
        ("DELETE", "triggers/more-leads", None),
        ("PATCH", "sources/shop", {"conversation": "body.data.thread"}),
    ]:
        assert stack.call_api(method, path, token, json=fields).is_success, path

    changed = stack.call_api("PATCH", "triggers/inbound", json={"bind": OTHER_BIND})
    assert changed.json()["bind"] == OTHER_BIND
    assert stack.call_api("DELETE", "triggers/inbound").status_code == 204


def test_a_key_cannot_change_a_source_expression_that_a_binding_reads(stack):
    configure_bound_trigger(stack, bind={"crm.send": {"to": "conversation"}})
    stack.start_receiver()
    token = create_token(stack, ["shop"])

    for fields in [{"conversation": "'b'"}, {"conversation": None}, {"provider": "hmac"}]:
        assert stack.call_api("PATCH", "sources/shop", token, json=fields).status_code == 403
    assert stack.call_api("PATCH", "sources/shop", token, json={"ignore": "body.spam"}).is_success
    assert stack.call_api("PATCH", "sources/shop", json={"conversation": "'b'"}).is_success


def test_a_queued_turn_keeps_its_binding_when_another_source_reuses_the_trigger_name(
    stack, model, tools
):
    bank_trigger = {"source": "bank", "agent": "support"}
    configure_bound_trigger(stack, bank=bank_trigger)
    model.set_replies(build_call("crm.send", to="b", text="Hi"))
    stack.start_receiver()
    stack.post("agents/support/pause")
    stack.start_worker()
    stack.send_message()
    stack.wait_for_turn("queued")
    stack.call_api("DELETE", "triggers/inbound").raise_for_status()
    token = create_token(stack, ["bank"])
    stack.call_api("PUT", "triggers/inbound", token, json=bank_trigger).raise_for_status()

    stack.post("agents/support/resume")

    stack.wait_for_turn()
    assert [arguments["to"] for arguments in tools.list_effects("send")] == ["a"]
