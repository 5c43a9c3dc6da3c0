import re

from fastapi import Request, Response
from fastapi.responses import RedirectResponse

from wakeline.core.principal import Principal
from wakeline.models.auth.sessions import LIFETIMES, SessionStore
from wakeline.receiver.auth import ServicesDependency
from wakeline.receiver.authenticator import get_authenticator
from wakeline.receiver.dashboard import cookies
from wakeline.receiver.dashboard.rendering import render_template
from wakeline.receiver.dashboard.request_context import ReadRequest, read_form, redirect_with_htmx
from wakeline.receiver.dashboard.routing import create_router, render_throttled_sign_in
from wakeline.receiver.problem_details import ThrottledError

router = create_router()

_LOCAL_PATH = re.compile(r"/(?![/\\])[!-~]*")


@router.get("/signin")
async def show_form(next: str = "/") -> Response:
    return render_template("signin", next=next, error=None)


@router.post("/signin")
async def sign_in_with_token(request: Request, services: ServicesDependency) -> Response:
    form = await read_form(request)
    token, next = form.get("token", "").strip(), form.get("next", "/")
    try:
        principal = await get_authenticator(request).authenticate_token(request, token)
    except ThrottledError as throttled_error:
        return render_throttled_sign_in(throttled_error, next)
    if principal is None:
        error = "This is neither the admin token nor a key in use."
        return render_template("signin", 401, next=next, error=error)
    if "read" not in principal.scopes:
        return render_template("signin", 403, next=next, error="This key lacks the read scope.")
    return await _start_session(
        request, SessionStore(services.db, services.settings), principal, next
    )


@router.get("/signin/{token}")
async def sign_in_with_link(request: Request, services: ServicesDependency, token: str) -> Response:
    authenticator = get_authenticator(request)
    if principal := await authenticator.redeem_link(request, token):
        sessions = SessionStore(services.db, services.settings)
        return await _start_session(request, sessions, principal, "/")
    if await authenticator.authenticate_session(
        request, cookies.get_cookie(request, cookies.SESSION)
    ):
        return RedirectResponse("/", 303)
    error = "This link has been used or has expired. Sign in with the admin token."
    return render_template("signin", 401, next="/", error=error)


@router.post("/signout")
async def sign_out(request: ReadRequest) -> Response:
    sessions = SessionStore(request.db, request.services.settings)
    await sessions.sign_out(
        request.principal, cookies.get_cookie(request.http_request, cookies.SESSION)
    )
    response = redirect_with_htmx("/signin")
    cookies.clear_cookie(request.http_request, response, cookies.SESSION)
    return response


async def _start_session(
    request: Request, sessions: SessionStore, principal: Principal, next: str
) -> Response:
    response = RedirectResponse(next if _LOCAL_PATH.fullmatch(next) else "/", 303)
    cookies.set_cookie(
        request, response, cookies.SESSION, await sessions.sign_in(principal), LIFETIMES["cookie"]
    )
    return response
