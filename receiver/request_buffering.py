"""Reading the bodies of admin, dashboard and MCP requests under the webhooks' memory limit.

FastAPI reads a body before it authenticates the request, so any client can leave one incomplete.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakeline.providers.signatures import RequestRejectedError
from wakeline.receiver.problem_details import build_problem_response
from wakeline.receiver.webhooks.body_buffer import BodyBuffer


def buffer_request_bodies(app: ASGIApp, body_buffer: BodyBuffer, max_bytes: int) -> ASGIApp:
    """Wrap `app`, so that it is called only with a complete body of at most `max_bytes`."""

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await body_buffer.read_body(dict(Headers(scope=scope)), receive, max_bytes)
        except RequestRejectedError as rejection:
            response = build_problem_response(rejection.status, rejection.detail)
            response.headers["connection"] = "close"
            await response(scope, receive, send)
            return
        unread_messages = [{"type": "http.request", "body": body, "more_body": False}]

        async def replay_body() -> Message:
            return unread_messages.pop() if unread_messages else await receive()

        await app(scope, replay_body, send)

    return handle_request
