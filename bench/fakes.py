"""A low-overhead fake model and MCP server that record each request's arrival time."""

import argparse
import asyncio
import json
import re
import time
from typing import Any

import uvloop
from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("port", type=int)
parser.add_argument("--tools", type=int, default=5)
parser.add_argument("--model-seconds", type=float, default=0)
options = parser.parse_args()

FIELDS = {name: {"type": "string", "description": f"The {name}."} for name in "abcde"}
TOOLS = [
    {
        "name": f"tool{n}",
        "description": "Does one of the things that a shop's agent does.",
        "inputSchema": {"type": "object", "properties": FIELDS | {"text": {"type": "string"}}},
    }
    for n in range(options.tools)
]
timestamps: dict[str, list[float]] = {"first_request": [], "tool_call": [], "final_request": []}
probe_times: dict[str, float] = {}  # of the first request for each customer `probe-N`


def build_completion(message: dict[str, Any], finish_reason: str) -> bytes:
    choice = {
        "index": 0,
        "message": {"role": "assistant", **message},
        "finish_reason": finish_reason,
    }
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    metadata = {"id": "1", "object": "chat.completion", "created": 1, "model": "instant"}
    return json.dumps(metadata | {"choices": [choice], "usage": usage}).encode()


FUNCTION = {"name": "crm_tool0", "arguments": '{"text": "On its way."}'}
TOOL_CALL_REPLY = build_completion(
    {"tool_calls": [{"id": "1", "type": "function", "function": FUNCTION}]}, "tool_calls"
)
FINAL_REPLY = build_completion({"content": "Answered."}, "stop")


async def handle_model_request(request: web.Request) -> web.Response:
    body = await request.read()
    if b'"model":"hung"' in body:
        await asyncio.Future()
    if probe := re.search(rb"probe-(\d+)", body):
        probe_times.setdefault(probe[1].decode(), time.monotonic())
    is_first = body.rfind(b'"role":"user"') > body.rfind(b'"role":"tool"')
    timestamps["first_request" if is_first else "final_request"].append(time.monotonic())
    await asyncio.sleep(options.model_seconds)
    return web.Response(
        body=TOOL_CALL_REPLY if is_first else FINAL_REPLY, content_type="application/json"
    )


async def handle_mcp_request(request: web.Request) -> web.Response:
    message = await request.json()
    if "id" not in message:
        return web.Response(status=202)
    if message["method"] == "tools/call":
        timestamps["tool_call"].append(time.monotonic())
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "crm", "version": "1"},
        },
        "tools/list": {"tools": TOOLS},
        "tools/call": {"content": [{"type": "text", "text": "Sent."}]},
    }.get(message["method"])
    payload = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown."}}
    return web.json_response({"jsonrpc": "2.0", "id": message["id"], **payload})


async def get_timestamps(request: web.Request) -> web.Response:
    return web.json_response(timestamps)


async def get_probe_times(request: web.Request) -> web.Response:
    return web.json_response(probe_times)


app = web.Application(client_max_size=2**26)
app.add_routes(
    [
        web.post("/chat/completions", handle_model_request),
        web.post("/mcp", handle_mcp_request),
        web.get("/times", get_timestamps),
        web.get("/probes", get_probe_times),
    ]
)
web.run_app(
    app,
    host="127.0.0.1",
    port=options.port,
    print=None,
    loop=uvloop.new_event_loop(),
    backlog=2048,
    handler_cancellation=True,  # a worker is killed in the middle of its requests
)
