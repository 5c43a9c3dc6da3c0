"""Errors as RFC 9457 problem documents."""

from collections.abc import Iterable, Mapping
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException

from wakeline.core.database import DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error
from wakeline.core.errors import ValidationFailedError, WakelineError
from wakeline.providers import json_codec

RETRY_AFTER_SECONDS = 5

_HEADERS_BY_STATUS = {
    401: {"www-authenticate": "Bearer"},
    503: {"retry-after": str(RETRY_AFTER_SECONDS)},
}


class ThrottledError(WakelineError):
    status = 429

    def __init__(self, message: str, retry_seconds: int) -> None:
        super().__init__(message)
        self.headers = {"retry-after": str(retry_seconds)}


def build_problem_response(status: int, detail: str) -> Response:
    """Return an `application/problem+json` response with `status` and `detail`."""
    document = {
        "type": "about:blank",
        "title": HTTPStatus(status).phrase,
        "status": status,
        "detail": json_codec.sanitize_text(detail),
    }
    return Response(
        json_codec.dump(document),
        status,
        _HEADERS_BY_STATUS.get(status),
        "application/problem+json",
    )


def validate_input[Model: BaseModel](model: type[Model], data: Mapping[str, Any]) -> Model:
    """Return `data` validated as `model`, for input that FastAPI does not validate.

    Raises `ValidationFailedError`, with the same message format as the API's 422 responses.
    """
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise ValidationFailedError(_format_validation_errors(error.errors())) from None


def _format_validation_errors(errors: Iterable[Mapping[str, Any]]) -> str:
    lines = [f"{'.'.join(map(str, error['loc']))}: {error['msg']}" for error in errors]
    return "\n".join(lines).replace("Value error, ", "")


def register_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(WakelineError)
    async def handle_wakeline_error(request: Request, error: WakelineError) -> Response:
        return build_problem_response(error.status, str(error))

    @app.exception_handler(ThrottledError)
    async def handle_throttled_error(request: Request, error: ThrottledError) -> Response:
        response = build_problem_response(error.status, str(error))
        response.headers.update(error.headers)
        return response

    @app.exception_handler(HTTPException)
    async def handle_http_exception(request: Request, error: HTTPException) -> Response:
        response = build_problem_response(error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response

    @app.exception_handler(RequestValidationError)
    async def handle_validation_error(request: Request, error: RequestValidationError) -> Response:
        errors = error.errors()
        first, detail = errors[0], _format_validation_errors(errors)
        is_body_missing = first["type"] == "missing" and first["loc"] == ("body",)
        if is_body_missing or isinstance(error.body, bytes):  # `curl -d` defaults to form encoding
            detail = "Send a JSON object as the body, with `Content-Type: application/json`."
        elif first["type"] == "json_invalid":
            detail = (
                f"The body is not JSON at character {first['loc'][1]}: {first['ctx']['error']}."
            )
        # A malformed id in the path identifies no resource.
        status = 404 if any(item["loc"][0] == "path" for item in errors) else 422
        return build_problem_response(status, detail)

    async def handle_database_error(request: Request, error: Exception) -> Response:
        return build_problem_response(503, classify_database_error(error).description)

    for error_class in DATABASE_ERRORS:
        app.add_exception_handler(error_class, handle_database_error)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(request: Request, error: Exception) -> Response:
        return build_problem_response(
            500, "Internal error in Wakeline. See the receiver's log for the traceback."
        )
