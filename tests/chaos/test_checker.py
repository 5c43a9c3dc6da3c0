from contextlib import nullcontext

import pytest

from tests.chaos.checker import Observations
from tests.chaos.external_services import ExternalServices
from tests.chaos.mutations import MUTATIONS, apply_mutation
from wakeline.models.turns import journal

EVENT_IDS = ["a/1", "a/2"]
DELIVERED = [("a/1", "x"), ("a/2", "y"), ("a/2", "y")]  # a duplicate with the same id is allowed
ROLLED_BACK = {"possibly_rolled_back": ["a/1"]}


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        ({}, {}),
        ({"replied": ["a/1"]}, {"never replied": ["a/2"]}),
        ({"replied": ["a/2", "a/1"]}, {"out of order": ["a/1"]}),
        ({"refunded": [*EVENT_IDS, "a/1"]}, {"refunded twice": ["a/1"]}),
        ({"refunded": [*EVENT_IDS, "b/1"]}, {"refunded though never sent": ["b/1"]}),
        ({"delivered": [*DELIVERED, ("a/1", "z")]}, {"delivered twice": ["a/1"]}),
        ({"delivered": [*DELIVERED, ("a/1", "z")], **ROLLED_BACK}, {}),
        ({"delivered": [*DELIVERED, ("a/2", "z")], **ROLLED_BACK}, {"delivered twice": ["a/2"]}),
        (
            {"delivered": [*DELIVERED, ("a/1", "z"), ("a/1", "w")], **ROLLED_BACK},
            {"delivered twice": ["a/1"]},
        ),
        ({"delivered": DELIVERED[1:], **ROLLED_BACK}, {"never delivered": ["a/1"]}),
        ({"replied": ["a/1", *EVENT_IDS], **ROLLED_BACK}, {"replied twice": ["a/1"]}),
        ({"refunded": ["a/1", *EVENT_IDS], **ROLLED_BACK}, {"refunded twice": ["a/1"]}),
    ],
)
def test_the_checker_reports_each_violation(observed, expected):
    valid = {"replied": EVENT_IDS, "refunded": EVENT_IDS, "delivered": DELIVERED}
    assert Observations(set(EVENT_IDS), **valid | observed).find_violations() == expected


def test_only_new_effects_count_as_progress():
    ids = [f"a/{number}" for number in range(400)]
    earlier = Observations(set(ids[:200]), ids[:100], ids[:100])
    later = Observations(set(ids), ids[:200], ids[:199])
    assert later.find_stalled_effects(earlier) == ["refunded", "delivered"]


@pytest.mark.parametrize("name", MUTATIONS)
def test_every_mutated_attribute_exists(name):
    apply_mutation(name).close()


def test_a_mutation_of_a_renamed_attribute_raises(monkeypatch):
    monkeypatch.delattr(journal, "save_intent")
    with pytest.raises(AttributeError, match="save_intent"):
        apply_mutation("intent")


@pytest.mark.parametrize("mutation", [None, *MUTATIONS])
def test_without_faults_an_event_gets_one_reply_and_one_refund(stack, model, tools, mutation):
    services = ExternalServices(1, model, tools)
    with apply_mutation(mutation) if mutation else nullcontext():
        stack.start()
        stack.send_message("c1/0", id="c1/0")
        stack.wait_for_turn()
    observations = services.get_observations()
    assert (observations.replied, observations.refunded) == (["c1/0"], ["c1/0"])
