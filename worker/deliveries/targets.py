"""The target of a delivery queue (a destination or a subscription), and its request format."""

import random
from dataclasses import dataclass
from datetime import timedelta

from pydantic_core import from_json

from wakeline.core.database import Queries
from wakeline.core.errors import UnavailableError
from wakeline.models.deliveries.queues import Delivery, is_subscription
from wakeline.models.events.log import Event
from wakeline.models.services import Services
from wakeline.models.spec.destination import Destination
from wakeline.models.subscriptions import lifecycle, payloads
from wakeline.models.subscriptions.cursors import Cursor
from wakeline.models.subscriptions.lifecycle import Subscription
from wakeline.providers import json_codec
from wakeline.providers.mcp_events import SUBSCRIPTION_HEADER
from wakeline.providers.signatures import Request

_MAX_JITTER_RATIO = 0.2
_OUTAGE_GRACE_PERIOD = timedelta(hours=1)


def add_jitter(seconds: float) -> float:
    """Return `seconds` increased by a random 0 to 20%."""
    return seconds * random.uniform(1, 1 + _MAX_JITTER_RATIO)


@dataclass
class Target:
    """A destination in the config."""

    spec: Destination

    def build_request(self, delivery: Delivery) -> Request:
        event = delivery.event
        assert event is not None  # only subscriptions receive notices
        metadata = {
            "id": event.id,
            "type": event.type,
            "timestamp": event.received_at,
            "source": event.source,
        }
        body = b'%b,"data":%b}' % (json_codec.dump(metadata)[:-1], _serialize_body(event))
        return Request(body, {"webhook-id": str(event.id)})

    def get_skip_reason(self, delivery: Delivery) -> str | None:
        """Return the reason why `delivery` must not be sent, or None if it may be."""
        if delivery.event and delivery.event.content is None:
            return "The event has been erased."
        if delivery.event and delivery.event.source != self.spec.source:
            return "The destination now receives its events from another source."
        return None

    def compute_retry_seconds(self, retry_index: int) -> float | None:
        """Return `spec.retry[retry_index]` with jitter, or None if the schedule is exhausted."""
        if retry_index >= len(self.spec.retry):
            return None
        return add_jitter(self.spec.retry[retry_index].total_seconds())

    @property
    def max_outage_seconds(self) -> float:
        """How long an open circuit breaker may block a due delivery before the delivery fails."""
        return sum(self.spec.retry, _OUTAGE_GRACE_PERIOD).total_seconds()


@dataclass
class SubscriptionTarget(Target):
    """The callback of an MCP Events subscription."""

    subscription: Subscription

    def build_request(self, delivery: Delivery) -> Request:
        subscription, event = self.subscription, delivery.event
        # Receipt settles this delivery, so if it is the next one, its cursor includes it.
        next_cursor = Cursor(subscription.cursor.position + 1, event.id if event else None)
        is_next = delivery.position == next_cursor.position
        cursor = str(next_cursor if is_next else subscription.cursor)
        if event:
            body = payloads.build_occurrence(event) | {"cursor": cursor}
            is_draft = subscription.dialect == "draft"
            webhook_id = body["eventId"] if is_draft else f"msg_{delivery.id.hex}"
        else:
            body = json_codec.parse(delivery.notice or b"")
            body |= {"cursor": cursor} if body["type"] == "gap" else {}
            webhook_id = f"msg_{body['type']}_{delivery.id.hex}"
        headers = {"webhook-id": webhook_id, SUBSCRIPTION_HEADER: subscription.handle}
        return Request(json_codec.dump(body), headers)

    def get_skip_reason(self, delivery: Delivery) -> str | None:
        is_termination_notice = delivery.position is None
        if self.subscription.end_reason and not is_termination_notice:
            return self.subscription.end_reason
        return super().get_skip_reason(delivery)


def _serialize_body(event: Event) -> bytes:
    """Return the body as JSON. Strict JSON is returned unchanged, so that no number is rounded."""
    content = event.content or b""
    try:
        from_json(content, allow_inf_nan=False)
    except ValueError:
        return json_codec.dump(event.body)
    return content


async def load_target(services: Services, db: Queries, destination: str) -> Target | None:
    """Return the current target of `destination`, or None if it has been removed."""
    if not is_subscription(destination):
        config = await services.config_store.load_current(db)
        if ("destinations", destination) in config.unreadable:  # its deliveries stay pending
            raise UnavailableError(f"The stored config of {destination} is unreadable.")
        spec = config.destinations.get(destination)
        return Target(spec) if spec else None
    subscription = await lifecycle.load_for_delivery(db, destination)
    if subscription is None:
        return None
    cipher = services.settings.cipher
    return SubscriptionTarget(
        lifecycle.decrypt_config(cipher, subscription.encrypted_config), subscription
    )
