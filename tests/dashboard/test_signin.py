"""Dashboard authentication, authorization and CSRF protection."""

import os
import re
import signal
import uuid
from functools import partial

import pytest

from tests.dashboard.client import DashboardClient
from tests.harness import event_loop
from tests.harness.event_loop import reserve_port, wait_until
from tests.harness.processes import Process
from tests.harness.stack import ADMIN_TOKEN
from tests.outbox.conftest import create_key
from wakeline.core.database import Database
from wakeline.models.auth.sessions import SessionStore
from wakeline.receiver.dashboard import PAGE_MODULES


def iter_paths(method, name=None):
    for route in (route for module in PAGE_MODULES for route in module.router.routes):
        if method in route.methods and not route.path.startswith("/signin"):
            yield re.sub(r"{\w+}", name or str(uuid.uuid4()), route.path)


def is_signed_in(client):
    return client.http.get("/inbox").status_code == 200


def create_link(stack):
    async def create():
        async with Database(stack.options["database_url"], size=1) as db:
            return await SessionStore(db, stack.build_settings()).create_link()

    return event_loop.run_coroutine(create())


def test_every_page_and_action_requires_a_session(admin, stack_without_worker):
    for path in iter_paths("GET"):
        assert stack_without_worker.http.get(path).headers["location"].startswith("/signin"), path
    for path in iter_paths("POST"):
        assert DashboardClient(stack_without_worker).post(path).status_code == 401, path
    assert admin.http.get("/api/v1/events").status_code == 401  # a cookie is for pages only
    assert admin.http.post("/mcp").status_code == 401


def test_every_action_requires_the_sessions_csrf_token_and_the_same_origin(
    admin, stack_without_worker
):
    other_session = {"x-csrf-token": DashboardClient(stack_without_worker).sign_in().csrf}
    foreign = {"x-csrf-token": admin.csrf, "sec-fetch-site": "same-site"}
    for path in iter_paths("POST"):
        for headers in ({}, other_session, foreign):
            assert admin.http.post(path, headers=headers).status_code == 403, path
    assert (
        stack_without_worker.http.post(
            "/signin", data={"token": ADMIN_TOKEN}, headers=foreign
        ).status_code
        == 403
    )


def test_a_read_only_key_cannot_run_any_action(admin, stack_without_worker):
    reader = DashboardClient(stack_without_worker).sign_in(
        create_key(stack_without_worker, scopes="read")["token"]
    )
    for path in set(iter_paths("POST")) - {"/signout"}:
        assert reader.post(path).status_code == 403, path
    for page in reader.crawl_pages().values():
        assert re.findall(r'hx-post="(.*?)"', page) == ["/signout"]
    token = create_key(stack_without_worker, "blind", scopes="operate")["token"]
    assert (
        "lacks the read scope"
        in stack_without_worker.http.post("/signin", data={"token": token}).text
    )


@pytest.mark.parametrize("value", ["shop", "%00%ED%A0%BD" + "x" * 3000], ids=["known", "malformed"])
def test_malformed_urls_and_forms_never_cause_a_500(admin, value):
    fields = ("name", "id", "body", "q", "within", "cursor", "part", "request", "types", "source")
    headers = {"x-csrf-token": admin.csrf, "content-type": "application/x-www-form-urlencoded"}
    for path in iter_paths("GET", value):
        for field in ("q", "within", "cursor", "source"):
            assert admin.http.get(f"{path}?{field}={value}").status_code < 500, (path, field)
    for path in set(iter_paths("POST", value)) - {"/signout"}:
        form = "&".join(f"{field}={value}" for field in fields).encode() + b"&\xff"
        response = admin.http.post(path, content=form, headers=headers)
        assert response.status_code < 500, path


def test_a_sign_in_link_works_once_and_expires(stack_without_worker):
    first, second, link = (
        DashboardClient(stack_without_worker),
        DashboardClient(stack_without_worker),
        create_link(stack_without_worker),
    )
    assert first.http.get(link).headers["location"] == "/"
    assert is_signed_in(first)
    assert "has been used" in second.http.get(link).text

    link = create_link(stack_without_worker)
    second.http.cookies.set(next(iter(first.http.cookies)), link.rpartition("/")[2])
    assert not is_signed_in(second)
    stack_without_worker.execute_sql("UPDATE sessions SET expires_at = now()")
    assert second.http.get(link).status_code == 401
    assert not is_signed_in(first)


def test_run_prints_a_link_that_signs_in(stack):
    (file := stack.directory / "wakeline.toml").touch()
    log, redirect_stdout = stack.directory / "run.log", partial(os.dup2, 2, 1)
    run = Process(["run", str(file)], os.environ | stack.build_environment(), log, redirect_stdout)
    try:
        link = wait_until(
            lambda: log.exists() and re.search(r"http\S+/signin/\w+\n", log.read_text())
        )
        assert "Overview" in DashboardClient(stack).read(link[0].strip())
    finally:
        run.signal(signal.SIGTERM)
        run.wait()


def test_a_session_ends_with_its_credential(stack):
    stack.start_receiver()
    admin = DashboardClient(stack).sign_in()
    key = create_key(stack, scopes="read")
    key_client = DashboardClient(stack).sign_in(key["token"])
    admin.post(f"/keys/{key['id']}/revoke")
    assert not is_signed_in(key_client)

    [cookie] = [value for name, value in admin.http.cookies.items() if name.endswith("pass")]
    assert cookie not in str(stack.execute_sql("SELECT encode(hash, 'hex') FROM sessions"))
    for token, status in ((ADMIN_TOKEN, 200), ("its successor", 303)):
        stack.start_receiver(port=(port := reserve_port()), admin_token=token)
        headers = {"cookie": f"wakeline-{port}-pass={cookie}"}
        assert stack.http.get(f"http://127.0.0.1:{port}/", headers=headers).status_code == status

    admin.post("/signout")
    admin.http.cookies.set(f"wakeline-{stack.options['port']}-pass", cookie)
    assert not is_signed_in(admin)


def test_cookies_and_headers_are_strict(admin, stack_without_worker):
    def sign_in(**headers):
        return DashboardClient(stack_without_worker).http.post(
            "/signin", data={"token": f" {ADMIN_TOKEN}\n"}, headers=headers
        )

    assert re.search("HttpOnly.*SameSite=lax$", sign_in().headers["set-cookie"])
    secure = sign_in(**{"x-forwarded-proto": "https"}).headers["set-cookie"]
    assert re.fullmatch("__Host-.*HttpOnly.*Secure", secure)
    for path in ("/", "/signin", "/turns/none", "/nowhere"):
        headers = admin.http.get(path, headers={"accept": "text/html"}).headers
        assert headers["content-type"].startswith("text/html")
        assert headers["cache-control"] == "no-store"
        assert "default-src 'none'" in (policy := headers["content-security-policy"])
        assert "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy


def test_sign_in_redirects_only_to_local_paths(stack_without_worker):
    external_urls = ("//a.invalid", "/\\a.invalid", "https://a.invalid", "/\t/a.invalid")
    for next_url, expected in (
        dict.fromkeys(external_urls, "/") | {"/turns?a=b": "/turns?a=b"}
    ).items():
        response = stack_without_worker.http.post(
            "/signin", data={"token": ADMIN_TOKEN, "next": next_url}
        )
        assert response.headers["location"] == expected
