"""The model requests in flight on one worker, to report a model that accepts them and hangs."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from wakeline.core.database import Database
from wakeline.models.turns.agent_state import report_hung_model
from wakeline.worker.response_limits import ResponseLimiter

# A model is hung if this many requests have waited this long, and none has ended meanwhile.
MIN_HUNG_SECONDS = 20
_MIN_HUNG_REQUESTS = 5
_SLOW_MODEL_FACTOR = 3  # or this multiple of its latest response time, if that is longer


@dataclass
class _AgentRequests:
    limiter: ResponseLimiter = field(default_factory=ResponseLimiter)
    start_times: dict[object, float] = field(default_factory=dict)
    last_response_at: float = 0
    last_response_seconds: float = 0


class ModelMonitor:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._requests = defaultdict[str, _AgentRequests](_AgentRequests)

    @contextmanager
    def track_request(self, agent: str) -> Iterator[None]:
        requests, token = self._requests[agent], object()
        requests.start_times[token] = started_at = time.monotonic()
        try:
            with requests.limiter.limit_responses():
                yield
            requests.last_response_at = time.monotonic()
            requests.last_response_seconds = requests.last_response_at - started_at
        finally:
            del requests.start_times[token]

    async def report_hung_models(self) -> None:
        """The requests continue until their timeout, since a reply would still be used."""
        for agent, requests in list(self._requests.items()):
            seconds = max(MIN_HUNG_SECONDS, _SLOW_MODEL_FACTOR * requests.last_response_seconds)
            cutoff = time.monotonic() - seconds
            hung_count = sum(started_at < cutoff for started_at in requests.start_times.values())
            if hung_count >= _MIN_HUNG_REQUESTS and requests.last_response_at < cutoff:
                reason = f"The model has answered no request for over {seconds:.0f} s."
                await report_hung_model(self._db, agent, reason)
