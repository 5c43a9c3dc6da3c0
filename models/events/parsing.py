"""Parse verified requests and feed items into events. A malformed body is stored as unreadable."""

import hashlib
from itertools import islice
from typing import Any

from wakeline.models.db.ids import hash_parts, normalize_identifier
from wakeline.models.events.log import Batch, NewEvent
from wakeline.models.spec.source import Source
from wakeline.models.tables.log_states import EventState
from wakeline.providers import json_codec
from wakeline.providers.expressions import (
    ExpressionError,
    evaluate_condition,
    evaluate_expression,
    is_credential,
)
from wakeline.providers.json_codec import to_identifier
from wakeline.providers.presets.base import (
    FROM_STREAM,
    HandshakeResponse,
    Headers,
    Identity,
    MissingField,
)
from wakeline.providers.signatures import Request, RequestRejectedError

MAX_BATCH_ITEMS = 5000
UNKNOWN_TYPE = "unknown"
COMPRESSED_DETAIL = (
    "it is compressed. Turn compression off at the sender, or at the proxy that adds it."
)


def parse_request(
    name: str, source: Source, request: Request, subscription: str | None = None
) -> list[NewEvent] | HandshakeResponse:
    """Return the events in `request`, or the response to send if it is a handshake."""
    events = _parse_body(name, source, request)
    if source.server and not isinstance(events, HandshakeResponse):
        stream = source.preset.stream if source.follow else None
        for event in events:
            if subscription:
                _scope_dedupe_keys(event, subscription)
            elif (
                stream
                and event.state == EventState.PENDING
                and not stream.has_webhook_id(event.type)
            ):
                event.state, event.reason = EventState.IGNORED, FROM_STREAM
                # Otherwise the stream's copy could be dropped as a duplicate.
                _scope_dedupe_keys(event, "webhook")
    return events


def parse_feed_item(
    name: str, source: Source, item: Any, subscription: str | None = None
) -> NewEvent:
    """Return the event for a stream or subscription `item`, parsed like the equivalent webhook."""
    stream = source.preset.stream
    body, headers = stream.to_webhook(item) if stream else (item, {})
    content = json_codec.dump(body)
    event = read_item(name, source, body, headers, content)
    event.headers, event.raw = json_codec.dump(headers), content
    event.body_key = None  # a feed's own id is authenticated
    if stream and (reason := stream.describe_missing_content(item)):
        _scope_dedupe_keys(event, "no content")  # the complete event may still arrive as a webhook
        if event.state != EventState.IGNORED:
            event.state, event.reason = EventState.UNREADABLE, json_codec.sanitize_text(reason)
            event.raw = json_codec.dump(item)
    if subscription:
        _scope_dedupe_keys(event, subscription)
    return event


def _scope_dedupe_keys(event: NewEvent, namespace: str) -> None:
    """Rehash the dedupe keys of `event`, so that it is a duplicate only within `namespace`."""
    event.key = hash_parts(event.key.hex(), namespace)
    event.body_key = event.body_key and hash_parts(event.body_key.hex(), namespace)


def _parse_body(name: str, source: Source, request: Request) -> list[NewEvent] | HandshakeResponse:
    signature_header = source.scheme.header
    headers = {
        header: value
        for header, value in request.headers.items()
        if not is_credential(header) and header != signature_header
    }
    preset = source.preset
    try:
        body, is_json = preset.decode(request)
    except ValueError as error:
        event = read_item(name, source, None, headers, request.body)
        # The key includes the body hash, so a readable resend with the same id is not a duplicate.
        event.key = hash_parts(name, event.external_id, hashlib.sha256(request.body).hexdigest())
        # A form parsing error quotes the field, which may be as long as the body.
        cause = (
            COMPRESSED_DETAIL
            if is_compressed(request)
            else json_codec.sanitize_text(f"{str(error)[:100]}.")
        )
        event.state, event.reason = EventState.UNREADABLE, f"The body cannot be read: {cause}"
    else:
        if preset.handshake and (response := preset.handshake(body)):
            return response
        if preset.split and (items := list(islice(preset.split(body) or (), MAX_BATCH_ITEMS + 1))):
            return _parse_batch(name, source, items, headers, request.body)
        event = read_item(name, source, body, headers, request.body)
        event.item = None if is_json else json_codec.dump(body)
    event.headers, event.raw = json_codec.dump(headers), request.body
    return [event]


def read_item(name: str, source: Source, body: Any, headers: Headers, content: bytes) -> NewEvent:
    """Return the event for one parsed `body`. If it has no id, the hash of `content` is used."""
    identity = source.preset.identify(body, headers)
    override_error = _apply_overrides(name, source, identity, body, headers)
    external_id = to_identifier(identity.id) or hashlib.sha256(content).hexdigest()
    # Two distinct ids can be equal after lossy decoding, and a malformed copy must not deduplicate
    # a complete one that arrives later. In both cases the key includes the content hash.
    is_id_unreliable = identity.malformed or json_codec.REPLACEMENT_CHARACTER in external_id
    content_hash = hashlib.sha256(content).hexdigest() if is_id_unreliable else ""
    conversation, message = to_identifier(identity.conversation), to_identifier(identity.message)
    event = NewEvent(
        key=hash_parts(name, external_id, content_hash),
        source=name,
        external_id=normalize_identifier(external_id),
        type=normalize_identifier(to_identifier(identity.type) or UNKNOWN_TYPE),
        conversation=conversation and normalize_identifier(conversation),
        message=message and normalize_identifier(message),
    )
    if identity.body_scope is not None:
        body_hash = hashlib.sha256(content).hexdigest()
        event.body_key = hash_parts(name, "body", identity.body_scope, body_hash)
    if identity.malformed:
        event.state, event.reason = EventState.UNREADABLE, str(identity.malformed)
    elif identity.ignore:
        event.state, event.reason = EventState.IGNORED, identity.ignore
    elif override_error:
        event.state, event.reason = EventState.SET_ASIDE, override_error
    return event


def is_compressed(request: Request) -> bool:
    return request.headers.get("content-encoding", "identity").lower() != "identity"


def _parse_batch(
    name: str, source: Source, items: list[Any], headers: Headers, raw: bytes
) -> list[NewEvent]:
    if len(items) > MAX_BATCH_ITEMS:
        raise RequestRejectedError(
            "too_large", f"The batch is over the limit of {MAX_BATCH_ITEMS} items.", 413
        )
    batch = Batch(json_codec.dump(headers), raw)
    events = []
    for item in items:
        content = json_codec.dump(item)
        event = read_item(name, source, item, headers, content)
        event.item, event.batch = content, batch
        events.append(event)
    return events


def _apply_overrides(
    name: str, source: Source, identity: Identity, body: Any, headers: Headers
) -> str | None:
    """Apply the expressions of `source` to `identity`. Return an error message if one fails."""
    if not (source.id or source.type or source.conversation or source.ignore or source.keep):
        return None
    scope = {
        "id": identity.id,
        "type": identity.type,
        "source": name,
        "conversation": identity.conversation,
        "headers": headers,
        "body": body,
    }
    try:
        if source.id:
            custom_id = to_identifier(evaluate_expression(source.id, scope))
            identity.id = scope["id"] = custom_id or identity.id
            if custom_id:  # the source's expression alone defines its duplicates
                identity.body_scope = None
        if source.type:
            identity.type = scope["type"] = evaluate_expression(source.type, scope)
        if source.conversation:
            identity.conversation = scope["conversation"] = evaluate_expression(
                source.conversation, scope
            )
        if _is_missing_field_supplied(source, identity):
            identity.malformed = None
        if source.keep and identity.ignore and evaluate_condition(source.keep, scope):
            identity.ignore = None
        if source.ignore and evaluate_condition(source.ignore, scope):
            identity.ignore = f"The source ignores `{json_codec.sanitize_text(source.ignore)}`."
    except ExpressionError as error:
        return json_codec.sanitize_text(f"sources.{name}: {error}")
    return None


def _is_missing_field_supplied(source: Source, identity: Identity) -> bool:
    """Return whether an expression of `source` supplied the field that the preset did not find."""
    if identity.malformed is MissingField.TYPE:
        return bool(source.type and to_identifier(identity.type))
    if identity.malformed is MissingField.SENDER:
        return bool(source.conversation and to_identifier(identity.conversation))
    return False
