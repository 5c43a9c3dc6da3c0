"""Events, results and responses stay within the worker's memory limits."""

import asyncio
import base64
import gzip
import sys

import httpx2
import pytest
from aiohttp import web

from tests.harness import event_loop
from tests.harness.event_loop import Gate, HttpServer, wait_until
from tests.harness.model import CURRENT_MODELS, build_call
from tests.harness.processes import get_peak_megabytes
from tests.isolation.helpers import (
    build_quiet_sections,
    count_rows,
    insert_events,
    post_quiet_message,
    wait_until_stable,
)
from wakeline.worker import response_limits
from wakeline.worker.response_limits import ResponseLimiter

MIB = 2**20

ENDLESS_STDIO_SERVER = """
import json, sys
for line in sys.stdin:
    message = json.loads(line)
    while message["method"] == "tools/call":
        sys.stdout.write("x" * 65536)
    server = {"name": "crm", "version": "1"}
    result = {
        "initialize": {"protocolVersion": "2025-06-18", "capabilities": {}, "serverInfo": server},
        "tools/list": {"tools": [{"name": "refund", "inputSchema": {"type": "object"}}]},
    }.get(message["method"])
    if "id" in message:
        fields = {"result": result} if result else {"error": {"code": -32601, "message": "No."}}
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **fields}), flush=True)
"""


@pytest.fixture
def small_message_limit(monkeypatch):
    monkeypatch.setattr(response_limits, "MAX_MESSAGE_BYTES", MIB)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_events_wait_in_the_database_and_not_in_the_worker(stack, models, model):
    gate = Gate()
    model.respond = lambda request: gate.block() or "Done."
    stack.configure(**build_quiet_sections("other", models.create_model()))
    stack.start_receiver()
    insert_events(stack, 40, conversation="'c' || n / 4", data={"blob": "x" * 4_600_000})
    worker = stack.spawn("worker", max_turn_memory_mb=100)

    wait_until(lambda: not count_rows(stack, "events", "position IS NULL"))
    assert wait_until_stable(lambda: len(model.requests)) <= 5
    post_quiet_message(stack)
    stack.wait_for_turn(source="quiet")
    gate.open()
    wait_until(lambda: not count_rows(stack, "turns", "state <> 'completed'"))
    assert max(turn["event_count"] for turn in stack.list_items("turns")) == 2
    assert get_peak_megabytes(worker) < 450  # the events alone are 370 MB, once they are parsed


def test_turns_that_outgrow_the_limit_resume_later_and_repeat_nothing(stack, model, tools):
    image = {"type": "image", "mimeType": "image/png"}
    image["data"] = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(MIB)).decode()
    tools.after["lookup"] = lambda call: {"content": [image]}
    model.set_replies(build_call("crm.lookup", customer="c1"))
    stack.configure()
    stack.start_receiver()
    insert_events(stack, 6)
    stack.start_worker(max_turn_memory_mb=16)

    turns = stack.wait_for_items("turns", 6, state="completed")
    assert max(turn["attempt"] for turn in turns) > 1
    assert (len(tools.calls), len(model.requests)) == (6, 12)


@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
def test_an_endless_tool_response_is_cut_off(
    stack, model, tools, content_type, small_message_limit
):
    handle = tools.handle

    async def respond_endlessly(request):
        if request.method != "POST" or (await request.json())["method"] != "tools/call":
            return await handle(request)
        await (response := web.StreamResponse(headers={"content-type": content_type})).prepare(
            request
        )
        while True:
            await response.write(b"data: " + b"x" * 65536)

    tools.handle = respond_endlessly
    model.set_replies(build_call("crm.refund", customer="c1", amount="5"))
    stack.start()
    stack.send_message()
    assert "timeout" not in stack.wait_for_turn("uncertain")["reason"]


def test_an_endless_stdio_line_is_cut_off(stack, model, small_message_limit):
    model.set_replies(build_call("crm.refund"))
    server = {"url": None, "command": [sys.executable, "-c", ENDLESS_STDIO_SERVER]}
    stack.start(server=server)
    stack.send_message()
    assert "timeout" not in stack.wait_for_turn("uncertain")["reason"]


@pytest.mark.parametrize("name", CURRENT_MODELS.values())
def test_an_oversized_model_reply_is_an_outage(stack, models, name, small_message_limit):
    model = models.create_model(name)
    model.respond = lambda request: "x" * 2 * MIB if len(model.requests) == 1 else "Done."
    stack.start(agent={"model": model.name})
    stack.send_message()
    turn = stack.wait_for_turn()
    assert (turn["output"], turn["attempt"]) == ("Done.", 2)


class BodyServer(HttpServer):
    async def handle(self, request):
        if request.path == "/compressed":
            body = gzip.compress(bytes(8 * MIB))
            return web.Response(body=body, headers={"content-encoding": "gzip"})
        if request.path == "/events":
            return web.Response(body=b"data: 1\n\n" * MIB, content_type="text/event-stream")
        return web.Response(body=bytes(MIB))


@pytest.fixture
def body_server():
    server = BodyServer().start()
    yield server
    server.stop()


def test_the_limit_counts_decompressed_messages_and_only_in_scope(body_server, small_message_limit):
    async def check_limits():
        async with httpx2.AsyncClient(base_url=body_server.url) as http:
            assert len((await http.get("/compressed")).content) == 8 * MIB
            with ResponseLimiter().limit_responses():
                assert len((await http.get("/events")).content) == 9 * MIB
                with pytest.raises(httpx2.StreamError, match="exceeded the limit"):
                    await http.get("/compressed")
                # More large responses than slots, after one that failed.
                responses = await asyncio.gather(*(http.get("/large") for _ in range(6)))
                assert [len(response.content) for response in responses] == [MIB] * 6

    event_loop.run_coroutine(check_limits())
