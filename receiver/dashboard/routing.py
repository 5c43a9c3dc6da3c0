"""The route class of all pages, which adds security headers and renders errors."""

from collections.abc import Callable, Coroutine
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, urlunsplit

from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import RedirectResponse
from fastapi.routing import APIRoute
from starlette.types import Receive, Scope, Send

from wakeline.core.database import DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error
from wakeline.core.errors import NotFoundError, UnauthorizedError, UnavailableError, WakelineError
from wakeline.core.periodic import log_error
from wakeline.receiver.dashboard.rendering import build_url, render_template
from wakeline.receiver.problem_details import (
    ThrottledError,
    build_problem_response,
)

_SECURITY_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "font-src 'self'; connect-src 'self'; form-action 'self'; base-uri 'none'; "
        "frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}

_NOT_FOUND_DETAIL = "There is nothing at this address."


class _InternalError(WakelineError):
    status = 500


def is_htmx_request(request: Request) -> bool:
    return "hx-request" in request.headers


def get_relative_url(request: Request) -> str:
    return urlunsplit(("", "", quote(request.scope["path"]), request.url.query, ""))


class _BrowserRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_request(request: Request) -> Response:
            try:
                response = await handle(request)
            except ThrottledError as error:
                response = _build_throttled_response(request, error)
            except WakelineError as error:
                response = _build_error_response(request, error)
            except RequestValidationError:
                response = _build_error_response(request, NotFoundError(_NOT_FOUND_DETAIL))
            except DATABASE_ERRORS as error:
                response = _build_error_response(
                    request, UnavailableError(classify_database_error(error).description)
                )
            except Exception as error:
                log_error("a page of the dashboard", error)
                response = _build_error_response(
                    request, _InternalError("The receiver's log says what went wrong.")
                )
            response.headers.update(_SECURITY_HEADERS)
            return response

        return handle_request


def render_throttled_sign_in(error: ThrottledError, next_url: str) -> Response:
    """Return the sign-in form with status 429, since a key can still sign in."""
    response = render_template("signin", error.status, next=next_url, error=str(error))
    response.headers.update(error.headers)
    return response


def _build_throttled_response(request: Request, error: ThrottledError) -> Response:
    if is_htmx_request(request) or request.method != "GET":
        response = build_problem_response(error.status, str(error))
        response.headers.update(error.headers | {"hx-refresh": "true"})
        return response
    is_sign_in_link = request.scope["path"].startswith("/signin/")
    return render_throttled_sign_in(error, "/" if is_sign_in_link else get_relative_url(request))


def _build_error_response(request: Request, error: WakelineError) -> Response:
    is_signed_out = isinstance(error, UnauthorizedError)
    if is_htmx_request(request) or request.method != "GET":
        # The page keeps its form input, and dashboard.js displays the problem's `detail`.
        response = build_problem_response(error.status, str(error))
        if is_signed_out:
            response.headers["hx-refresh"] = "true"
        return response
    if is_signed_out:
        next_url = get_relative_url(request)
        return RedirectResponse(
            build_url("/signin", next=None if next_url == "/" else next_url), 303
        )
    return render_template(
        "error", error.status, title=HTTPStatus(error.status).phrase, detail=str(error)
    )


async def handle_unknown_route(scope: Scope, receive: Receive, send: Send) -> None:
    """Respond 404: an HTML page if the client accepts HTML, and otherwise a problem document."""
    request = Request(scope)
    if "text/html" not in request.headers.get("accept", ""):
        raise NotFoundError(_NOT_FOUND_DETAIL)
    response = _build_error_response(request, NotFoundError(_NOT_FOUND_DETAIL))
    response.headers.update(_SECURITY_HEADERS)
    await response(scope, receive, send)


def create_router() -> APIRouter:
    return APIRouter(route_class=_BrowserRoute)
