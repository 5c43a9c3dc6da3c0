"""Unfinished uploads cannot block other senders."""

import asyncio
import socket
import tracemalloc
from contextlib import ExitStack

import pytest

from tests.harness import event_loop
from tests.harness.event_loop import TIMEOUT_SECONDS, wait_until
from tests.harness.stack import sign_standard_headers
from tests.sources.test_limits import PARTIAL_HEAD, read_until_closed
from wakeline.providers.presets.base import MIB
from wakeline.receiver.webhooks import body_buffer
from wakeline.receiver.webhooks.body_buffer import BodyBuffer, BodyEvictedError


@pytest.fixture
def start_upload(stack, monkeypatch):
    """A function that sends all but the last byte of a body, to a receiver with a 1 MiB buffer."""
    monkeypatch.setattr(body_buffer, "MAX_BUFFERED_BYTES", MIB)
    started_uploads, read_chunks = [], BodyBuffer._read_chunks

    def record_upload(*arguments):
        started_uploads.append(arguments)
        return read_chunks(*arguments)

    monkeypatch.setattr(BodyBuffer, "_read_chunks", record_upload)
    stack.configure()
    stack.start_receiver()
    with ExitStack() as exit_stack:

        def open_connection(size_bytes, headers=(), path=b"/hooks/shop"):
            started_count = len(started_uploads)
            address = ("127.0.0.1", stack.options["port"])
            connection = exit_stack.enter_context(
                socket.create_connection(address, TIMEOUT_SECONDS)
            )
            fields = {"content-length": size_bytes} | dict(headers)
            head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
            request_line = PARTIAL_HEAD.replace(b"/hooks/shop", path)
            connection.sendall(request_line + f"{head}\r\n".encode() + b" " * (size_bytes - 1))
            wait_until(lambda: len(started_uploads) > started_count)
            return connection

        yield open_connection


@pytest.mark.parametrize("upload_bytes", [340_000, 60_000])
def test_a_signed_body_evicts_the_oldest_unfinished_upload(stack, start_upload, upload_bytes):
    oldest, *_, newest = [start_upload(upload_bytes) for _ in range(MIB // upload_bytes)]

    assert stack.post_webhook(b" " * 600_000 + b"{}").json() == {"stored": 1, "repeated": 0}

    response = read_until_closed(oldest)
    assert response.startswith(b"HTTP/1.1 503")
    assert b"retry-after: " in response
    assert b"connection: close" in response
    [rejection] = wait_until(lambda: stack.get("sources/shop/rejections")["items"])
    assert rejection["cause"] == "evicted"
    newest.sendall(b" ")
    assert newest.recv(65536).startswith(b"HTTP/1.1 401")


@pytest.mark.parametrize("path", [b"/api/v1/keys", b"/signin"])
def test_unfinished_uploads_to_other_routes_share_the_buffer(stack, start_upload, path):
    oldest = start_upload(900_000, path=path)

    assert stack.post_webhook(b" " * 900_000).status_code == 200

    assert read_until_closed(oldest).startswith(b"HTTP/1.1 503")


def test_finished_and_disconnected_uploads_release_the_buffer(stack, start_upload):
    slow_sender = start_upload(100_000, sign_standard_headers(b" " * 100_000, "slow"))
    start_upload(900_000).close()
    [rejection] = wait_until(lambda: stack.get("sources/shop/rejections")["items"])
    assert rejection["cause"] == "incomplete"
    assert [stack.post_webhook(b" " * 900_000).status_code for _ in range(3)] == [200] * 3

    slow_sender.sendall(b" ")

    assert slow_sender.recv(65536).startswith(b"HTTP/1.1 200")


def test_eviction_frees_memory_and_never_returns_a_partial_body(monkeypatch):
    monkeypatch.setattr(body_buffer, "MAX_BUFFERED_BYTES", 10 * MIB)

    async def read_two_bodies():
        buffer, older, newer = BodyBuffer(), asyncio.Queue(), asyncio.Queue()
        tasks = [asyncio.create_task(buffer.read_body({}, q.get, 25 * MIB)) for q in (older, newer)]
        for _ in range(10):
            older.put_nowait({"type": "http.request", "body": bytes(MIB), "more_body": True})
        await asyncio.sleep(0)
        full_bytes = tracemalloc.get_traced_memory()[0]
        # The older body's last chunk arrives in the same iteration as its eviction.
        for queue, more_body in ((newer, True), (older, False), (newer, False)):
            queue.put_nowait({"type": "http.request", "body": b"x", "more_body": more_body})
        results = await asyncio.gather(*tasks, return_exceptions=True)
        return results, full_bytes - tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        (error, body), freed_bytes = event_loop.run_coroutine(read_two_bodies())
    finally:
        tracemalloc.stop()
    assert isinstance(error, BodyEvictedError)
    assert body == b"xx"
    assert freed_bytes > 8 * MIB
