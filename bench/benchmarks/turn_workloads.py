"""Turn throughput with many tools, a long history or a slow model."""

from functools import partial

from bench.agents import Fakes, start_wakeline
from bench.benchmarks.turns import measure_wakeline
from bench.compare import compare_candidates
from bench.environment import Environment, EnvironmentFactory
from bench.load import build_webhooks
from tests.harness.processes import get_peak_megabytes

HISTORY = 50
MODEL_SECONDS = 10


def measure_rate_with_history(
    conversations: int = 12, timed_count: int = 300, create_env: EnvironmentFactory = Environment
) -> float:
    warm_up_count = conversations * HISTORY
    with create_env() as env:
        fakes = Fakes(env)
        start_wakeline(
            env,
            fakes,
            build_webhooks(warm_up_count + timed_count, customers=conversations),
            HISTORY,
        )
        finish_times = fakes.wait_for_turns(warm_up_count + timed_count)["final_request"]
    return (timed_count - 1) / (finish_times[-1] - finish_times[warm_up_count])


def report_turns_in_flight(turns: int, create_env: EnvironmentFactory = Environment) -> None:
    """Print the rate and peak memory, from the second of each conversation's three turns."""
    with create_env() as env:
        fakes = Fakes(env, model_seconds=MODEL_SECONDS)
        worker = start_wakeline(env, fakes, build_webhooks(3 * turns, customers=turns))
        start_times = fakes.wait_for_turns(3 * turns)["first_request"]
        peak_megabytes = get_peak_megabytes(worker)
    cycle_seconds = (sum(start_times[2 * turns :]) - sum(start_times[turns : 2 * turns])) / turns
    efficiency = 2 * MODEL_SECONDS / cycle_seconds
    print(f"  {turns:>5} turns: {efficiency:.0%} of the ideal rate, in {peak_megabytes} MB")


def main(rounds: int) -> None:
    candidates = {
        "5 tools, no history": measure_wakeline,
        "100 tools": partial(measure_wakeline, 500, tools=100),
        f"{HISTORY} turns of history": measure_rate_with_history,
    }
    compare_candidates("Heavy turns (turns a second)", candidates, rounds)
    print(f"\nTurns in flight on one worker, with a {MODEL_SECONDS} s model")
    for turns in (300, 1000):
        report_turns_in_flight(turns)
