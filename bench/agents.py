"""The same agent on Wakeline and on DBOS: two model requests and one MCP call for each event."""

import subprocess
import time
from collections.abc import Sequence

import httpx2

from bench.environment import SHOP_SOURCE, Environment
from bench.load import post_requests
from tests.harness.event_loop import reserve_port, wait_until_listening


class Fakes:
    def __init__(self, env: Environment, tools: int = 5, model_seconds: float = 0) -> None:
        port = reserve_port()
        env.start_module("bench.fakes", port, "--tools", tools, "--model-seconds", model_seconds)
        wait_until_listening(port)
        self._http = httpx2.Client(base_url=(url := f"http://127.0.0.1:{port}"), trust_env=False)
        self.tools = [f"crm.tool{n}" for n in range(tools)]
        self.variables = {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "-", "TOOLS_URL": f"{url}/mcp"}

    def get_times(self) -> dict[str, list[float]]:
        return self._http.get("/times").json()

    def get_probe_times(self) -> dict[str, float]:
        return self._http.get("/probes").json()

    def wait_for_turns(self, turns: int, poll_seconds: float = 0.5) -> dict[str, list[float]]:
        """Wait for `turns` final model requests, and return the arrival times by request kind."""
        deadline = time.monotonic() + 600
        while len((times := self.get_times())["final_request"]) < turns:
            assert time.monotonic() < deadline, f"only {len(times['final_request'])} turns ended"
            time.sleep(poll_seconds)
        assert len(times["tool_call"]) >= turns, "a turn did not call its tool"
        return times


def start_wakeline(
    env: Environment, fakes: Fakes, backlog: Sequence[bytes] = (), history: int = 0
) -> subprocess.Popen[bytes]:
    """Store `backlog`, start a worker and return it. `history` is 0 by default, as in DBOS."""
    agent = {"model": "openai-chat:instant", "allow": fakes.tools, "history": history}
    env.apply_config(
        {
            "sources": {"shop": SHOP_SOURCE},
            "servers": {"crm": {"url": fakes.variables["TOOLS_URL"]}},
            "agents": {"support": agent | {"turn_limits": "10000/1m"}},
            "triggers": {"inbound": {"source": "shop", "agent": "support", "batch": 1}},
        }
    )
    env.start_command("receiver")
    wait_until_listening(env.port)
    post_requests(env.port, backlog, 16)
    return env.start_command("worker", **fakes.variables)


def start_dbos(
    env: Environment, fakes: Fakes, backlog: Sequence[bytes] = (), polling_seconds: float = 1
) -> None:
    if backlog:
        receiver = env.start_module("bench.baselines.dbos_app", "--polling", polling_seconds)
        wait_until_listening(env.port)
        post_requests(env.port, backlog, 16)
        receiver.kill()
        receiver.wait()
    env.start_module(
        "bench.baselines.dbos_app", "--agent", "--polling", polling_seconds, **fakes.variables
    )
    wait_until_listening(env.port)
