"""Large batches, large bodies and slow senders."""

import json
import socket
import sys
import tracemalloc
from contextlib import ExitStack, suppress

import pytest

from tests.harness.event_loop import TIMEOUT_SECONDS, wait_until
from tests.harness.stack import ADMIN_TOKEN, SECRET, build_message
from tests.sources import senders
from wakeline.models.events.parsing import parse_request
from wakeline.models.spec.source import Source
from wakeline.providers.presets.base import MIB
from wakeline.providers.signatures import Request
from wakeline.receiver import http_protocol
from wakeline.receiver.http_protocol import WaitState
from wakeline.receiver.webhooks import body_buffer

PARTIAL_HEAD = b"POST /hooks/shop HTTP/1.1\r\nhost: test\r\n"
HEALTH_REQUEST = b"GET /healthz HTTP/1.1\r\nhost: test\r\n\r\n"


def build_batch(message_count, **context):
    messages = [senders.build_meta_message(f"m{n}", f"c{n}") for n in range(message_count)]
    contacts = [{"wa_id": f"c{n}"} for n in range(message_count)]
    return json.dumps(
        senders.build_meta_batch({"messages": messages, "contacts": contacts} | context)
    ).encode()


def measure_parse_cost(body):
    """Return the function call count and the peak memory in bytes of parsing `body`."""
    call_count, source = 0, Source(provider="whatsapp", secret=SECRET)

    def count_call(*_):
        nonlocal call_count
        call_count += 1

    tracemalloc.start()
    sys.setprofile(count_call)
    try:
        parse_request("s", source, Request(body, {}))
        return call_count, tracemalloc.get_traced_memory()[1]
    finally:
        sys.setprofile(None)
        tracemalloc.stop()


def test_parse_cost_is_linear_in_the_batch_size():
    small_call_count, small_peak = measure_parse_cost(build_batch(200))
    call_count, peak = measure_parse_cost(build_batch(2000))
    assert call_count < 11 * small_call_count
    assert peak < 15 * small_peak
    assert measure_parse_cost(build_batch(500, metadata={"padding": "x" * MIB}))[1] < 8 * MIB


def test_a_full_batch_is_stored_with_its_bytes_once_and_a_larger_one_is_rejected(providers):
    assert senders.post_event(providers, "whatsapp", build_batch(5001)).status_code == 413
    assert (
        senders.post_event(providers, "whatsapp", body := build_batch(5000)).json()["stored"]
        == 5000
    )
    assert providers.execute_sql("SELECT length(raw) FROM batches") == [{"length": len(body)}]
    [events] = providers.execute_sql(
        "SELECT count(raw) AS raw_count, sum(length(item)) AS size FROM events"
    )
    assert events["raw_count"] == 0
    assert events["size"] < 3 * len(body)


@pytest.fixture
def connect(stack):
    with ExitStack() as exit_stack:

        def open_connection(data=b""):
            address = ("127.0.0.1", stack.options["port"])
            connection = exit_stack.enter_context(
                socket.create_connection(address, TIMEOUT_SECONDS)
            )
            connection.sendall(data)
            return connection

        yield open_connection


def read_until_closed(connection):
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(65536):
            received += chunk
    return received


def is_disconnected(connection, probe_bytes):
    try:
        connection.sendall(probe_bytes)
    except ConnectionError:
        return True
    return False


def send_until_disconnected(connection, chunk):
    """Send `chunk` repeatedly, assert a disconnect within 64 MiB, and return the response."""
    with pytest.raises(ConnectionError):
        list(map(connection.sendall, [chunk] * (64 * MIB // len(chunk))))
    return read_until_closed(connection)


def test_an_oversized_request_is_rejected_without_being_read(receiver, connect):
    declared = connect(PARTIAL_HEAD + b"content-length: %d\r\n\r\n" % (5 * MIB + 1))
    assert read_until_closed(declared).startswith(b"HTTP/1.1 413")
    chunk = b"10000\r\n" + b"x" * 0x10000 + b"\r\n"
    for head in (PARTIAL_HEAD, PARTIAL_HEAD.replace(b"POST /hooks", b"PUT /api/v1/sources")):
        chunked = connect(head + b"transfer-encoding: chunked\r\n\r\n")
        assert send_until_disconnected(chunked, chunk).startswith(b"HTTP/1.1 413")
    assert send_until_disconnected(connect(PARTIAL_HEAD + b"x-long: "), b"x" * 65536).startswith(
        b"HTTP/1.1 431"
    )
    assert receiver.post_webhook(b" " * (5 * MIB - 2) + b"{}").status_code == 200


def test_slow_senders_time_out_while_others_are_served(stack, connect, monkeypatch):
    monkeypatch.setattr(http_protocol, "SWEEP_INTERVAL_SECONDS", 0.05)
    stack.configure()
    stack.start_receiver()
    idle, slow_head = connect(), connect(PARTIAL_HEAD)
    slow_body = connect(PARTIAL_HEAD + b"content-length: 9999\r\n\r\n{")
    second_head = connect(HEALTH_REQUEST)
    assert second_head.recv(65536).startswith(b"HTTP/1.1 200")
    second_head.sendall(PARTIAL_HEAD)
    assert stack.post_webhook(build_message()).status_code == 200

    with monkeypatch.context() as short_timeouts:
        for state in (WaitState.HEADERS, WaitState.BODY):
            short_timeouts.setitem(http_protocol.TIMEOUT_SECONDS, state, 0.2)
        wait_until(lambda: is_disconnected(slow_head, b"a: b\r\n"))
        assert read_until_closed(idle) == b""
        for connection in (slow_head, slow_body, second_head):
            assert b"HTTP/1.1 408" in read_until_closed(connection)
    assert stack.post_webhook(build_message()).status_code == 200
    [rejection] = wait_until(lambda: stack.get("sources/shop/rejections")["items"])
    assert rejection["cause"] == "incomplete"


def test_a_keep_alive_connection_is_reused_and_times_out_without_a_response(
    stack, connect, monkeypatch
):
    monkeypatch.setattr(http_protocol, "SWEEP_INTERVAL_SECONDS", 0.05)
    stack.start_receiver()
    persistent = connect(PARTIAL_HEAD + b"content-length: 2\r\n\r\n")
    # The source does not exist, so the response precedes the request body.
    wait_until(lambda: persistent.recv(65536).endswith(b"}"))
    persistent.sendall(b"{}")
    monkeypatch.setitem(http_protocol.TIMEOUT_SECONDS, WaitState.HEADERS, 0.2)
    # `persistent` has been idle for longer, but the headers timeout does not apply to it.
    assert b"HTTP/1.1 408" in read_until_closed(connect(HEALTH_REQUEST + PARTIAL_HEAD))

    monkeypatch.setitem(http_protocol.TIMEOUT_SECONDS, WaitState.KEEP_ALIVE, 0.5)
    persistent.sendall(HEALTH_REQUEST * 3)
    responses = read_until_closed(persistent)
    assert responses.count(b"HTTP/1.1 ") == responses.count(b"HTTP/1.1 200") == 3


def test_idle_connections_are_evicted_at_the_connection_limit(receiver, connect, monkeypatch):
    monkeypatch.setattr(http_protocol, "MAX_CONNECTIONS", 20)
    monkeypatch.setitem(http_protocol.TIMEOUT_SECONDS, WaitState.HEADERS, 10 * TIMEOUT_SECONDS)
    oldest, *_ = [connect(PARTIAL_HEAD) for _ in range(40)]
    assert read_until_closed(oldest) == b""
    new_connection = connect(b"GET /healthz HTTP/1.1\r\nhost: test\r\nconnection: close\r\n\r\n")
    assert read_until_closed(new_connection).startswith(b"HTTP/1.1 200")


def test_only_incomplete_bodies_count_against_the_buffer_limit(receiver, connect, monkeypatch):
    with monkeypatch.context() as no_budget:
        no_budget.setattr(body_buffer, "MAX_BUFFERED_BYTES", 0)
        head = PARTIAL_HEAD + b"content-length: 2\r\n\r\n"
        assert read_until_closed(connect(head + b"{")).startswith(b"HTTP/1.1 503")
        assert read_until_closed(
            connect(head.replace(b"host:", b"connection: close\r\nhost:") + b"{}")
        ).startswith(b"HTTP/1.1 401")
    monkeypatch.setattr(body_buffer, "MAX_BUFFERED_BYTES", MIB)
    assert [receiver.post_webhook(b" " * MIB).status_code for _ in range(3)] == [200] * 3


def test_a_client_that_does_not_read_its_responses_is_disconnected(stack, connect, monkeypatch):
    monkeypatch.setattr(http_protocol, "SWEEP_INTERVAL_SECONDS", 0.05)
    monkeypatch.setitem(http_protocol.TIMEOUT_SECONDS, WaitState.WRITE, 0.2)
    stack.configure()
    stack.start_receiver()
    stack.post_webhook(b" " * (5 * MIB)).raise_for_status()
    [event] = stack.list_items("events")
    request = f"GET /api/v1/events/{event['id']}/raw HTTP/1.1\r\nhost: test\r\n"
    stalled_reader = connect(f"{request}authorization: Bearer {ADMIN_TOKEN}\r\n\r\n".encode() * 8)
    wait_until(lambda: is_disconnected(stalled_reader, b"\r\n"))


@pytest.mark.parametrize("chunked", [False, True])
def test_a_request_with_an_upgrade_header_keeps_its_body(receiver, chunked):
    upgrade_headers = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AA",
    }
    for text in ("small", "large" * 100_000):
        body = json.dumps(build_message(text)).encode()
        headers = senders.build_signature_headers("standard", body, "") | upgrade_headers
        content = iter([body]) if chunked else body
        response = receiver.http.post("/hooks/shop", content=content, headers=headers)
        assert response.json() == {"stored": 1, "repeated": 0}


def test_a_malformed_request_with_an_upgrade_header_is_rejected(receiver, connect):
    no_host = b"POST /hooks/shop HTTP/1.1\r\nconnection: upgrade\r\nupgrade: h2c\r\n\r\n"
    assert read_until_closed(connect(no_host)).startswith(b"HTTP/1.1 400")
