import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.dashboard.client import DashboardClient
from tests.harness.event_loop import TIMEOUT_SECONDS
from tests.harness.stack import Stack
from tests.harness.tools import ToolServer
from tests.outbox.conftest import endpoint, stack  # noqa: F401
from wakeline.receiver import auth_throttle

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest.fixture(autouse=True)
def raise_failure_limit(monkeypatch):
    """These tests share a receiver, so one test's wrong credentials would throttle the next."""
    monkeypatch.setattr(auth_throttle, "ADDRESS_BURST", auth_throttle.TOTAL_BURST)


@pytest.fixture(scope="module")  # so that Playwright's event loop is gone before other tests run
def chromium():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        # Nothing but the test's own servers can be reached.
        offline_args = [
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]
        yield playwright.chromium.launch(
            executable_path=executable, args=offline_args, env=os.environ
        )


@pytest.fixture
def open_page(chromium):
    """Yield a function that opens a tab. A script error, CSP violation or missing asset fails."""
    errors, pages = [], []

    def open_tab(stack):  # noqa: F811
        pages.append(page := chromium.new_page(base_url=stack.url))
        page.on("pageerror", errors.append)
        page.on(
            "console",
            lambda message: "Content Security" in message.text and errors.append(message.text),
        )
        page.on("response", record_missing_asset)
        return page

    def record_missing_asset(response):
        if "/static/" in response.url and response.status >= 400:
            errors.append(f"{response.status} {response.url}")

    yield open_tab
    for page in pages:
        page.close()
    assert errors == []


@pytest.fixture(scope="session")
def open_shared_stack(shared_servers, models, tmp_path_factory):
    """Return a context manager that opens a `Stack`, for fixtures that several tests share."""

    @contextmanager
    def open_stack():
        tools = ToolServer().start()
        new_stack = Stack(
            shared_servers, models.create_model(), tools, tmp_path_factory.mktemp("stack")
        )
        new_stack.options["trusted_hosts"] = "127.0.0.1"
        try:
            yield new_stack
        finally:
            new_stack.close()
            tools.stop()

    return open_stack


@pytest.fixture(scope="package")
def _receiver(open_shared_stack):
    with open_shared_stack() as shared:
        shared.start_receiver()
        yield shared


@pytest.fixture
def stack_without_worker(_receiver):
    """Return the shared receiver, reset to the default config. No worker is running."""
    for table in ("sessions", "oauth_clients", "keys", "actions", "events"):
        _receiver.execute_sql(f"DELETE FROM {table}")
    _receiver.http.cookies.clear()
    _receiver.configure()
    return _receiver


@pytest.fixture
def admin(stack_without_worker):
    """Return an HTTP client that is signed in to `stack_without_worker` as the admin."""
    return DashboardClient(stack_without_worker).sign_in()
