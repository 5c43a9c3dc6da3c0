"""A fake MCP server over Streamable HTTP that records its effects, with scripted failures."""

import asyncio
import uuid
from dataclasses import dataclass

from aiohttp import web

from tests.harness.event_loop import HttpServer
from tests.harness.model import Status

DISCONNECT = object()  # a hook result that closes the connection without a response


@dataclass
class ToolError:
    text: str
    structured: dict | None = None


@dataclass
class RpcError:
    code: int
    message: str = "It broke."


@dataclass
class Call:
    tool: str
    arguments: dict


def build_tool(name, *arguments, schema=None, **hints):
    properties = {argument: {"type": "string"} for argument in arguments} | (schema or {})
    return {
        "name": name,
        "inputSchema": {"type": "object", "properties": properties, "required": list(properties)},
        "annotations": hints,
    }


class ToolServer(HttpServer):
    """`before[name]` and `after[name]` run around a call's effect, in a thread.

    A hook's result, unless None, is the response. A result from `before` prevents the effect.
    """

    def __init__(self):
        super().__init__()
        self.tools = [
            build_tool("lookup", "customer", readOnlyHint=True),
            build_tool("send", "to", "text", "idempotency_key"),
            build_tool("tag", "label", idempotentHint=True),
            build_tool("refund", "customer", "amount"),
        ]
        self.before, self.after = {}, {}
        self.calls = []  # every call received
        self.effects = []  # the executed calls, excluding duplicate idempotency keys
        self.sessions = set()
        self._keys = set()

    def list_calls(self, name):
        return [call.arguments for call in self.calls if call.tool == name]

    def list_effects(self, name):
        return [call.arguments for call in self.effects if call.tool == name]

    async def handle(self, request):
        if request.method != "POST":
            return web.Response(status=405)
        message = await request.json()
        method, params = message["method"], message.get("params", {})
        if method == "initialize":
            self.sessions.add(session := uuid.uuid4().hex)
            result = {
                "protocolVersion": "2025-06-18",
                "capabilities": {"tools": {}},
                "serverInfo": {"name": "crm", "version": "1"},
            }
            return _build_rpc_response(message, {"mcp-session-id": session}, result=result)
        if (session := request.headers.get("mcp-session-id")) not in self.sessions:
            return web.Response(status=404 if session else 400)
        if "id" not in message:
            return web.Response(status=202)
        if method == "tools/list":
            return _build_rpc_response(message, result={"tools": self.tools})
        response = await asyncio.to_thread(
            self._execute_call, Call(params["name"], params["arguments"])
        )
        if response is DISCONNECT:
            if request.transport:  # else the caller was killed first
                request.transport.abort()
            return web.Response()
        if isinstance(response, Status):
            return response.to_response()
        if isinstance(response, RpcError):
            return _build_rpc_response(
                message, error={"code": response.code, "message": response.message}
            )
        if isinstance(response, dict):  # a whole CallToolResult
            return _build_rpc_response(message, result=response)
        result = {"content": [{"type": "text", "text": getattr(response, "text", response)}]}
        if isinstance(response, ToolError):
            result |= {"isError": True, "structuredContent": response.structured}
        return _build_rpc_response(
            message, result={k: v for k, v in result.items() if v is not None}
        )

    def _execute_call(self, call):
        self.calls.append(call)
        if early_response := self.before.get(call.tool, _skip_hook)(call):
            return early_response
        key = call.arguments.get("idempotency_key") or uuid.uuid4()
        if key not in self._keys:
            self._keys.add(key)
            self.effects.append(call)
        return self.after.get(call.tool, _skip_hook)(call) or f"{call.tool} is done"


def respond_in_sequence(*responses):
    """Return a hook that returns each of `responses` once, and then None."""
    remaining = list(responses)
    return lambda call: remaining.pop(0) if remaining else None


def _skip_hook(call):
    return None


def _build_rpc_response(request, headers=None, **fields):
    return web.json_response({"jsonrpc": "2.0", "id": request["id"], **fields}, headers=headers)
