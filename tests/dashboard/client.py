"""Dashboard test helpers: Playwright actions, and an HTTP client that mimics a browser."""

import html
import re
import ssl
from html.parser import HTMLParser

import httpx2

from tests.harness.event_loop import TIMEOUT_SECONDS
from tests.harness.stack import ADMIN_TOKEN

_NO_TLS = ssl.SSLContext(
    ssl.PROTOCOL_TLS_CLIENT
)  # skips loading the CA certificates, which is slow


def sign_in(page, token=ADMIN_TOKEN):
    page.get_by_label("Admin token or key").fill(token)
    click_button(page, "Sign in")


def click_button(container, name):
    container.get_by_role("button", name=name, exact=True).click()


def confirm_action(page, name):
    click_button(page, name)
    click_button(page.get_by_role("dialog"), name)


class ParsedPage(HTMLParser):
    """The names of a page's elements and attributes, and the inputs of each of its forms."""

    def __init__(self, page):
        super().__init__()
        self.names, self.forms, self._fields = set(), {}, {}
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.names |= {tag, *attributes}
        if tag == "form":
            self._fields = self.forms[attributes.get("hx-post")] = {}
        if tag == "input" and "name" in attributes:
            self._fields[attributes["name"]] = attributes.get("value", "")


class DashboardClient:
    def __init__(self, stack):
        self.http = httpx2.Client(
            base_url=stack.url, timeout=TIMEOUT_SECONDS, trust_env=False, verify=_NO_TLS
        )
        self.csrf = ""

    def sign_in(self, token=ADMIN_TOKEN):
        assert self.http.post("/signin", data={"token": token}).status_code == 303
        self.csrf = re.search(r'name="csrf" content="(\w+)"', self.read("/inbox"))[1]
        return self

    def read(self, path):
        response = self.http.get(path, follow_redirects=True)
        assert response.status_code == 200, (path, response.text)
        return response.text

    def post(self, path, /, **fields):
        headers = {"x-csrf-token": self.csrf, "hx-request": "true"}
        return self.http.post(path, data=fields, headers=headers)

    def load_form(self, path, action):
        """Return a function that submits the form `action` of the page `path`, with overrides."""
        fields = ParsedPage(self.read(path)).forms[action]
        return lambda **overrides: self.post(action, **fields | overrides)

    def crawl_pages(self):
        """Return the HTML of every page that is reachable by links, keyed by path."""
        pages, pending_paths = {}, ["/"]
        while pending_paths:
            if (path := pending_paths.pop()) not in pages:
                pages[path] = self.read(path)
                links = re.findall(r'<a [^>]*href="(/[^"]*)"(?! download)', pages[path])
                pending_paths += map(html.unescape, links)
        return pages
