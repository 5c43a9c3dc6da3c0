"""The types of the events that Wakeline itself emits."""

from typing import Literal, get_args

SystemEventType = Literal[
    "turn.completed",
    "turn.failed",
    "turn.uncertain",
    "approval.requested",
    "conversation.paused",
    "agent.failing",
    "server.failing",
    "source.failing",
    "source.gap",
    "delivery.failed",
    "database.restored",
]

SYSTEM_EVENT_TYPES: tuple[SystemEventType, ...] = get_args(SystemEventType)
