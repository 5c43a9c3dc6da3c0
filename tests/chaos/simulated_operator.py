"""An operator who settles uncertain calls and approvals from the tool server's records."""

import asyncio
from contextlib import suppress

import aiohttp

from tests.harness.stack import ADMIN_TOKEN


class Operator:
    def __init__(self, tools, counts):
        self.is_process_frozen = False
        self._tools, self._counts = tools, counts

    async def settle_calls(self, url):
        """Resolve uncertain turns and decide approvals, until cancelled."""
        headers = {"authorization": f"Bearer {ADMIN_TOKEN}"}
        async with aiohttp.ClientSession(f"{url}/api/v1/", headers=headers) as http:
            while True:
                await asyncio.sleep(0.5)
                with suppress(aiohttp.ClientError):
                    await self._resolve_uncertain_turns(http)
                    await self._decide_approvals(http)

    async def _resolve_uncertain_turns(self, http):
        summaries = (await _get_json(http, "turns?state=uncertain"))["items"]
        turns = [await _get_json(http, f"turns/{turn['id']}") for turn in summaries]
        # A frozen worker may still send a call, which the records cannot show yet.
        if self.is_process_frozen:
            return
        await asyncio.sleep(0.5)
        for turn in turns:
            if turn["state"] != "uncertain" or self._is_pending(step := turn["steps"][-1]):
                continue
            body = {"happened": self._has_happened(step)}
            async with http.post(f"turns/{turn['id']}/resolve", json=body) as response:
                self._counts["uncertain calls resolved"] += response.ok

    async def _decide_approvals(self, http):
        for approval in (await _get_json(http, "approvals"))["items"]:
            assert approval["earlier_error"], f"no tool error explains the approval {approval}"
            verb, outcome = (
                ("deny", "denied") if self._has_happened(approval) else ("approve", "approved")
            )
            async with http.post(f"approvals/{approval['id']}/{verb}") as response:
                self._counts[f"calls {outcome}"] += response.ok

    def _is_pending(self, call):
        return _contains_call(self._tools.pending_arguments, call)

    def _has_happened(self, call):
        return _contains_call(self._tools.list_effects(call["tool"].removeprefix("crm.")), call)


def _contains_call(records, call):
    return any(call["arguments"].items() <= arguments.items() for arguments in records)


async def _get_json(http, path):
    async with http.get(path, raise_for_status=True) as response:
        return await response.json()
