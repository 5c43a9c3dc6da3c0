"""A quiet source's time from webhook to first model request, while others overload the worker."""

import random
import subprocess
import time
from statistics import median, quantiles

from bench.agents import Fakes, start_dbos
from bench.compare import compare_candidates
from bench.environment import SHOP_SOURCE, Environment
from bench.load import build_webhooks, post_requests
from tests.harness.event_loop import wait_until_listening
from tests.harness.processes import get_peak_megabytes

BACKLOG_TURNS, BACKLOG_CONVERSATIONS = 20_000, 1000
PROBE_COUNT = 60
PROBE_TIMEOUT_SECONDS = 60  # after the last probe. One with no request by then counts as its wait.


def build_backlog() -> list[bytes]:
    return build_webhooks(BACKLOG_TURNS, customers=BACKLOG_CONVERSATIONS)


def build_other_noise() -> list[bytes]:
    items = [{"sku": f"s{n}"} for n in range(200)]
    return [
        *build_webhooks(1100, customers=1100, source="hung"),
        *build_webhooks(100, size=4 * 2**20, source="large"),
        *build_webhooks(500, source="filtered", extra_data={"items": items}),
    ]


def start_wakeline(env: Environment, fakes: Fakes, noise: list[bytes]) -> subprocess.Popen[bytes]:
    """`quiet` shares its agent with the backlog. The hung model also gets the large events."""
    agent = {"model": "openai-chat:instant", "allow": fakes.tools, "history": 0}
    agents_by_source = {"shop": "support", "quiet": "support", "hung": "hung", "large": "large"}
    where = "body.data.items[?sku == 's1']"
    slow_filter = {"source": "filtered", "agent": "support", "action": "note", "where": where}
    env.apply_config(
        {
            "sources": dict.fromkeys([*agents_by_source, "filtered"], SHOP_SOURCE),
            "servers": {"crm": {"url": fakes.variables["TOOLS_URL"]}},
            "agents": {"support": agent}
            | dict.fromkeys(("hung", "large"), agent | {"model": "openai-chat:hung"}),
            "triggers": {f"filter{n}": slow_filter for n in range(30)}
            | {
                source: {"source": source, "agent": name, "batch": 1}
                for source, name in agents_by_source.items()
            },
        }
    )
    env.start_command("receiver")
    wait_until_listening(env.port)
    post_requests(env.port, noise, 16)
    return env.start_command("worker", **fakes.variables)


def measure_p95_ms(env: Environment, fakes: Fakes, source: str) -> float:
    """Probe from the worker's first model request on, while the noise is still being routed."""
    while not fakes.get_times()["first_request"]:
        time.sleep(0.1)
    sent_times = {}
    for n in range(PROBE_COUNT):
        time.sleep(random.random())
        request = build_webhooks(1, source=source, extra_data={"customer": f"probe-{n}"})
        sent_times[str(n)] = time.monotonic()
        post_requests(env.port, request, 1)
    deadline = time.monotonic() + PROBE_TIMEOUT_SECONDS
    while len(arrivals := fakes.get_probe_times()) < PROBE_COUNT and time.monotonic() < deadline:
        time.sleep(0.5)
    latencies = [1000 * (arrivals.get(n, deadline) - sent_at) for n, sent_at in sent_times.items()]
    print(f"  median {median(latencies):,.0f} ms; {PROBE_COUNT - len(arrivals)} probes timed out")
    return quantiles(latencies, n=20, method="inclusive")[-1]


def measure_wakeline(noise: list[bytes]) -> float:
    with Environment() as env:
        worker = start_wakeline(env, fakes := Fakes(env), noise)
        p95_ms = measure_p95_ms(env, fakes, "quiet")
        print(f"  Wakeline's worker peaked at {get_peak_megabytes(worker)} MB")
        return p95_ms


def measure_dbos() -> float:
    with Environment() as env:
        start_dbos(env, fakes := Fakes(env), build_backlog())
        return measure_p95_ms(env, fakes, "shop")


def main(rounds: int) -> None:
    candidates = {
        "Wakeline, beside the backlog": lambda: measure_wakeline(build_backlog()),
        "Wakeline, beside all four": lambda: measure_wakeline(
            build_backlog() + build_other_noise()
        ),
        "DBOS, beside the backlog": measure_dbos,
    }
    title = "A quiet source: webhook to first model request (p95 ms)"
    compare_candidates(title, candidates, rounds, lower_is_better=True)
