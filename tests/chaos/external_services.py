"""Fakes of the fleet's environment: a model, tools and a destination, and their records."""

import json
import random
import time
from collections import Counter
from enum import Enum, auto

from aiohttp import web
from standardwebhooks import Webhook

from tests.chaos.checker import Observations
from tests.chaos.senders import Senders
from tests.harness.event_loop import Gate, HttpServer
from tests.harness.model import Status, build_call
from tests.harness.stack import SECRET
from tests.harness.tools import DISCONNECT, ToolError

TOOL_ERROR = ToolError("An unexpected error occurred")
MAX_REPEATING_STEP = 3


class ServiceFault(Enum):
    MODEL_RATE_LIMIT = auto()
    MODEL_REPEATS_CALLS = auto()
    LOST_TOOL_RESPONSE = auto()
    TOOL_ERROR = auto()  # the same error, either before or after the effect
    DESTINATION_ERROR = auto()


class ExternalServices(HttpServer):
    """Scripts `model` and `tools`. Its own URL is the destination."""

    def __init__(self, seed, model, tools):
        super().__init__()
        self.counts = Counter()
        self.senders = Senders(seed, self.counts)
        self.fault_deadlines = {}  # the `time.monotonic()` at which each `ServiceFault` ends
        self.fault_budgets = Counter()  # or else, how many more times it occurs
        self.possibly_rolled_back = []  # see `Observations`
        self._random = random.Random(seed)
        self._tools = tools
        self._delivered = []
        model.respond = self._respond_as_model
        # Not for `send`: later turns may overtake one that waits for approval, so a reply that is
        # still to be retried then would rightly land out of order.
        tools.before = {"refund": self._inject_fault_before_effect}
        tools.after = dict.fromkeys(("send", "refund"), self._inject_fault_after_effect)

    def get_observations(self):
        return Observations(
            set(self.senders.acknowledged),
            self._list_affected_ids("send", "text"),
            self._list_affected_ids("refund", "amount"),
            list(self._delivered),
            list(self.possibly_rolled_back),
        )

    def block_refund_responses(self):
        """Return a gate that blocks each refund after its effect, until the gate is opened."""
        gate = Gate()
        self._tools.after["refund"] = lambda call: gate.block()
        return gate

    async def handle(self, request):
        body = await request.read()
        Webhook(SECRET).verify(body, dict(request.headers))
        if self._should_fail(ServiceFault.DESTINATION_ERROR, 0.5):
            return web.Response(status=503)
        message = json.loads(body)["data"]
        self._delivered.append((message["data"]["text"], request.headers["webhook-id"]))
        return web.Response()

    def _list_affected_ids(self, tool, argument):
        return [id for effect in self._tools.list_effects(tool) for id in effect[argument].split()]

    def _should_fail(self, fault, probability):
        has_budget = self.fault_budgets[fault] > 0
        is_active = has_budget or time.monotonic() < self.fault_deadlines.get(fault, 0)
        should_fail = is_active and self._random.random() < probability
        self.fault_budgets[fault] -= should_fail and has_budget
        return should_fail

    def _respond_as_model(self, request):
        time.sleep(self._random.uniform(0, 0.2))
        if self._should_fail(ServiceFault.MODEL_RATE_LIMIT, 0.5):
            return Status(429)
        ids = " ".join(event["id"] for event in request.events)
        refund = build_call("crm.refund", customer=ids.partition("/")[0], amount=ids)
        calls = build_call("crm.send", text=ids) + refund
        next_calls = _list_failed_calls(request) if request.step else calls
        if request.step <= MAX_REPEATING_STEP and self._should_fail(
            ServiceFault.MODEL_REPEATS_CALLS, 0.5
        ):
            self.counts["calls repeated by the model"] += len(calls)
            return next_calls + calls
        return next_calls or "Done."

    def _inject_fault_before_effect(self, call):
        return TOOL_ERROR if self._should_fail(ServiceFault.TOOL_ERROR, 0.1) else None

    def _inject_fault_after_effect(self, call):
        time.sleep(self._random.uniform(0, 0.1))
        if self._should_fail(ServiceFault.TOOL_ERROR, 0.2):
            self.counts["errors after an effect"] += 1
            return TOOL_ERROR
        return DISCONNECT if self._should_fail(ServiceFault.LOST_TOOL_RESPONSE, 0.2) else None


def _list_failed_calls(request):
    """Return the calls of the last reply that got `TOOL_ERROR`. The model ignores any warning."""
    reply = [message for message in request.messages if message["role"] == "assistant"][-1]
    calls = [call["function"] for call in reply["tool_calls"]]
    results = request.results[-len(calls) :]
    return [call for call, result in zip(calls, results, strict=True) if TOOL_ERROR.text in result]
