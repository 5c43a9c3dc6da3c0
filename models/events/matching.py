"""Match an event against triggers, and compute its conversation key and bindings. No I/O."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from wakeline.models.db.ids import hash_parts, normalize_identifier
from wakeline.models.events.log import Event
from wakeline.models.spec.config import Config
from wakeline.models.spec.fields import matches_any_pattern
from wakeline.models.spec.trigger import Trigger
from wakeline.models.tables.log_states import EventState
from wakeline.providers import json_codec
from wakeline.providers.expressions import ExpressionError, evaluate_condition, evaluate_expression

MAX_HOPS = 8
DUPLICATE_MESSAGE_REASON = "it had this message from another event"

type Bind = Mapping[str, Mapping[str, str]]  # tool name -> argument name -> expression
type Bound = dict[str, dict[str, Any]]  # tool name -> argument name -> value


@dataclass(frozen=True)
class Match:
    event: Event
    name: str
    trigger: Trigger
    key: str
    bound: Bound
    chat: bool

    @property
    def conversation(self) -> tuple[str, str, str]:
        """The (agent, source, key) triple. A system event uses the source of its origin."""
        return self.trigger.agent, self.event.origin or self.event.source, self.key

    @property
    def grouping_key(self) -> bytes:
        return hash_parts(self.name, json_codec.to_canonical_json(self.bound))


@dataclass(frozen=True)
class Mismatch:
    name: str
    reason: str
    failed: bool = False  # evaluation raised an error, as opposed to returning false


def match_triggers(config: Config, event: Event) -> list[Match | Mismatch]:
    """Return one result for each trigger on the source of `event`."""
    results: list[Match | Mismatch] = []
    for name, trigger in config.triggers_by_source.get(event.source, {}).items():
        try:
            results.append(_match_trigger(config, event, name, trigger))
        except ExpressionError as error:
            results.append(Mismatch(name, json_codec.sanitize_text(str(error)), failed=True))
    return results


def merge_bind(agent: Bind, trigger: Bind) -> Bind:
    """Return the union of both bindings. For the same argument, `trigger` overrides `agent`."""
    return {tool: {**agent.get(tool, {}), **trigger.get(tool, {})} for tool in {**agent, **trigger}}


def evaluate_bindings(bind: Bind, event: Event) -> Bound:
    return {
        tool: {
            name: evaluate_expression(expression, event.scope)
            for name, expression in arguments.items()
        }
        for tool, arguments in bind.items()
    }


def _match_trigger(config: Config, event: Event, name: str, trigger: Trigger) -> Match | Mismatch:
    source = config.sources.get(event.source)
    if ("sources", event.source) in config.unreadable:
        return Mismatch(name, "its source's stored config is unreadable", failed=True)
    types = trigger.types or (source.preset.inbound if source else ("*",))
    if event.state == EventState.UNREADABLE or event.content is None:
        return Mismatch(name, "the event has no readable body")
    # An ignored event starts no turn. Other actions can match it by explicit type, which is how a
    # trigger detects an operator's reply from its echo.
    if event.state == EventState.IGNORED and (trigger.action == "run" or not trigger.types):
        return Mismatch(name, "the event is ignored")
    if not matches_any_pattern(event.type, types):
        return Mismatch(name, f"the type is none of {', '.join(types)}")
    if event.hops >= MAX_HOPS:
        return Mismatch(name, f"system events stop at {MAX_HOPS} hops, and this looks like a loop")
    if trigger.where and not evaluate_condition(trigger.where, event.scope):
        return Mismatch(name, f"`{trigger.where}` does not hold")

    key = event.conversation
    if trigger.conversation:
        key = json_codec.to_identifier(evaluate_expression(trigger.conversation, event.scope))
    if (agent := config.agents.get(trigger.agent)) is None:
        trigger = trigger.without_batching()  # it is unreadable, so its bindings are unknown
    bind = merge_bind(agent.bind if agent else {}, trigger.bind)
    return Match(
        event=event,
        name=name,
        trigger=trigger,
        key=normalize_identifier(key) if key else f"event:{event.id}",
        bound=evaluate_bindings(bind, event) if trigger.action == "run" else {},
        chat=source is not None and source.preset.chat,
    )
