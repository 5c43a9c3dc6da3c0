"""A load generator. Requests are signed beforehand, to minimize its CPU use."""

import asyncio
import json
import random
import re
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import uvloop

from tests.harness.stack import SECRET
from wakeline.providers.signatures import Request, StandardWebhooks

_CONTENT_LENGTH = re.compile(rb"content-length: (\d+)", re.IGNORECASE)


@dataclass
class LoadResult:
    latencies: list[float] = field(default_factory=list)  # seconds per request
    elapsed_seconds: float = 0

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.elapsed_seconds


def build_webhooks(
    count: int,
    size: int = 1000,
    customers: int = 100,
    source: str = "shop",
    extra_data: Mapping[str, object] = {},
) -> list[bytes]:
    """Return `count` distinct signed events of about `size` bytes, as raw HTTP requests."""
    scheme, now, requests = StandardWebhooks(), time.time(), []
    for n in range(count):
        data = {"customer": f"c{n % customers}", "text": random.randbytes(size // 2 - 35).hex()}
        body = json.dumps({"type": "message.received", "data": data | dict(extra_data)}).encode()
        headers = {"webhook-id": uuid.uuid4().hex, "content-type": "application/json"}
        headers |= scheme.sign(Request(body, headers), [scheme.decode_key(SECRET)], now)
        headers |= {"host": "localhost", "content-length": str(len(body))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        requests.append(f"POST /hooks/{source} HTTP/1.1\r\n{lines}\r\n".encode() + body)
    return requests


def post_requests(
    port: int, requests: Iterable[bytes], connections: int, seconds: float = 600
) -> LoadResult:
    """Send `requests` for at most `seconds`. Raise if a response's status is not 200."""

    async def send_all() -> LoadResult:
        loop, result, started_at = asyncio.get_running_loop(), LoadResult(), time.perf_counter()
        remaining = iter(requests)
        senders = [_Sender(remaining, result, started_at + seconds) for _ in range(connections)]
        for sender in senders:
            await loop.create_connection(lambda sender=sender: sender, "127.0.0.1", port)
        await asyncio.gather(*(sender.done for sender in senders))
        result.elapsed_seconds = time.perf_counter() - started_at
        return result

    return uvloop.run(send_all())


class _Sender(asyncio.Protocol):
    def __init__(self, requests: Iterator[bytes], result: LoadResult, deadline: float) -> None:
        self.done: asyncio.Future[None] = asyncio.Future()
        self._requests, self._result, self._deadline = requests, result, deadline

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._send()

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, separator, body = self._received.partition(b"\r\n\r\n")
        if not separator or len(body) < int(_CONTENT_LENGTH.findall(head)[0]):
            return
        if not head.startswith(b"HTTP/1.1 200"):
            self.done.set_exception(RuntimeError(self._received))
            return
        self._result.latencies.append(time.perf_counter() - self._sent_at)
        self._send()

    def connection_lost(self, error: Exception | None) -> None:
        if not self.done.done():
            self.done.set_exception(ConnectionError("the server closed the connection"))

    def _send(self) -> None:
        self._received, self._sent_at = b"", time.perf_counter()
        if self._sent_at < self._deadline and (request := next(self._requests, None)):
            self._transport.write(request)
        else:
            self.done.set_result(None)
            self._transport.close()
