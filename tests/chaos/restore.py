"""A restore from a dump under running processes, and an operator's recovery from it."""

import time

from tests.harness.event_loop import run_coroutine, wait_until
from tests.harness.tools import Call

MIN_LOST_SECONDS = 2  # between the dump and the restore
_HOLD_TIMEOUT_SECONDS = 90


class RestoreProcedure:
    def __init__(self, stack, services, database_name):
        self.cancelled_turn_ids = set()
        self._stack, self._services, self._database_name = stack, services, database_name

    def restore_and_recover(self):
        """Senders pause until the hold ends, so that no new event overtakes a resent one."""
        servers, services, senders = self._stack.servers, self._services, self._services.senders
        before_dump = services.get_observations()
        dump = servers.dump_database(self._database_name)
        time.sleep(MIN_LOST_SECONDS)
        restored_name = servers.restore_dump(dump)

        run_coroutine(senders.pause())
        servers.replace_database(self._database_name, restored_name)
        services.possibly_rolled_back += senders.acknowledged - dict(before_dump.delivered).keys()
        resent_ids = senders.acknowledged - before_dump.acknowledged
        run_coroutine(senders.resend_events(resent_ids))
        services.counts["events resent after a restore"] += len(resent_ids)

        wait_until(self._is_hold_settled, timeout_seconds=_HOLD_TIMEOUT_SECONDS)
        self._review_held_turns()
        result = self._stack.run_cli("recover", "--release")
        assert "The hold has ended" in result.stdout + result.stderr, result
        run_coroutine(senders.resume())

    def _is_hold_settled(self):
        """Return whether work is held, every event is routed, and no call is in doubt."""
        stack = self._stack
        response = stack.call_api("GET", "recovery")
        return (
            response.is_success
            and response.json()["restore"]
            and not response.json()["event_count"]
            and not stack.list_items("turns", state="running")
            and not stack.list_items("turns", state="uncertain")
            and not stack.tools.pending_arguments
        )

    def _review_held_turns(self):
        """Cancel each turn whose release would repeat an effect that no key prevents."""
        stack, counts = self._stack, self._services.counts
        records = self._services.get_observations()
        replied_ids, refunded_ids = set(records.replied), set(records.refunded)
        reply_texts = {effect["text"] for effect in stack.tools.list_effects("send")}
        # In this order, because a decided approval moves a turn from waiting to queued.
        turns = [*stack.list_items("turns", state=state) for state in ("waiting", "queued")]
        for turn_id in dict.fromkeys(turn["id"] for turn in turns):
            ids = [event["external_id"] for event in stack.get(f"turns/{turn_id}")["events"]]
            if refunded_ids.isdisjoint(ids):
                if replied_ids.isdisjoint(ids):
                    continue
                if " ".join(ids) in reply_texts:  # equal events give an equal idempotency key
                    counts["replied turns released"] += 1
                    continue
            stack.post(f"turns/{turn_id}/cancel")
            self.cancelled_turn_ids.add(turn_id)
            counts["turns cancelled after a restore"] += 1
            # The lost turn may have been half done, with other events and so with other keys.
            for id in ids:
                customer = id.partition("/")[0]
                if id not in replied_ids:
                    self._call_manually("send", to=customer, text=id)
                if id not in refunded_ids:
                    self._call_manually("refund", customer=customer, amount=id)

    def _call_manually(self, tool, **arguments):
        self._stack.tools.effects.append(Call(tool, arguments))
        self._services.counts[f"manual {tool}s"] += 1
