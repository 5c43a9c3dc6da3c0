"""`DashboardRequest`, and the dependencies that authenticate it and check its CSRF token."""

import hmac
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from fastapi import Depends, Request, Response
from pydantic import BaseModel
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.types import Message

from wakeline.core.database import Database
from wakeline.core.encryption import DecryptionError
from wakeline.core.errors import ForbiddenError, UnauthorizedError, ValidationFailedError
from wakeline.core.principal import Principal, Scope
from wakeline.models.queries.timelines import count_waiting_turns
from wakeline.models.services import Services
from wakeline.models.spec.config import Config
from wakeline.providers import json_codec
from wakeline.receiver.auth import ServicesDependency
from wakeline.receiver.authenticator import get_authenticator
from wakeline.receiver.dashboard import cookies
from wakeline.receiver.dashboard.rendering import render_template
from wakeline.receiver.dashboard.routing import get_relative_url, is_htmx_request
from wakeline.receiver.problem_details import validate_input

MAX_FORM_BYTES = 1024 * 1024
MAX_FORM_FIELDS = 10_000
MAX_WAITING_COUNT = 100
_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"
_NOTICE_MAX_AGE = timedelta(minutes=1)


@dataclass(frozen=True)
class DashboardRequest:
    """A request from a signed-in browser. `form` is empty for a GET."""

    http_request: Request
    services: Services
    principal: Principal
    csrf_token: str
    form: QueryParams

    @property
    def config(self) -> Config:
        return self.services.config_store.config

    @property
    def db(self) -> Database:
        return self.services.db

    @property
    def query(self) -> dict[str, str]:
        """The query parameters, stripped, without the blank ones."""
        params = self.http_request.query_params.items()
        return {name: value.strip() for name, value in params if value.strip()}

    def get_field(self, name: str) -> str:
        return self.form.get(name, "").strip()

    def parse_form[Model: BaseModel](self, model: type[Model]) -> Model:
        """Validate the form's fields that `model` declares. A blank field gets its default."""
        fields = {name: self.get_field(name) for name in model.model_fields if self.get_field(name)}
        return validate_input(model, fields)

    async def render_page(self, template: str, /, **context: Any) -> Response:
        # A background refresh must not consume a notice that is meant for the next page load.
        encrypted_notice = (
            ""
            if is_htmx_request(self.http_request)
            else cookies.get_cookie(self.http_request, cookies.NOTICE)
        )
        response = render_template(
            template,
            principal=self.principal,
            csrf_token=self.csrf_token,
            current_url=get_relative_url(self.http_request),
            path=self.http_request.url.path,
            query=self.query,
            waiting_count=await count_waiting_turns(self.db, self.principal, MAX_WAITING_COUNT),
            notice=self._decrypt_notice(encrypted_notice),
            **context,
        )
        if encrypted_notice:
            cookies.clear_cookie(self.http_request, response, cookies.NOTICE)
        return response

    def redirect_with_notice(self, text: str, url: str | None = None, **secrets: str) -> Response:
        """Redirect to `url`, or reload if it is None, and show `text` and `secrets` there once."""
        response = redirect_with_htmx(url)
        notice = json_codec.dump({"text": text, "secrets": secrets, "reader": self.csrf_token})
        encrypted_notice = self.services.settings.cipher.encrypt(notice).decode()
        cookies.set_cookie(
            self.http_request, response, cookies.NOTICE, encrypted_notice, _NOTICE_MAX_AGE
        )
        return response

    def _decrypt_notice(self, encrypted_notice: str) -> Any:
        cipher = self.services.settings.cipher
        with suppress(DecryptionError):
            notice = json_codec.parse(cipher.decrypt(encrypted_notice.encode()))
            if notice["reader"] == self.csrf_token:
                return notice
        return None


def redirect_with_htmx(url: str | None) -> Response:
    """Return a response that makes htmx load `url`, or reload the page if it is None."""
    return Response(None, 204, {"hx-redirect": url} if url else {"hx-refresh": "true"})


async def read_form(http_request: Request) -> QueryParams:
    """Return the fields of a URL-encoded form. Raise `ForbiddenError` if it is cross-site."""
    if http_request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise ForbiddenError("This form was sent from another site. Use the dashboard's own.")
    limited_request = _limit_body_size(http_request)
    if http_request.headers.get("content-type", "").partition(";")[0].strip() != _FORM_MEDIA_TYPE:
        # Ignoring the body would run the action without its fields, such as an approval's edits.
        if await limited_request.body():
            raise ValidationFailedError(f"Send the form as `{_FORM_MEDIA_TYPE}`.")
        return QueryParams()
    try:
        form = await limited_request.form(max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FORM_BYTES)
    except HTTPException as error:
        raise ValidationFailedError(error.detail) from None
    return QueryParams(form.multi_items())  # a URL-encoded form has only `str` values


def _limit_body_size(http_request: Request) -> Request:
    """Wrap `http_request` to enforce `MAX_FORM_BYTES`. `form()` limits only each field's size."""
    received_bytes = 0

    async def receive() -> Message:
        nonlocal received_bytes
        message = await http_request.receive()
        received_bytes += len(message.get("body", b""))
        if received_bytes > MAX_FORM_BYTES:
            raise ValidationFailedError(
                "The form is over the limit of 1 MiB. Use the API for this."
            )
        return message

    return Request(http_request.scope, receive)


async def _authenticate_request(
    http_request: Request, services: ServicesDependency
) -> DashboardRequest:
    cookie = cookies.get_cookie(http_request, cookies.SESSION)
    principal = await get_authenticator(http_request).authenticate_session(http_request, cookie)
    if principal is None:
        raise UnauthorizedError("Sign in first.")
    csrf_token, form = hmac.digest(cookie.encode(), b"csrf", "sha256").hex(), QueryParams()
    if http_request.method != "GET":
        submitted_token = http_request.headers.get("x-csrf-token", "")
        if not hmac.compare_digest(submitted_token.encode(), csrf_token.encode()):
            raise ForbiddenError("This page is from an earlier sign-in. Reload it, and try again.")
        form = await read_form(http_request)
    return DashboardRequest(http_request, services, principal, csrf_token, form)


# Sign-in requires the `read` scope, so it needs no check here.
ReadRequest = Annotated[DashboardRequest, Depends(_authenticate_request)]


def _require_scope(scope: Scope) -> Any:
    async def check_scope(request: ReadRequest) -> DashboardRequest:
        request.principal.require_scope(scope)
        return request

    return Depends(check_scope)


async def _require_admin(request: ReadRequest) -> DashboardRequest:
    request.principal.require_admin()
    return request


OperateRequest = Annotated[DashboardRequest, _require_scope("operate")]
ConfigureRequest = Annotated[DashboardRequest, _require_scope("configure")]
AdminRequest = Annotated[DashboardRequest, Depends(_require_admin)]
