"""The rate limit and the log of failed authentications, in the memory of one receiver.

Each client address has a leaky bucket of failures. All addresses share one more, which limits
distributed guessing. A failure is added only while both have capacity, so one address cannot fill
the shared bucket, and the shared bucket bounds the number of addresses that are stored.
"""

import math
from collections import OrderedDict
from dataclasses import dataclass
from ipaddress import IPv6Address, IPv6Network, ip_address
from time import monotonic

import structlog

log = structlog.get_logger()

ADDRESS_BURST = 10
ADDRESS_FAILURES_PER_SECOND = 1 / 6
TOTAL_BURST = 100
TOTAL_FAILURES_PER_SECOND = 1.0
# Repeating the previous credential is not a guess, but a client with an outdated one.
REPEAT_WEIGHT = 0.1
LOG_INTERVAL_SECONDS = 5


@dataclass(slots=True)
class _LeakyBucket:
    capacity: int
    leak_per_second: float
    empty_at: float = -math.inf  # monotonic time
    last_credential_hash: int | None = None

    def get_wait_seconds(self, now: float) -> float:
        """Return the seconds until the bucket has capacity for one failure, or 0."""
        return max(0, self.empty_at - now - (self.capacity - 1) / self.leak_per_second)

    def add_failure(self, now: float, weight: float) -> None:
        self.empty_at = max(self.empty_at, now) + weight / self.leak_per_second


class AuthThrottle:
    def __init__(self) -> None:
        self._total = _LeakyBucket(TOTAL_BURST, TOTAL_FAILURES_PER_SECOND)
        self._buckets: OrderedDict[str, _LeakyBucket] = OrderedDict()  # by time of last failure
        self._failure_count = self._throttled_count = 0  # since `_logged_at`
        self._last_failure: dict[str, str] = {}
        self._logged_at = -math.inf

    def get_retry_seconds(self, address: str) -> int:
        """Return the seconds for which `address` is throttled, or 0."""
        now = monotonic()
        wait_seconds = self._total.get_wait_seconds(now)
        if self._buckets and (bucket := self._buckets.get(_get_network(address))):
            wait_seconds = max(wait_seconds, bucket.get_wait_seconds(now))
        return math.ceil(wait_seconds)

    def record_failure(self, address: str, kind: str, credential: str) -> int:
        """Count and log a wrong `credential`. Return `get_retry_seconds` from before the failure.

        `kind` names the type of credential in the log. `credential` is neither stored nor logged.
        """
        if retry_seconds := self.get_retry_seconds(address):
            self._throttled_count += 1
        else:
            self._add_to_buckets(_get_network(address), hash(credential))
        self._failure_count += 1
        self._last_failure = {"last_address": address, "last_kind": kind}
        self._log_if_due()
        return retry_seconds

    async def flush_log(self) -> None:
        """Log the failures that `LOG_INTERVAL_SECONDS` delayed. Call this periodically."""
        self._log_if_due()

    def _add_to_buckets(self, network: str, credential_hash: int) -> None:
        now = monotonic()
        while self._buckets and next(iter(self._buckets.values())).empty_at <= now:
            self._buckets.popitem(last=False)
        bucket = self._buckets.pop(network, None) or _LeakyBucket(
            ADDRESS_BURST, ADDRESS_FAILURES_PER_SECOND
        )
        weight = REPEAT_WEIGHT if credential_hash == bucket.last_credential_hash else 1
        bucket.last_credential_hash = credential_hash
        bucket.add_failure(now, weight)
        self._total.add_failure(now, weight)
        self._buckets[network] = bucket

    def _log_if_due(self) -> None:
        if self._failure_count and (now := monotonic()) - self._logged_at >= LOG_INTERVAL_SECONDS:
            log.warning(
                "authentication failed",
                failure_count=self._failure_count,
                throttled_count=self._throttled_count,
                **self._last_failure,
            )
            self._logged_at, self._failure_count, self._throttled_count = now, 0, 0


def _get_network(address: str) -> str:
    """Return the /64 of an IPv6 `address`, since one client controls all of it, or `address`."""
    if ":" in address and isinstance(parsed := ip_address(address), IPv6Address):
        return str(parsed.ipv4_mapped or IPv6Network((int(parsed), 64), strict=False))
    return address
