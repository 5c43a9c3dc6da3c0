"""Webhook senders: one per customer, each with retries and duplicates."""

import asyncio
import json
import random
import time
from contextlib import suppress

import aiohttp

from tests.harness.stack import build_message, sign_standard_headers

CUSTOMER_COUNT = 100
DUPLICATE_PROBABILITY = 0.1


class Senders:
    def __init__(self, seed, counts):
        self.acknowledged = set()
        self._counts = counts
        self._random = random.Random(seed)
        self._locks = {f"c{n}": asyncio.Lock() for n in range(CUSTOMER_COUNT)}
        self._may_finish = asyncio.Event()
        self._urls = ()
        self._started_at = self._paused_at = self._seconds = 0

    @property
    def is_schedule_over(self):
        return time.monotonic() > self._started_at + self._seconds

    async def send_events(self, urls, event_count, seconds):
        """Send each customer's events in order over `seconds`, not counting pauses.

        Each customer's last event waits for `send_last_events`, so that work follows every fault.
        """
        self._urls, self._started_at, self._seconds = urls, time.monotonic(), seconds
        events_per_customer = event_count // CUSTOMER_COUNT

        async def send_customer_events(customer):
            phase = self._random.random() if events_per_customer > 1 else 0
            for number in range(events_per_customer):
                offset_seconds = seconds * (number + phase) / events_per_customer
                await asyncio.sleep(self._started_at + offset_seconds - time.monotonic())
                if number == events_per_customer - 1:
                    await self._may_finish.wait()
                async with self._locks[customer]:
                    await self._post_until_acknowledged(http, customer, number)
                    if self._random.random() < DUPLICATE_PROBABILITY:
                        earlier_number = self._random.randint(0, number)
                        await self._post_until_acknowledged(http, customer, earlier_number)

        async with _create_session() as http:
            await asyncio.gather(*map(send_customer_events, self._locks))

    async def send_last_events(self):
        self._may_finish.set()

    async def pause(self):
        """Wait until every request in flight is acknowledged, and send no new event."""
        self._paused_at = time.monotonic()
        await asyncio.gather(*(lock.acquire() for lock in self._locks.values()))

    async def resume(self):
        self._started_at += time.monotonic() - self._paused_at
        for lock in self._locks.values():
            lock.release()

    async def resend_events(self, ids):
        """Send the events `ids` again, in each customer's order."""
        pairs = [id.split("/") for id in ids]

        async def resend_customer_events(customer):
            for number in sorted(int(number) for owner, number in pairs if owner == customer):
                await self._post_until_acknowledged(http, customer, number)

        async with _create_session() as http:
            await asyncio.gather(*map(resend_customer_events, self._locks))

    async def _post_until_acknowledged(self, http, customer, number):
        id = f"{customer}/{number}"
        body = json.dumps(build_message(id, customer)).encode()
        while True:
            with suppress(aiohttp.ClientError, TimeoutError):
                url = f"{self._random.choice(self._urls)}/hooks/shop"
                headers = sign_standard_headers(body, id)
                async with http.post(url, data=body, headers=headers) as response:
                    assert response.status in (200, 503), response.status
                    if response.status == 200:
                        return self.acknowledged.add(id)
            self._counts["webhook retries"] += 1
            await asyncio.sleep(0.1)


def _create_session():
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(2))
