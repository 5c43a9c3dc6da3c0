"""A form applies once, to the revision that its page showed, and changes only edited fields."""

import html
import re

from tests.dashboard.client import DashboardClient
from tests.harness.model import Status, build_call
from tests.harness.stack import ADMIN_TOKEN
from tests.harness.tools import DISCONNECT
from tests.outbox.conftest import build_destination
from wakeline.providers.presets import PRESETS
from wakeline.receiver.dashboard.request_context import MAX_FORM_BYTES, MAX_FORM_FIELDS


def is_stale(response):
    return response.status_code == 409 and "changed since the page was shown" in response.text


def test_a_stale_page_does_not_resend_or_resolve_a_call(stack, endpoint):
    stack.model.set_replies(build_call("crm.refund", customer="ada", amount="5"))
    stack.tools.after["refund"] = lambda _: DISCONNECT
    audit = build_destination(endpoint.url)
    admin = DashboardClient(stack.start(destinations={"audit": audit})).sign_in()
    stack.send_message()
    path = f"/turns/{stack.wait_for_turn('uncertain')['id']}"

    send, confirm_call = (
        admin.load_form(path, f"{path}/{action}") for action in ("did-not-happen", "happened")
    )
    send()
    stack.wait_for_turn("uncertain")
    assert is_stale(send())
    assert is_stale(confirm_call())
    admin.load_form(path, f"{path}/happened")()
    stack.wait_for_turn()

    stack.tools.after.clear()
    start_over = admin.load_form(path, f"{path}/retry")
    start_over()
    stack.wait_for_turn()
    assert is_stale(start_over())
    assert len(stack.tools.list_calls("refund")) == 3

    path = f"/deliveries/{stack.wait_for_items('deliveries', state='delivered')[0]['id']}"
    send_again = admin.load_form(path, f"{path}/retry")
    send_again()
    stack.wait_for_items("deliveries", state="delivered")
    assert is_stale(send_again())
    endpoint.wait_for_posts(2)


def test_a_bulk_retry_applies_only_to_unchanged_previewed_turns(stack):
    stack.model.respond = lambda request: Status(400)
    admin = DashboardClient(stack.start()).sign_in()
    for customer in ("early", "dealt with"):
        stack.send_message(customer=customer)
    stack.wait_for_items("turns", 2, state="failed")
    retry = admin.load_form("/turns/retry?within=1h", "/turns/retry")
    stack.post("turns/retry", conversation="dealt with")
    stack.send_message(customer="late")
    stack.wait_for_items("turns", 3, state="failed")
    stack.model.set_replies()
    retry()
    assert "Retrying 1 turn. 1 had changed" in admin.read("/turns")
    assert stack.wait_for_turn()["conversation"] == "early"
    stack.wait_for_items("turns", 2, state="failed")


def test_a_stale_page_does_not_undo_a_change_or_rotate_twice(admin, stack_without_worker):
    edit, remove = (
        admin.load_form(f"/triggers/inbound{page}", f"/triggers/inbound{action}")
        for page, action in (("/edit", ""), ("", "/remove"))
    )
    edit(batch="7")
    assert is_stale(edit(debounce="2s"))
    assert is_stale(remove())
    assert stack_without_worker.get("triggers/inbound")["batch"] == 7

    admin.post("/sources", name="rotated", provider="standard")
    rotate = admin.load_form("/sources/rotated", "/sources/rotated/rotate")
    assert rotate(overlap="0s").status_code == 204
    assert is_stale(rotate())
    admin.load_form("/sources/rotated", "/sources/rotated/remove")()


def test_an_approval_shows_untruncated_arguments_and_changes_only_edited_ones(stack):
    schema = {"amount": {"type": "number"}, "note": {"type": "string"}}
    stack.tools.tools[3]["inputSchema"] = {"type": "object", "properties": schema}
    extra_arguments = {f"n{n}": n for n in range(100)} | {"long": "x" * 60_000 + "the end"}
    stack.model.set_replies(
        build_call("crm.refund", amount=5, note=" a\nb\x1b\n", **extra_arguments)
    )
    admin = DashboardClient(stack.start(agent={"ask": ["crm.refund"]})).sign_in()
    stack.send_message()
    [approval] = stack.wait_for_items("approvals")
    conversation_path = f"/conversations/{stack.wait_for_turn('waiting')['conversation_id']}"
    for page in ("/inbox", f"/turns/{approval['turn_id']}", conversation_path):
        assert "xthe end</span>" in admin.read(page), page
    path, note = f"/approvals/{approval['id']}/approve", {"argument-1": " a\r\nb\\u001b\r\n"}
    assert "amount: must be JSON" in admin.post(path, **{"argument-0": "4,50"}).text
    admin.post(path, **{"argument-0": "4.5"} | note)
    stack.wait_for_turn()
    assert stack.tools.list_effects("refund") == [
        {"amount": 4.5, "note": " a\nb\x1b\n"} | extra_arguments
    ]


def test_every_provider_can_be_added_tested_rotated_and_removed(admin, stack_without_worker):
    for provider in PRESETS:
        path = f"/sources/{provider}"
        assert admin.post("/sources", name=provider, provider=provider).status_code == 204
        page = admin.read(path)
        sample = re.search(r'name="id" value="(.*?)".*<textarea.*?>(.*)</textarea>', page, re.S)
        fields = {"id": sample[1], "body": html.unescape(sample[2])}
        event = admin.post(f"{path}/test", **fields).headers["hx-redirect"]
        assert stack_without_worker.get(event[1:])["state"] == "pending", provider
        assert "is a duplicate" in admin.post(f"{path}/test", **fields).text
        admin.load_form(path, f"{path}/rotate")(overlap="1h")
        assert "Copy the secret now" in admin.read(path)
        assert stack_without_worker.get(path[1:])["overlap_until"]
        admin.load_form(path, f"{path}/remove")()
        assert admin.http.get(path).status_code == 404


def test_a_form_parses_list_syntaxes_and_keeps_other_fields(admin, stack_without_worker):
    def save_trigger(**overrides):
        admin.load_form("/triggers/inbound/edit", "/triggers/inbound")(**overrides)
        return stack_without_worker.get("triggers/inbound")

    before = save_trigger(batch="5", start_over="true", where=" ")
    assert (before["batch"], before["start_over"], before["where"]) == (5, True, None)
    for text in ("a.*, b", " a.* ,b, ", '["a.*", "b"]'):
        assert save_trigger(types=text) == before | {"types": ["a.*", "b"]}
        assert save_trigger(types="") == before


def test_a_form_is_limited_in_total_size_and_field_count(stack_without_worker):
    def sign_in(**fields):
        return stack_without_worker.http.post("/signin", data={"token": ADMIN_TOKEN} | fields)

    half = "x" * (MAX_FORM_BYTES // 2)
    assert sign_in(first=half).status_code == 303
    for response, detail in (
        (sign_in(first=half, second=half), "limit of 1 MiB"),
        (sign_in(field=["x"] * MAX_FORM_FIELDS), "Too many fields"),
    ):
        assert response.status_code == 422
        assert detail in response.json()["detail"]


def test_a_body_that_is_not_url_encoded_is_rejected(admin, stack_without_worker):
    for body in ({"json": {"name": "a"}}, {"files": {"name": b"a"}}, {"content": b"name=a"}):
        response = admin.http.post("/keys", headers={"x-csrf-token": admin.csrf}, **body)
        assert response.status_code == 422
        assert "x-www-form-urlencoded" in response.json()["detail"]
    assert stack_without_worker.list_items("keys") == []
