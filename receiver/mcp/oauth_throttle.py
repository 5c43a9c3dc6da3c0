"""Counting the OAuth token endpoints' rejections as failed authentications."""

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakeline.receiver.authenticator import get_authenticator
from wakeline.receiver.problem_details import ThrottledError

_REJECTION_STATUSES = (400, 401)  # `invalid_grant` and `invalid_client`


def throttle_rejections(endpoint: ASGIApp) -> ASGIApp:
    """Wrap `endpoint`, so that a rejection has status 429 while the client is throttled.

    The body stays the OAuth error, which tells a client that its grant has ended.
    """

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_message(message: Message) -> None:
            if message.get("status") in _REJECTION_STATUSES:
                request = Request(scope)
                try:
                    # Codes and secrets cannot be guessed, so each failure counts as a repeat.
                    get_authenticator(request).record_failure(request, "OAuth grant", "")
                except ThrottledError as error:
                    message["status"] = error.status
                    MutableHeaders(scope=message).update(error.headers)
            await send(message)

        await endpoint(scope, receive, send_message)

    return handle_request
