"""The complete config, and the validation of references between its entries."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from typing import Any, Literal

from pydantic import PrivateAttr, ValidationError
from pydantic_core import ErrorDetails

from wakeline.core.errors import ValidationFailedError
from wakeline.models.spec.agent import PYTHON_SERVER, Agent, Server
from wakeline.models.spec.destination import Destination
from wakeline.models.spec.feed import Registration, Subscription
from wakeline.models.spec.fields import SYSTEM_SOURCE, Name, Spec, matches_any_pattern
from wakeline.models.spec.source import Source
from wakeline.models.spec.system_events import SYSTEM_EVENT_TYPES
from wakeline.models.spec.trigger import Trigger
from wakeline.providers import json_codec

EntryKind = Literal["sources", "servers", "agents", "triggers", "destinations"]
SPEC_MODELS: dict[EntryKind, type[Spec]] = {
    "sources": Source,
    "servers": Server,
    "agents": Agent,
    "triggers": Trigger,
    "destinations": Destination,
}
# Keys that only the config file has, with their descriptions. Reading the file resolves them.
FILE_ONLY_KEYS: dict[type[Spec], dict[str, str]] = {
    Agent: {
        "instructions_file": "A UTF-8 file that `apply` reads into `instructions`. "
        "The path is relative to the config file."
    }
}
_NESTED_SOURCE_SPECS: dict[str, type[Spec]] = {"subscribe": Subscription, "register": Registration}

type Entry = tuple[EntryKind, str]


@dataclass(frozen=True)
class UnreadableEntry:
    """A stored entry that this process cannot decrypt or validate."""

    reason: str
    source: str | None  # of a trigger or a destination, if that much is known


class Config(Spec):
    sources: dict[Name, Source] = {}
    servers: dict[Name, Server] = {}
    agents: dict[Name, Agent] = {}
    triggers: dict[Name, Trigger] = {}
    destinations: dict[Name, Destination] = {}

    _unreadable: dict[Entry, UnreadableEntry] = PrivateAttr(default_factory=dict)

    @cached_property
    def unreadable(self) -> Mapping[Entry, UnreadableEntry]:
        """These entries are in no section, but they have not been removed."""
        return self._unreadable

    def list_names(self, kind: EntryKind) -> set[str]:
        """Return the names of the entries of `kind`, including the unreadable ones."""
        return {*self.get_section(kind), *(name for k, name in self.unreadable if k == kind)}

    def get_section(self, kind: EntryKind) -> dict[str, Spec]:
        section: dict[str, Spec] = getattr(self, kind)
        return section

    def apply_changes(self, changes: Mapping[Entry, Spec | UnreadableEntry | None]) -> Config:
        """Return a copy with the entries in `changes` set, or removed where the value is None."""
        sections: dict[str, Any] = {kind: dict(self.get_section(kind)) for kind in SPEC_MODELS}
        for (kind, name), spec in changes.items():
            if isinstance(spec, Spec):
                sections[kind][name] = spec
            else:
                sections[kind].pop(name, None)
        config = Config.model_construct(**sections)
        config._unreadable = {
            entry: value
            for entry, value in {**self.unreadable, **changes}.items()
            if isinstance(value, UnreadableEntry)
        }
        return config

    @cached_property
    def triggers_by_source(self) -> dict[str, dict[str, Trigger]]:
        grouped: dict[str, dict[str, Trigger]] = {}
        for name, trigger in sorted(self.triggers.items()):
            grouped.setdefault(trigger.source, {})[name] = trigger
        return grouped

    def find_broken_references(self) -> Iterator[str]:
        """Yield an error message for each reserved name and each unresolved reference."""
        sources = {*self.list_names("sources"), SYSTEM_SOURCE}
        servers, agents = self.list_names("servers"), self.list_names("agents")
        if SYSTEM_SOURCE in self.sources:
            yield f"sources.{SYSTEM_SOURCE}: this name is reserved for system events"
        if PYTHON_SERVER in self.servers:
            yield f"servers.{PYTHON_SERVER}: this name is reserved for Python function tools"
        for name, source in self.sources.items():
            if source.server:
                yield from _check_reference(
                    f"sources.{name}.server", "server", source.server, servers
                )
        for name, agent in self.agents.items():
            for server in agent.servers:
                yield from _check_reference(f"agents.{name}", "server", server, servers)
        for name, destination in self.destinations.items():
            yield from _check_reference(
                f"destinations.{name}.source", "source", destination.source, sources
            )
            yield from _check_system_event_types(f"destinations.{name}.types", destination)
        for name, trigger in self.triggers.items():
            yield from _check_reference(
                f"triggers.{name}.source", "source", trigger.source, sources
            )
            yield from _check_reference(f"triggers.{name}.agent", "agent", trigger.agent, agents)
            yield from _check_system_event_types(f"triggers.{name}.types", trigger)
            if target_agent := self.agents.get(trigger.agent):
                try:
                    target_agent.validate_tool_references("bind", list(trigger.bind))
                except ValueError as error:
                    yield f"triggers.{name}: {error}"


def validate_spec[S: Spec](model: type[S], data: Any) -> S:
    """Return `data` as a `model`. Each line of a `ValidationFailedError` names a key and a fix."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise ValidationFailedError(
            "\n".join(_describe_error(model, details) for details in error.errors())
        ) from None


def parse_stored_spec(kind: EntryKind, data: bytes) -> Spec | UnreadableEntry:
    """Ignore the fields that a newer version has added."""
    try:
        return SPEC_MODELS[kind].model_validate_json(data, extra="ignore")
    except ValidationError as error:
        reason = _describe_error(SPEC_MODELS[kind], error.errors()[0])
    try:
        source = json_codec.get_path(json_codec.parse(data), "source")
    except ValueError:
        source = None
    return UnreadableEntry(reason, source if isinstance(source, str) else None)


def _check_reference(key: str, noun: str, name: str, known_names: set[str]) -> Iterator[str]:
    if name not in known_names:
        hint = (
            _suggest_close_match(name, sorted(known_names))
            or f"add [{noun}s.{name}] or correct the name"
        )
        yield f"{key}: there is no {noun} named {name!r}; {hint}"


def _check_system_event_types(key: str, consumer: Trigger | Destination) -> Iterator[str]:
    """Yield an error message for each pattern in `consumer.types` that matches no system event."""
    if consumer.source != SYSTEM_SOURCE:
        return
    for pattern in consumer.types or ():
        if not any(matches_any_pattern(event_type, [pattern]) for event_type in SYSTEM_EVENT_TYPES):
            hint = _suggest_close_match(pattern, list(SYSTEM_EVENT_TYPES)) or (
                f"use {', '.join(SYSTEM_EVENT_TYPES)}, or name another source"
            )
            yield f"{key}: no system event type matches {pattern!r}; {hint}"


def _suggest_close_match(word: str, choices: list[str]) -> str | None:
    matches = get_close_matches(word, choices, n=1)
    return f"did you mean {matches[0]!r}?" if matches else None


def _describe_error(model: type[Spec], details: ErrorDetails) -> str:
    path = [str(part) for part in details["loc"] if part != "[key]"]
    message = details["msg"].removeprefix("Value error, ")
    if details["type"] == "missing":
        message = "is required"
    elif details["type"] == "extra_forbidden":
        parent_model = _find_parent_model(model, path)
        keys = [field.alias or name for name, field in parent_model.model_fields.items()]
        keys += FILE_ONLY_KEYS.get(parent_model, {})
        message = "unknown key; " + (
            _suggest_close_match(path[-1], keys) or f"use {', '.join(keys)}"
        )
    return f"{'.'.join(path)}: {message}" if path else message


def _find_parent_model(root_model: type[Spec], path: list[str]) -> type[Spec]:
    """Return the model of the table that contains the last key of `path`."""
    model = next((SPEC_MODELS[kind] for kind in SPEC_MODELS if path[:-1][:1] == [kind]), root_model)
    if model is Source and (nested_path := path[0 if root_model is Source else 2 : -1]):
        return _NESTED_SOURCE_SPECS.get(nested_path[0], model)
    return model
