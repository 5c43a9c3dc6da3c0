"""Webhooks for a source's feeds, verified with the feeds' secrets instead of the config's."""

import asyncio
import time
from urllib.parse import parse_qsl

from wakeline.core.errors import UnavailableError
from wakeline.core.expression_budget import evaluate_within_budget
from wakeline.core.wakeups import Queue
from wakeline.models.events.parsing import parse_request
from wakeline.models.feeds.callbacks import ENDPOINT_SECRETS_KEY, FEED_ID_PARAMETER, FeedCallbacks
from wakeline.models.services import Services
from wakeline.models.spec.source import Source
from wakeline.providers import json_codec, mcp_events_errors
from wakeline.providers.json_codec import get_path
from wakeline.providers.presets.base import HandshakeResponse
from wakeline.providers.signatures import Request, RequestRejectedError
from wakeline.receiver.webhooks.group_commit import GroupCommitWriter

_LOOKUP_TIMEOUT_SECONDS = 3
_EMPTY_ACKNOWLEDGEMENT = HandshakeResponse(b"{}")


def parse_subscription_id(query: bytes) -> str | None:
    return dict(parse_qsl(query.decode("latin-1"))).get(FEED_ID_PARAMETER)


class FeedCallbackHandler:
    def __init__(self, services: Services, writer: GroupCommitWriter) -> None:
        self._callbacks = FeedCallbacks(services.db, services.settings.cipher)
        self._wakeups = services.wakeups
        self._writer = writer

    async def verify_endpoint_callback(
        self, source_name: str, source: Source, request: Request
    ) -> None:
        """Verify `request` with the secrets of the endpoint that was registered for `source`."""
        if not await self._verify_with_feed_secrets(
            source_name, source, ENDPOINT_SECRETS_KEY, request
        ):
            # The provider may sign before its secret is stored, and some never retry a 401.
            raise UnavailableError("The source's endpoint is not registered yet. See its feeds.")

    async def ingest_subscription_callback(
        self, source_name: str, source: Source, feed_id: str, request: Request
    ) -> list[bool] | HandshakeResponse:
        """Verify and store a callback of the subscription `feed_id`, then save its cursor.

        Returns one flag per event (False for a duplicate), or the response to a handshake or to a
        `gap` or `terminated` notification.
        """
        if not await self._verify_with_feed_secrets(source_name, source, feed_id, request):
            raise RequestRejectedError(
                "no_subscription", "The source no longer has this subscription.", 410
            )
        events = await evaluate_within_budget(
            lambda: parse_request(source_name, source, request, subscription=feed_id)
        )
        if isinstance(events, HandshakeResponse):
            return events
        body = _parse_json_body(request)
        result: list[bool] | HandshakeResponse = _EMPTY_ACKNOWLEDGEMENT
        match get_path(body, "type") if get_path(body, "eventId") is None else None:
            case "gap":
                await self._callbacks.record_gap(feed_id, mcp_events_errors.GAP_REASON)
                self._wakeups.send(Queue.ROUTE)
            case "terminated":
                reason = mcp_events_errors.describe_termination(
                    get_path(body, "error"), source.server or ""
                )
                await self._callbacks.record_termination(feed_id, reason)
                self._wakeups.send(Queue.ROUTE)
            case _:
                result = await self._writer.store(events, len(request.body))
        if isinstance(cursor := get_path(body, "cursor"), str):
            await self._callbacks.save_cursor(feed_id, cursor)
        return result

    async def _verify_with_feed_secrets(
        self, source_name: str, source: Source, feed_id: str, request: Request
    ) -> bool:
        """Verify `request` with the cached secrets, and on failure with reloaded ones.

        Returns False if the feed has no secret. Raises `RequestRejectedError` if the signature is
        invalid.
        """
        try:
            cached_secrets = self._callbacks.get_cached_secrets(source_name).get(feed_id, [])
            _verify_signature(source, cached_secrets, feed_id, request)
        except RequestRejectedError:
            async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
                secrets = (await self._callbacks.load_secrets(source_name)).get(feed_id)
            if not secrets:
                return False
            _verify_signature(source, secrets, feed_id, request)
        return True


def _verify_signature(source: Source, secrets: list[str], feed_id: str, request: Request) -> None:
    now, keys = time.time(), [source.scheme.decode_key(secret) for secret in secrets]
    if (
        feed_id == ENDPOINT_SECRETS_KEY
    ):  # `wakeline send` posts to this URL with the configured secret
        keys += source.get_keys_at(now)
    if not keys:
        raise RequestRejectedError("no_secret", "The feed has no secret yet.")
    source.scheme.verify(request, keys, now)


def _parse_json_body(request: Request) -> object:
    try:
        return json_codec.parse(request.body)
    except ValueError:
        return None
