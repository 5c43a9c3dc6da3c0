"""The main flows, in a real browser."""

import json
import re

from playwright.sync_api import expect

from tests.dashboard import seed_data
from tests.dashboard.client import DashboardClient, click_button, confirm_action, sign_in
from tests.harness.event_loop import Gate
from tests.harness.model import build_call
from tests.harness.stack import build_message, sign_standard_headers


def click_link(page, name):
    page.get_by_role("link", name=name).first.click()


def test_setup_from_an_empty_dashboard_to_a_turn_timeline(stack, open_page):
    model_gate = Gate()
    stack.model.set_replies(lambda _: model_gate.block() or build_call("crm.tag", label="late"))
    agents = {"support": {"model": stack.model.name, "allow": ["crm.tag"]}}
    stack.apply({"servers": {"crm": {"url": stack.tools.url}}, "agents": agents})
    stack.start_receiver()
    stack.start_worker()
    page = open_page(stack)
    page.clock.install()
    page.goto("/")
    sign_in(page, "a guess")
    expect(page.get_by_role("alert")).to_contain_text("neither the admin token nor a key")
    sign_in(page)

    click_link(page, "Add a source")
    page.get_by_label("Name").fill("store")
    page.get_by_label("Conversation optional").fill("data.customer")
    click_button(page, "Add the source")
    expect(page.get_by_role("alert")).to_contain_text("conversation:")
    page.get_by_label("Conversation optional").fill("body.data.customer")
    click_button(page, "Add the source")
    secret = page.locator("#notice code").inner_text()
    expect(page.get_by_text(f"{stack.url}/hooks/store", exact=True)).to_be_visible()
    page.reload()
    assert secret not in page.content()

    click_link(page, "Add a trigger")
    page.get_by_label("Name").fill("inbound")
    click_button(page, "Add the trigger")
    expect(page.locator("#notice")).to_contain_text("Added inbound")
    page.goto("/sources/store")
    click_button(page, "Send a test event")
    click_button(page, "Send")

    # The page refreshes automatically, and keeps its <details> elements open.
    page.get_by_text("Body", exact=True).click()
    model_gate.open()
    stack.wait_for_turn()
    page.clock.fast_forward(3000)
    expect(page.locator(".timeline")).to_contain_text(
        re.compile("Where is my order.*woke support.*crm.tag.*late.*turn completed", re.S)
    )
    expect(page.locator("details pre")).to_be_visible()
    assert stack.tools.list_effects("tag") == [{"label": "late"}]

    body = json.dumps(build_message()).encode()
    signed = sign_standard_headers(body, "m1", secret)
    assert stack.http.post("/hooks/store", content=body, headers=signed).status_code == 200
    click_button(page, "Sign out")
    expect(page).to_have_url("/signin")
    assert [action["action"] for action in stack.list_items("actions", actor="admin")] == [
        *("dashboard.sign_in", "source.add", "trigger.add", "source.test", "dashboard.sign_out")
    ]


def test_operator_actions_on_a_mobile_viewport(stack, endpoint, open_page):
    seed_data.seed_stack(stack, endpoint)
    page = open_page(stack)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto("/inbox")
    sign_in(page)

    click_button(page, "Edit")
    page.get_by_label("amount").fill("12.00")
    click_button(page, "Approve as edited")
    stack.wait_for_turn(conversation="ben")
    assert stack.tools.list_effects("refund") == [{"customer": "ada", "amount": "12.00"}]

    expect(page.locator("#notice")).to_contain_text("Approved with your changes")
    confirm_action(page, "It happened")
    stack.wait_for_turn(conversation="cho")
    assert len(stack.tools.list_calls("charge")) == 1
    expect(page.get_by_text("Nothing waits for you")).to_be_visible()

    stack.model.set_replies()
    click_link(page, "Turns")
    page.get_by_label("State").select_option("failed")
    expect(page).to_have_url("/turns?state=failed")
    click_link(page, "Retry failed")
    assert stack.wait_for_turn("failed")["conversation"] == "dev"
    click_button(page, "Retry 1 turn")
    stack.wait_for_turn(conversation="dev")

    expect(page.locator("#notice")).to_contain_text("Retrying 1 turn")
    endpoint.set_responses(200)
    page.get_by_label("Search").fill("DE")
    page.keyboard.press("Enter")
    click_link(page, "message.received")
    click_button(page, "Retry delivery")
    stack.wait_for_items("deliveries", destination="pager", state="delivered")

    expect(page.locator("#notice")).to_contain_text("Sending it now")
    click_link(page, "dev")
    click_button(page, "Pause")
    click_button(page, "Resume")
    click_button(page, "Erase")
    page.get_by_label("cannot be undone").check()
    click_button(page.get_by_role("dialog"), "Erase")
    expect(page.get_by_role("heading", name="An erased conversation")).to_be_visible()
    assert "This one will fail" not in page.content()
    actions = [action["action"] for action in stack.list_items("actions", actor="admin")]
    assert actions[2:] == [
        *("approval.approve_edited", "turn.resolve_happened", "turn.retry", "delivery.retry"),
        *("conversation.pause", "conversation.resume", "conversation.erase"),
    ]

    admin = DashboardClient(stack).sign_in()
    admin.post(f"/conversations/{stack.wait_for_turn(conversation='ada')['conversation_id']}/erase")
    assert [path for path, html in admin.crawl_pages().items() if "kettle" in html] == []


def test_a_double_click_approves_one_call(stack, open_page):
    stack.model.set_replies(build_call("crm.refund", customer="ada", amount="5"))
    page = open_page(stack.start(agent={"ask": ["crm.refund"]}))
    for customer in ("ada", "ben"):
        stack.send_message(customer=customer)
    stack.wait_for_items("approvals", 2)
    page.goto("/inbox")
    sign_in(page)
    approve = page.get_by_role("button", name="Approve", exact=True).first
    approve.hover()

    # Pause animations, to simulate a second click immediately after the next page renders.
    devtools = page.context.new_cdp_session(page)
    devtools.send("Animation.enable")
    devtools.send("Animation.setPlaybackRate", {"playbackRate": 0})
    post_urls = []
    page.on("request", lambda request: request.method == "POST" and post_urls.append(request.url))
    approve.dblclick()
    expect(page.locator("#notice")).to_contain_text("Approved")
    page.wait_for_load_state()
    approve.click(force=True)
    page.reload()
    assert len(post_urls) == len(stack.list_items("approvals")) == 1
