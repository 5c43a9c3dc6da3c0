"""Paces claims by the worker's load.

More running turns make a saturated worker no faster. They lengthen every cycle of its event loop,
which delays routing and each turn that arrives later, and keep work from the other workers.
"""

import asyncio
import time

from wakeline.core.database import Database

MAX_CLAIM_SIZE = 16
_MAX_WAIT_SECONDS = 0.2  # then each pair gets one turn in any case
_PROBE_SECONDS = 0.001
_PROBE_CYCLES = 3
_MAX_LAG_SECONDS = 0.01  # of all cycles of a probe


class ClaimPacer:
    def __init__(self, db: Database) -> None:
        """`db` is the pool of the turns."""
        self._db = db
        self._claim_size = MAX_CLAIM_SIZE

    async def wait_for_capacity(self, running_count: int) -> int:
        """Return how many turns to claim for each pair. It doubles while no wait is needed."""
        if not running_count:
            self._claim_size = MAX_CLAIM_SIZE
        elif not await self._is_saturated():
            self._claim_size = min(2 * self._claim_size, MAX_CLAIM_SIZE)
        else:
            deadline = time.monotonic() + _MAX_WAIT_SECONDS
            while (is_saturated := await self._is_saturated()) and time.monotonic() < deadline:
                pass
            self._claim_size = 1 if is_saturated else 2
        return self._claim_size

    async def _is_saturated(self) -> bool:
        """Return whether the event loop lags, or turns queue for a connection."""
        deadline = time.monotonic() + _PROBE_CYCLES * _PROBE_SECONDS + _MAX_LAG_SECONDS
        for _ in range(_PROBE_CYCLES):
            await asyncio.sleep(_PROBE_SECONDS)
            if time.monotonic() > deadline or self._db.is_saturated:
                return True
        return False
