"""Catch-up throughput on the log of a fake BotoZap server with no rate limit."""

import subprocess
import time
from collections.abc import Callable
from functools import partial

import psycopg

from bench.compare import compare_candidates
from bench.environment import Environment
from tests.feeds.fake_botozap import BotoZap, payload
from tests.harness.event_loop import wait_until
from tests.harness.stack import SECRET

BACKLOG = 100_000
WARM_UP_FRACTION = 0.1  # of the events, which are not timed
CURSOR_QUERY = "SELECT convert_from(cursor, 'UTF8')::int FROM feeds"

# Returns the process, and the table in which it stores events.
StartConsumer = Callable[[Environment, str], tuple[subprocess.Popen[bytes], str]]


def start_wakeline(env: Environment, url: str) -> tuple[subprocess.Popen[bytes], str]:
    """Start a worker that both stores and routes the events."""
    return env.start_command("worker"), "events"


def start_wakeline_without_routing(
    env: Environment, url: str
) -> tuple[subprocess.Popen[bytes], str]:
    """Lock the log, so that the worker routes nothing, like the baselines."""
    lock_holder = env.cleanup.enter_context(psycopg.connect(env.options["database_url"]))
    lock_holder.execute("SELECT FROM log FOR UPDATE")
    worker = env.start_command("worker", WAKELINE_LOG_LEVEL="error")
    return worker, "events"


def start_baseline(
    env: Environment, url: str, *, commit_each: str
) -> tuple[subprocess.Popen[bytes], str]:
    env.execute_sql("CREATE TABLE plain_events (id text PRIMARY KEY, body text)")
    consumer = env.start_module("bench.baselines.feed_consumer", url, SECRET, commit_each)
    return consumer, "plain_events"


def read_rss_megabytes(pid: int) -> float:
    return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(pid)])) / 1024


def measure_catch_up_rate(
    start: StartConsumer, count: int, memory_samples: list[str] | None = None
) -> float:
    zap = BotoZap(requests_per_minute=10**9).start()
    for n in range(count):
        zap.record(payload(id=f"wamid.{n}", text={"body": "oi " * 100}))
    server = {"url": f"{zap.url}/mcp", "token": SECRET, "rate": "1000/1s"}
    source = {"provider": "botozap", "server": "zap", "follow": True}
    with Environment() as env:
        env.apply_config({"sources": {"zap": source}, "servers": {"zap": server}})
        env.execute_sql("UPDATE feeds SET cursor = '0'")
        process, table = start(env, f"{zap.url}/mcp")

        def wait_for_progress(fraction: float) -> tuple[int, float]:
            position = wait_until(
                lambda: (
                    time.sleep(0.1)
                    or ((cursor := env.execute_sql(CURSOR_QUERY)) >= count * fraction and cursor)
                ),
                timeout_seconds=120,
            )
            if memory_samples is not None:
                memory_samples.append(f"{read_rss_megabytes(process.pid):.0f} MB at {position:,}")
            return position, time.monotonic()

        first, started_at = wait_for_progress(WARM_UP_FRACTION)
        wait_for_progress(0.5)  # for its memory sample
        last, ended_at = wait_for_progress(1)
        assert env.execute_sql(f"SELECT count(*) FROM {table}") == count
    zap.stop()
    return (last - first) / (ended_at - started_at)


def main(rounds: int) -> None:
    memory_samples: list[str] = []
    compare_candidates(
        f"Catch-up, a backlog of {BACKLOG:,} (events a second)",
        {
            "Wakeline": partial(measure_catch_up_rate, start_wakeline_without_routing, BACKLOG),
            "Wakeline, routing them too": partial(
                measure_catch_up_rate, start_wakeline, BACKLOG, memory_samples
            ),
            "plain consumer, commit per event": partial(
                measure_catch_up_rate, partial(start_baseline, commit_each="event"), BACKLOG // 5
            ),
            "plain consumer, commit per page": partial(
                measure_catch_up_rate, partial(start_baseline, commit_each="page"), BACKLOG
            ),
        },
        rounds,
    )
    print(f"  Wakeline worker RSS: {', '.join(memory_samples[-3:])}")
