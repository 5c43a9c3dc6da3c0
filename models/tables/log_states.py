"""The states of events, deliveries and subscriptions. The CHECK constraints list them."""

from enum import StrEnum


class EventState(StrEnum):
    PENDING = "pending"
    ROUTED = "routed"
    UNMATCHED = "unmatched"
    IGNORED = "ignored"
    UNREADABLE = "unreadable"
    SET_ASIDE = "set_aside"


class DeliveryState(StrEnum):
    PENDING = "pending"
    DELIVERED = "delivered"
    FAILED = "failed"


class SubscriptionState(StrEnum):
    ACTIVE = "active"
    LAPSED = "lapsed"
    ENDED = "ended"
