"""The content of pages, and the template filters."""

import re

from hypothesis import given
from hypothesis import strategies as st
from jinja2 import nodes

from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import wait_until
from wakeline.providers import json_codec
from wakeline.receiver.dashboard import template_filters
from wakeline.receiver.dashboard.rendering import environment


def test_pages_show_empty_states(stack):
    stack.start_receiver()
    pages = DashboardClient(stack).sign_in().crawl_pages()
    assert "No worker is running" in pages["/"]
    for kind in ("events", "turns", "deliveries", "sources", "triggers", "agents", "keys"):
        assert f"No {kind} yet" in pages[f"/{kind}"]


def test_a_long_conversation_is_paginated(stack):
    admin = DashboardClient(stack.start(trigger={"action": "note"})).sign_in()
    for index in range(35):
        stack.send_message(f"Line {index}.")
    wait_until(lambda: not stack.list_items("events", state="pending"))
    latest = admin.read(f"/conversations/{stack.list_items('conversations')[0]['id']}")
    earlier = admin.read(re.search(r'href="([^"]*)">Earlier', latest)[1])
    assert re.findall(r"Line (\d+)", earlier + latest) == [str(index) for index in range(35)]
    assert re.findall(r"Line (\d+)", admin.read("/conversations")) == ["34"]


def test_a_huge_or_non_json_body_renders_a_small_page(admin, stack_without_worker):
    stack_without_worker.post_webhook(b"[" * 150 + b"0," * 1_000_000 + b"0" + b"]" * 150)
    stack_without_worker.post_webhook(b"\x01 not JSON")
    huge, unreadable = (
        admin.read(f"/events/{e['id']}") for e in stack_without_worker.list_items("events")
    )
    assert len(huge) < 100_000
    assert "(truncated)" in huge
    assert "Unreadable" in unreadable


def test_a_failing_feed_shows_on_its_source_and_the_overview(stack):
    feed = {"provider": "mcp-events", "server": "crm", "subscribe": [{"event": "ticket.opened"}]}
    stack.tools.stop()
    admin = DashboardClient(stack.start(sources={"desk": feed})).sign_in()
    wait_until(lambda: "A feed of desk is failing" in admin.read("/"))
    assert re.search("Failing.*ticket.opened.*Failed", admin.read("/sources/desk"), re.S)
    assert admin.load_form("/sources/desk/edit", "/sources/desk")().status_code == 204
    assert stack.list_items("actions", action="source.change") == []


def test_every_static_asset_that_a_page_references_exists(admin):
    assets = re.findall(r'(?:href|src)="(/static/[^"]*)"', admin.read("/"))
    assert any(".css" in asset for asset in assets)
    assert [asset for asset in assets if admin.http.get(asset).status_code != 200] == []


def test_every_filter_that_a_template_uses_is_registered():
    """Jinja reports an unknown filter in a conditional branch only when that branch runs."""
    for name in environment.list_templates():
        source, _, _ = environment.loader.get_source(environment, name)
        filter_names = {node.name for node in environment.parse(source).find_all(nodes.Filter)}
        assert filter_names <= environment.filters.keys(), name


def test_lists_have_a_state_filter_with_choices(admin):
    states = {
        "events": "routed",
        "turns": "failed",
        "deliveries": "failed",
        "subscriptions": "ended",
    }
    for path, state in states.items():
        assert f'<option value="{state}"' in admin.read(f"/{path}"), path


JSON = st.recursive(
    st.none() | st.integers() | st.text() | st.just("\U000e0041"),
    lambda inner: st.lists(inner) | st.dictionaries(st.just("text") | st.text(), inner),
    max_leaves=8,
)


@given(JSON)
def test_any_json_can_be_searched_for_text_and_round_trips_when_escaped(value):
    assert isinstance(template_filters.find_message_text(value), str | None)
    assert json_codec.parse(
        template_filters.escape_invisible(template_filters.to_text([value])).encode()
    ) == [value]
