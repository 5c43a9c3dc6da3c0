"""Every page with seed data, with long text and markup in each externally controlled field."""

import re

import pytest

from tests.dashboard import seed_data
from tests.dashboard.client import DashboardClient, ParsedPage, click_button, sign_in
from tests.harness.stack import build_message
from tests.outbox.conftest import create_key
from tests.outbox.endpoint import Endpoint

MARKUP = "\"'></textarea></title><x-y z=1>{{7*7}}%s\x1b[2J\u202e\u200b\U000e0041"

FIND_SERIOUS_VIOLATIONS = """async (options) =>
    (await axe.run({resultTypes: ["violations"], preload: false, ...options})).violations
        .filter(violation => ["serious", "critical"].includes(violation.impact))
        .map(violation => [violation.id, violation.nodes[0].html])
"""
# The markup is the same in dark mode and on mobile, so only these rules can differ there.
VISUAL_RULES = ["color-contrast", "link-in-text-block", "link-name", "scrollable-region-focusable"]


@pytest.fixture(scope="module")
def stack(open_shared_stack):
    endpoint = Endpoint().start()
    with open_shared_stack() as shared:
        seed_data.seed_stack(shared, endpoint, MARKUP + "_long" * 20)
        yield shared
    endpoint.stop()


def test_markup_and_escapes_show_as_text_on_every_page(stack):
    admin = DashboardClient(stack).sign_in()
    pages = admin.crawl_pages()
    pages["search"] = admin.http.get("/search", params={"q": MARKUP}).text
    pages["filter"] = admin.http.get("/events", params={"type": MARKUP, "source": MARKUP}).text
    pages["error"] = admin.http.get("/events", params={MARKUP: "1"}).text
    for path, page in pages.items():
        assert not ParsedPage(page).names & {"x-y", "z", "style"}, path
        assert not re.search("[\x1b\u202e\u200b\U000e0041]", page), path
    escaped_paths = [
        path for path, page in pages.items() if "&lt;x-y z=1&gt;{{7*7}}%s\\u001b" in page
    ]
    kinds = {re.sub(r"[0-9a-f-]{36}", "id", path) for path in escaped_paths}
    assert kinds >= {"/inbox", "/events/id", "/turns/id", "/conversations/id", "/deliveries/id"}


def test_a_limited_key_cannot_access_another_source(stack):
    stack.post_webhook(build_message("A transfer", "zoe"), source="bank")
    scopes = ["read", "operate", "configure"]
    limited_client = DashboardClient(stack).sign_in(
        create_key(stack, "teller", scopes, sources=["bank"])["token"]
    )
    pages = limited_client.crawl_pages()
    assert "A transfer" in pages["/events"]
    pages["search"] = limited_client.read("/search?q=d")
    for path, page in pages.items():
        other_source_pattern = r"\b(shop|shpo|support|audit|pager|helpdesk|ada|dev|kettle)\b"
        assert not re.findall(other_source_pattern, page), path
        assert '<span id="waiting"></span>' in page, path

    turn, [approval] = stack.wait_for_turn("failed"), stack.list_items("approvals")
    for path in (
        f"/turns/{turn['id']}",
        f"/events/{turn['events'][0]['id']}",
        f"/events/{turn['events'][0]['id']}/raw",
        f"/conversations/{turn['conversation_id']}",
        f"/deliveries/{stack.list_items('deliveries')[0]['id']}",
        *("/sources/shop", "/triggers/inbound/edit"),
    ):
        assert limited_client.http.get(path).status_code == 404, path
    assert "Nothing found" in limited_client.read(f"/search?q={turn['id']}")
    assert limited_client.post(f"/approvals/{approval['id']}/approve").status_code == 404
    assert (
        limited_client.post("/sources/shop/test", id="test-" + "0" * 12, body="{}").status_code
        == 404
    )
    assert limited_client.post(f"/turns/{turn['id']}/retry", revision="failed-1").status_code == 404
    limited_client.post("/turns/retry", **{turn["id"]: "failed-1"})
    assert stack.wait_for_turn("failed")["attempt"] == turn["attempt"]


def test_pages_are_accessible_and_do_not_overflow(stack, open_page, node_modules):
    page = open_page(stack)
    page.add_init_script(path=node_modules / "axe-core" / "axe.min.js")

    def assert_accessible_and_no_overflow():
        for scheme, width, options in (
            ("light", 1280, {}),
            ("dark", 390, {"runOnly": VISUAL_RULES}),
        ):
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(FIND_SERIOUS_VIOLATIONS, options) == [], page.url
            assert page.evaluate("document.documentElement.scrollWidth") <= width, page.url

    page.goto("/signin")
    assert_accessible_and_no_overflow()
    sign_in(page)
    waiting, failed = stack.wait_for_turn("waiting"), stack.wait_for_turn("failed")
    for path in (
        *("/", "/inbox", "/events", "/new/trigger", "/sources/shop"),
        f"/turns/{waiting['id']}",
        f"/events/{failed['events'][0]['id']}",
        f"/conversations/{stack.wait_for_turn(source='shop')['conversation_id']}",
        "/keys",
    ):
        page.goto(path)
        assert_accessible_and_no_overflow()
    click_button(page, "Create a key")
    assert_accessible_and_no_overflow()
