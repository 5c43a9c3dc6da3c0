"""A tool server that can hang, and that shows which calls it has not finished."""

import asyncio
import time

from tests.harness.tools import ToolServer


class HangingToolServer(ToolServer):
    """A call that arrives during a hang executes afterwards, even if its caller has timed out."""

    def __init__(self):
        super().__init__()
        self.hung_until = 0  # a `time.monotonic()`
        self.pending_arguments = []  # of the calls that were received, and may yet take effect

    async def handle(self, request):
        message = await request.json() if request.method == "POST" else {}
        is_call = message.get("method") == "tools/call"
        if is_call:
            self.pending_arguments.append(message["params"]["arguments"])
        try:
            await asyncio.sleep(max(self.hung_until - time.monotonic(), 0))
            return await super().handle(request)
        finally:
            if is_call:
                self.pending_arguments.remove(message["params"]["arguments"])
