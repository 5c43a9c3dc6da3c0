"""The filter that selects an MCP client's events.

Webhooks, polls and streams share one SQL condition, so they return the same events.
"""

import re
from dataclasses import dataclass, fields

from wakeline.models.db.ids import normalize_identifier
from wakeline.models.events.log import CONTENT_BYTES, Event
from wakeline.models.spec.fields import SYSTEM_SOURCE
from wakeline.models.tables.columns import format_in_list
from wakeline.models.tables.log_states import EventState
from wakeline.providers import json_codec
from wakeline.providers.presets.base import MIB

# An ignored echo must not trigger an external agent either, and an unreadable event has no body.
_UNDELIVERABLE_STATES = (EventState.IGNORED, EventState.UNREADABLE)

# True if the event `e` matches the selection `s`.
SELECTION_CONDITION = f"""
    NOT {format_in_list("e.state", _UNDELIVERABLE_STATES)}
    AND (e.raw IS NOT NULL OR e.item IS NOT NULL)
    AND (s.source IS NULL OR e.source = s.source)
    AND (s.type_like IS NULL OR e.type LIKE s.type_like)
    AND (s.conversation IS NULL OR e.conversation = s.conversation)
    AND (s.visible IS NULL OR coalesce(e.origin, e.source) = ANY(s.visible))
"""

# The columns of `events` that SELECTION_CONDITION reads.
FILTERED_COLUMNS = "state, raw, item, source, origin, type, conversation"

# The one-row relation `s` for SELECTION_CONDITION. Its parameters are a `Selection`'s fields.
SELECTION_RELATION = """(
    SELECT %(source)s::text AS source, %(type_like)s::text AS type_like,
           %(conversation)s::text AS conversation, %(visible)s::text[] AS visible
) s"""

# Replaces content that is certain to be truncated, so that it is not read and parsed per client.
OMITTED_CONTENT = b""
_IS_OVERSIZED = f"e.source <> '{SYSTEM_SOURCE}' AND {CONTENT_BYTES} > {MIB}"

EVENT_FIELD_NAMES = tuple(field.name for field in fields(Event))


def build_outgoing_columns(*, omit_oversized: bool) -> str:
    """Return the select list on `e` for `Event(**row)`. Headers are never sent, so they are null.

    With `omit_oversized`, the content of a received event over 1 MiB is `OMITTED_CONTENT`.
    """
    content = "coalesce(e.item, e.raw)"
    if omit_oversized:
        content = f"CASE WHEN {_IS_OVERSIZED} THEN ''::bytea ELSE {content} END"
    computed = {"content": content, "header_json": "NULL::bytea"}
    return ", ".join(f"{computed.get(name, f'e.{name}')} AS {name}" for name in EVENT_FIELD_NAMES)


def is_deliverable(event: Event) -> bool:
    """Return False if `event` is ignored, unreadable or erased."""
    return event.state not in _UNDELIVERABLE_STATES and event.content is not None


@dataclass(frozen=True)
class Selection:
    """A filter on events. A field that is None matches every event."""

    source: str | None
    type_like: str | None  # a LIKE pattern
    conversation: str | None
    visible: list[str] | None  # the permitted sources; a system event is checked by its origin

    @classmethod
    def from_filters(
        cls,
        visible: frozenset[str] | None,
        source: str | None = None,
        type: str | None = None,
        conversation: str | None = None,
    ) -> Selection:
        """Build a selection from a client's filters. `*` is the only wildcard in `type`."""
        if type is not None:
            type = re.sub(r"[\\%_]", r"\\\g<0>", json_codec.sanitize_text(type)).replace("*", "%")
        return cls(
            source=source,
            type_like=type,
            conversation=conversation and normalize_identifier(conversation),
            visible=None if visible is None else sorted(visible),
        )

    def choose_index_keys(self) -> tuple[str | None, list[str]]:
        """Return an indexed column, and the values in it that cover every matching event.

        If no index applies, return None and one placeholder value.
        """
        if self.conversation:
            return "conversation", [self.conversation]
        if self.type_like and "%" not in self.type_like:
            return "type", [re.sub(r"\\(.)", r"\1", self.type_like)]
        if self.source:
            return "source", [self.source]
        if self.visible is not None:
            return "source", list({*self.visible, SYSTEM_SOURCE})
        return None, [""]
