"""A row that this version or this worker cannot read affects only its own entry."""

import json

import pytest
from cryptography.fernet import Fernet

from tests.harness.event_loop import wait_until
from tests.harness.model import build_call
from tests.harness.stack import build_message
from tests.isolation.helpers import (
    build_quiet_sections,
    count_rows,
    insert_events,
    list_doctor_failures,
    post_quiet_message,
    wait_for_problem,
)


def rewrite_entry(stack, kind, name, fields):
    """Add `fields` to a stored entry. If they are None, encrypt it with an unknown key."""
    fernet, entry = Fernet(stack.options["secret_key"]), {"kind": kind, "name": name}
    condition = "kind = %(kind)s AND name = %(name)s"
    [row] = stack.execute_sql(f"SELECT sealed FROM config WHERE {condition}", **entry)
    data = json.dumps(json.loads(fernet.decrypt(row["sealed"])) | (fields or {})).encode()
    stack.execute_sql(
        f"UPDATE config SET sealed = %(sealed)s, version = version + 100 WHERE {condition}",
        sealed=(fernet if fields else Fernet(Fernet.generate_key())).encrypt(data),
        **entry,
    )


def test_fields_of_a_newer_version_are_ignored(stack):
    stack.configure()
    for entry in stack.execute_sql("SELECT kind, name FROM config"):
        rewrite_entry(stack, **entry, fields={"added_later": {"enabled": True}})
    stack.start_receiver()
    stack.start_worker()
    stack.send_message()
    stack.wait_for_turn()
    assert stack.get("overview")["problems"] == []


@pytest.mark.parametrize(
    ("kind", "name", "fields"),
    [
        ("sources", "shop", {"provider": "added_later"}),
        ("agents", "support", {"history": "all"}),
        ("agents", "support", None),
        ("triggers", "inbound", {"action": "added_later"}),
        ("triggers", "inbound", None),
    ],
)
def test_an_unreadable_entry_affects_nothing_else_and_loses_nothing(
    stack, model, kind, name, fields
):
    sections = build_quiet_sections("other", model)
    stack.configure(**sections)
    rewrite_entry(stack, kind, name, fields)
    stack.start_receiver()
    stack.start_worker()

    response = stack.post_webhook(build_message(), "m1")
    assert response.status_code == (503 if kind == "sources" else 200)
    post_quiet_message(stack)
    stack.wait_for_turn(source="quiet")
    assert f"{kind}.{name}" in wait_for_problem(stack, "unreadable_config")["detail"]
    stack.call_api("PATCH", "triggers/quiet", json={"batch": 5}).raise_for_status()
    assert not stack.list_items("turns", source="shop", state="completed")

    stack.configure(**sections)
    stack.send_message(id="m1")
    if kind == "triggers":
        [event] = stack.wait_for_items("events", source="shop", state="set_aside")
        assert "triggers.inbound: its stored config is unreadable" in event["reason"]
        stack.post(f"events/{event['id']}/route")
    stack.wait_for_turn(source="shop")


def test_an_event_that_another_trigger_matched_is_set_aside_too(stack):
    stack.configure(triggers={"second": {"source": "shop", "agent": "support"}})
    rewrite_entry(stack, "triggers", "inbound", None)
    stack.start_receiver()
    stack.start_worker()
    stack.send_message()
    assert stack.wait_for_turn()["trigger"] == "second"
    assert stack.list_items("events", source="shop")[0]["state"] == "set_aside"


def test_a_worker_without_the_newest_key_hands_turns_back_and_stops_claiming(stack, model):
    model.set_replies(build_call("crm.refund", customer="c1", amount="5"))
    old_key, new_key = stack.options["secret_key"], Fernet.generate_key().decode()
    stack.configure(agent={"ask": "crm.refund"})
    stack.start_receiver()
    insert_events(stack, 6)
    # Its snapshot is encrypted with the new key.
    current = stack.spawn("worker", secret_key=f"{new_key},{old_key}")
    approvals = stack.wait_for_items("approvals", 6)
    wait_until(lambda: count_rows(stack, "workers"))
    current.kill()
    stack.execute_sql("UPDATE workers SET seen_at = now() + interval '1h'")  # alive, but busy
    stack.configure(agent={"ask": "crm.refund", "instructions": "Another snapshot."})

    stack.start_worker()
    stack.post(f"approvals/{approvals[0]['id']}/approve")
    assert "lacks a secret key" in wait_for_problem(stack, "worker_failing")["detail"]
    assert "worker failing" in list_doctor_failures(stack)
    for approval in approvals[1:]:
        stack.post(f"approvals/{approval['id']}/approve")
    stack.spawn("worker", secret_key=f"{new_key},{old_key}")
    turns = stack.wait_for_items("turns", 6, state="completed")
    assert sorted(turn["attempt"] for turn in turns) == [2, 2, 2, 2, 2, 3]


def test_snapshots_that_no_turn_uses_are_pruned(stack):
    stack.start(agent={"instructions": "First."})
    stack.send_message()
    stack.wait_for_turn()
    stack.configure(agent={"instructions": "Never used."})
    wait_until(lambda: count_rows(stack, "agent_snapshots") == 2)
    stack.configure(agent={"instructions": "Current."})
    wait_until(lambda: count_rows(stack, "agent_snapshots") == 3)
    stack.execute_sql(
        """
        UPDATE agent_snapshots SET created_at = created_at - interval '40 days'
        WHERE created_at < (SELECT max(created_at) FROM agent_snapshots);
        DELETE FROM pruning
        """
    )
    wait_until(lambda: count_rows(stack, "agent_snapshots") == 2)
    assert count_rows(stack, "turns JOIN agent_snapshots ON digest = snapshot_digest") == 1
