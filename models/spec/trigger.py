"""A trigger: a rule that routes matching events to an agent."""

from datetime import timedelta
from typing import Literal, Self

from pydantic import Field, model_validator

from wakeline.models.spec.agent import Bindings
from wakeline.models.spec.fields import Duration, Expression, Name, Patterns, Spec


class Trigger(Spec):
    source: Name
    """The source whose events it matches. System events have the source `wakeline`."""
    agent: Name
    """The agent that handles the matching events."""
    types: Patterns | None = Field(None, min_length=1)
    """Event types, where `*` is a wildcard. The default is the preset's inbound types."""
    where: Expression | None = None
    """A filter: only events for which this is true match."""
    action: Literal["run", "note", "pause"] = "run"
    """`note` only adds the event to the history. `pause` also pauses the conversation for a
    human takeover."""
    pause_for: Duration | None = None
    """The duration of the pause. By default, it lasts until the conversation is resumed."""
    debounce: Duration | None = None
    """How long to wait for another event before a turn starts. The total delay is at most five
    times this value. The default for chats is 1s."""
    batch: int = Field(20, ge=1, le=1000)
    """The maximum number of events in one turn."""
    start_over: bool | None = None
    """Whether a newer event restarts a turn that has made no write. Chats default to true."""
    conversation: Expression | None = None
    """The conversation key. Overrides the event's."""
    bind: Bindings = {}
    """Bound arguments that extend or override the agent's."""

    def get_debounce(self, chat: bool) -> timedelta:
        return timedelta(seconds=1 if chat else 0) if self.debounce is None else self.debounce

    def without_batching(self) -> Self:
        return self.model_copy(update={"batch": 1})

    @model_validator(mode="after")
    def _validate_pause_for(self) -> Self:
        if self.pause_for is not None and self.action != "pause":
            raise ValueError('pause_for requires action = "pause"')
        return self
