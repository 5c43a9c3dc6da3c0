"""`POST /hooks/{source}`: verify, store, and only then respond.

This is plain ASGI in front of FastAPI, whose routing would cost more CPU than the rest of ingest.
"""

import asyncio
import time
from urllib.parse import parse_qsl

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from wakeline.core.database import DATABASE_ERRORS
from wakeline.core.database_faults import classify_database_error
from wakeline.core.errors import UnavailableError
from wakeline.core.expression_budget import evaluate_within_budget
from wakeline.core.periodic import log_error
from wakeline.models.events.parsing import parse_request
from wakeline.models.events.rejections import NO_SOURCE, RejectionCounter, diagnose_rejection
from wakeline.models.health.problems import ProblemCode
from wakeline.models.services import Services
from wakeline.models.spec.source import Source
from wakeline.providers.presets.base import HandshakeResponse
from wakeline.providers.signatures import Request, RequestRejectedError
from wakeline.receiver.problem_details import build_problem_response
from wakeline.receiver.webhooks.body_buffer import BodyBuffer, BodyEvictedError
from wakeline.receiver.webhooks.duplicate_counter import DuplicateCounter
from wakeline.receiver.webhooks.feed_callbacks import FeedCallbackHandler, parse_subscription_id
from wakeline.receiver.webhooks.group_commit import GroupCommitWriter

WEBHOOK_PATH_PREFIX = "/hooks/"
_LOOKUP_TIMEOUT_SECONDS = 3


class Ingress:
    def __init__(
        self,
        services: Services,
        writer: GroupCommitWriter,
        rejections: RejectionCounter,
        duplicates: DuplicateCounter,
        body_buffer: BodyBuffer,
    ) -> None:
        self._config_store = services.config_store
        self._health = services.health
        self._base_url = services.settings.base_url
        self._writer = writer
        self._feed_callbacks = FeedCallbackHandler(services, writer)
        self._rejections = rejections
        self._duplicates = duplicates
        self._body_buffer = body_buffer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        source_name = scope["path"].removeprefix(WEBHOOK_PATH_PREFIX).removesuffix("/")
        try:
            body, content_type = await self._handle_request(source_name, scope, receive)
        except Exception as error:
            await self._reject_request(source_name, scope, error)(scope, receive, send)
            return
        headers = [(b"content-type", content_type), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _handle_request(
        self, source_name: str, scope: Scope, receive: Receive
    ) -> tuple[bytes, bytes]:
        """Return the body and content type of the 200 response, after the events are committed."""
        source = self._config_store.config.sources.get(source_name) or await self._reload_source(
            source_name
        )
        if scope["method"] != "POST":
            return await self._handle_get_handshake(source_name, source, scope)
        headers = {k.decode("latin-1"): v.decode("latin-1") for k, v in scope["headers"]}
        body = await self._body_buffer.read_body(headers, receive, source.preset.max_bytes)
        request = Request(body, headers)
        try:
            result = await self._verify_and_store(source_name, source, request, scope)
        except RequestRejectedError as rejection:
            # The cached config may be stale, and some senders never retry a 401.
            cached_source, source = source, await self._reload_source(source_name)
            if source is cached_source:
                raise diagnose_rejection(rejection, request) from None
            result = await self._verify_and_store(source_name, source, request, scope)
        if isinstance(result, HandshakeResponse):
            return result
        if duplicate_count := result.count(False):
            self._duplicates.add(source_name, duplicate_count)
        counts = b'{"stored":%d,"repeated":%d}' % (len(result) - duplicate_count, duplicate_count)
        return source.preset.answer or (counts, b"application/json")

    async def _verify_and_store(
        self, source_name: str, source: Source, request: Request, scope: Scope
    ) -> list[bool] | HandshakeResponse:
        """Return one flag per event (False for a duplicate), or the response to a handshake."""
        if source.subscribe and (feed_id := parse_subscription_id(scope["query_string"])):
            return await self._feed_callbacks.ingest_subscription_callback(
                source_name, source, feed_id, request
            )
        if source.registration:
            await self._feed_callbacks.verify_endpoint_callback(source_name, source, request)
        else:
            self._verify_signature(source, request, scope)
        events = await evaluate_within_budget(lambda: parse_request(source_name, source, request))
        if isinstance(events, HandshakeResponse):
            return events
        return await self._writer.store(events, len(request.body))

    def _verify_signature(self, source: Source, request: Request, scope: Scope) -> None:
        if source.scheme.signs_url:
            # Never use the Host header: a request signed for another site would then verify.
            url = (source.url or self._base_url + scope["path"]).partition("#")[0]
            query = scope["query_string"].decode("latin-1")
            request.url = f"{url.partition('?')[0]}?{query}" if query else url
        now = time.time()
        if not (keys := source.get_keys_at(now)):
            raise RequestRejectedError(
                "no_secret", "The source has only feeds. Set its `secret` to the sender's secret."
            )
        source.scheme.verify(request, keys, now)

    async def _handle_get_handshake(
        self, source_name: str, source: Source, scope: Scope
    ) -> HandshakeResponse:
        if scope["method"] != "GET" or not source.preset.confirm:
            raise RequestRejectedError("wrong_method", "Webhooks must use the POST method.", 405)
        query = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        return source.preset.confirm(query, (await self._reload_source(source_name)).verify_token)

    async def _reload_source(self, source_name: str) -> Source:
        async with asyncio.timeout(_LOOKUP_TIMEOUT_SECONDS):
            await self._config_store.refresh()
        if source := self._config_store.config.sources.get(source_name):
            return source
        if ("sources", source_name) in self._config_store.config.unreadable:  # senders retry a 503
            raise UnavailableError(ProblemCode.UNREADABLE_CONFIG.summary)
        raise RequestRejectedError(
            "no_source", f"There is no source named {source_name[:64]!r}.", 404
        )

    def _reject_request(self, source_name: str, scope: Scope, error: Exception) -> Response:
        """Count `error` as a rejection, and return its problem response."""
        if isinstance(error, RequestRejectedError):
            rejection = error
        elif isinstance(error, UnavailableError):
            rejection = RequestRejectedError("unavailable", str(error), 503)
        elif isinstance(error, DATABASE_ERRORS):
            self._health.request_thorough_check()
            detail = classify_database_error(error).description
            rejection = RequestRejectedError("unavailable", detail, 503)
        else:
            log_error("ingesting a webhook", error)
            rejection = RequestRejectedError(
                "error", "The event could not be stored. Retry the request later.", 503
            )
        counted_source = (
            source_name if source_name in self._config_store.config.sources else NO_SOURCE
        )
        self._rejections.add(counted_source, rejection, (scope.get("client") or [None])[0])
        response = build_problem_response(rejection.status, rejection.detail)
        if rejection.status == 405:
            response.headers["allow"] = "POST"
        elif rejection.status == 413 or isinstance(error, BodyEvictedError):
            response.headers["connection"] = "close"  # stops the rest of the body from being read
        return response
