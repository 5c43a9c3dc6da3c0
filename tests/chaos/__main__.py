import argparse
import io
import os
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path

from psycopg.conninfo import conninfo_to_dict

from tests.chaos.external_services import ExternalServices
from tests.chaos.faults import TOOL_TIMEOUT_SECONDS, Fleet
from tests.chaos.hanging_tools import HangingToolServer
from tests.chaos.mutations import MUTATIONS, apply_mutation
from tests.chaos.pooler import run_pgbouncer
from tests.chaos.restore import RestoreProcedure
from tests.chaos.simulated_operator import Operator
from tests.harness import event_loop
from tests.harness.model import ModelServer
from tests.harness.servers import Servers
from tests.harness.stack import SECRET, Stack

EVENTS_PER_SECOND = 400
MIN_SEND_SECONDS = 90  # so that events arrive during every fault, and throughout the Redis outage
STUCK_TIMEOUT_SECONDS = 120  # exceeds the maximum backoff


def run_seed(seed, options, cleanup):
    """Run a fleet under the faults of `seed`, and return the affected items by violation name."""
    cleanup.callback((servers := Servers()).close)
    models, tools = ModelServer().start(), HangingToolServer().start()
    os.environ.update(models.get_environment(), NO_PROXY="127.0.0.1")
    directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
    stack = Stack(servers, models.create_model(), tools, directory)
    services = ExternalServices(seed, stack.model, tools).start()
    for server in (models, tools, services):
        cleanup.callback(server.stop)
    database_name = conninfo_to_dict(stack.options["database_url"])["dbname"]
    restore = RestoreProcedure(stack, services, database_name)
    if options.pgbouncer:
        pooled_url = cleanup.enter_context(run_pgbouncer(stack.options["database_url"]))
        stack.options["database_url"] = pooled_url
    cleanup.callback(stack.close)
    audit = {"url": services.url, "secret": SECRET, "source": "shop", "retry": ["1s"] * 20}
    stack.configure(
        server={"timeout": f"{TOOL_TIMEOUT_SECONDS}s"},
        agent={"history": 2, "turn_limits": "10000/1m"},
        trigger={"batch": 10},
        destinations={"audit": audit},
    )

    refund_gate = services.block_refund_responses() if options.crash_after_refund else None
    prepare_worker = partial(apply_mutation, options.without) if options.without else None
    operator = Operator(tools, services.counts)
    fleet = Fleet(stack, services, operator, restore, seed, prepare_worker)
    cleanup.callback(fleet.redis_outage.cancel)
    operator_task = event_loop.start_coroutine(operator.settle_calls(fleet.urls[0]))
    cleanup.callback(operator_task.cancel)
    seconds = max(options.events / EVENTS_PER_SECOND, MIN_SEND_SECONDS)
    senders = event_loop.start_coroutine(
        services.senders.send_events(fleet.urls, options.events, seconds)
    )
    cleanup.callback(senders.cancel)
    if not refund_gate:
        fleet.inject_faults(should_stop=lambda: services.senders.is_schedule_over)
    event_loop.run_coroutine(services.senders.send_last_events())
    if refund_gate:
        fleet.crash_workers_at(refund_gate)
    senders.result()

    wait_until_finished_or_stuck(stack, services, restore)
    assert not operator_task.done(), operator_task.exception()
    observations = services.get_observations()
    counts = {
        "events": len(observations.acknowledged),
        "turns": stack.execute_sql("SELECT count(*) FROM turns")[0]["count"],
        "faults": fleet.fault_counts.total(),
    }
    print(f"seed {seed}: {format_counts(counts | services.counts)}", file=sys.stderr)
    violations = observations.find_violations() | {
        "stuck": list_unfinished_rows(stack, restore),
        "exited": fleet.list_exited_processes(),
    }
    if fleet.redis_outage.observations:
        first, last = fleet.redis_outage.observations
        counts = {"acknowledged": len(last.acknowledged - first.acknowledged)}
        progress = format_counts(counts | last.count_effects_since(first))
        print(f"seed {seed} without Redis: {progress}", file=sys.stderr)
        violations["stalled without Redis"] = last.find_stalled_effects(first)
    return {name: items for name, items in violations.items() if items}


def format_counts(counts):
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def wait_until_finished_or_stuck(stack, services, restore):
    """Wait until no work remains, or until none progresses for `STUCK_TIMEOUT_SECONDS`."""
    previous, changed_at = None, 0
    while True:
        missing_effects = services.get_observations().find_missing_effects()
        remaining = missing_effects, list_unfinished_rows(stack, restore)
        if remaining != previous:
            previous, changed_at = remaining, time.monotonic()
        if not any(remaining) or time.monotonic() - changed_at > STUCK_TIMEOUT_SECONDS:
            return
        time.sleep(1)


def list_unfinished_rows(stack, restore):
    return stack.execute_sql(
        """
        SELECT id, state, reason FROM turns WHERE state <> 'completed'
            AND NOT (state = 'cancelled' AND id = ANY(%(cancelled_ids)s::uuid[]))
        UNION ALL SELECT id, state, NULL FROM deliveries WHERE state <> 'delivered'
        UNION ALL SELECT id, state, reason FROM events WHERE position IS NULL ORDER BY id
        """,
        cancelled_ids=list(restore.cancelled_turn_ids),
    )


def main():
    parser = argparse.ArgumentParser(prog="chaos")
    parser.add_argument("seeds", nargs="*", type=int, default=range(1, 11), metavar="SEED")
    parser.add_argument("--events", type=int, default=20_000)
    parser.add_argument("--pgbouncer", action="store_true", help="connect through PgBouncer")
    parser.add_argument(
        "--without", choices=MUTATIONS, help="disable a safety mechanism, to cause a violation"
    )
    parser.add_argument(
        "--crash-after-refund",
        action="store_true",
        help="inject only one fault: kill the workers between a refund's effect and its response",
    )
    options = parser.parse_args()
    if options.without:
        # A missing attribute must raise here. In a worker it would only be logged.
        apply_mutation(options.without).close()
    for seed in options.seeds:
        with redirect_stdout(logs := io.StringIO()), ExitStack() as cleanup:
            violations = run_seed(seed, options, cleanup)
        for line in logs.getvalue().splitlines():
            if '"level": "error"' in line:
                print(line)
        if violations:
            sys.exit("\n".join(f"{len(ids)} {name}: {ids[:5]}" for name, ids in violations.items()))
    print("Nothing was lost, duplicated, reordered or stuck.")


if __name__ == "__main__":
    main()
