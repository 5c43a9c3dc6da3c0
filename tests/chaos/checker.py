"""The checker. It uses only the records of senders, tools and destinations, not Wakeline's."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

MIN_PROGRESS_EVENTS = 100


@dataclass
class Observations:
    """Event ids, as "customer/number". Each is sent after its predecessor is acknowledged."""

    acknowledged: set = field(default_factory=set)
    replied: list = field(default_factory=list)  # by the tool with an idempotency key, in order
    refunded: list = field(default_factory=list)  # by the tool without one
    delivered: list = field(default_factory=list)  # (event id, webhook-id) pairs
    # Once for each restore: the events that were acknowledged before it, and not delivered before
    # its dump. The dump may lack such an event's delivery, which then gets one more id.
    possibly_rolled_back: list = field(default_factory=list)

    def _group_by_effect(self):
        delivered = [event_id for event_id, _ in set(self.delivered)]
        return {"replied": self.replied, "refunded": self.refunded, "delivered": delivered}

    def find_missing_effects(self):
        """Return the acknowledged event ids that lack an effect, by violation name."""
        return {
            f"never {effect}": sorted(missing_ids)
            for effect, ids in self._group_by_effect().items()
            if (missing_ids := self.acknowledged - set(ids))
        }

    def count_effects_since(self, earlier):
        """Return, for each effect, how many events have it that lacked it in `earlier`."""
        earlier_ids = earlier._group_by_effect()
        return {
            effect: len(set(ids) - set(earlier_ids[effect]))
            for effect, ids in self._group_by_effect().items()
        }

    def find_stalled_effects(self, earlier):
        """Return the effects with too little progress since the observations `earlier`.

        The minimum is a count, not a rate, since other faults and the machine limit the rate.
        """
        min_count = min(MIN_PROGRESS_EVENTS, len(self.acknowledged - earlier.acknowledged) // 2)
        counts = self.count_effects_since(earlier)
        return [effect for effect, count in counts.items() if count < min_count]

    def find_violations(self):
        """Return the affected event ids for each violated guarantee."""
        violations = self.find_missing_effects()
        for effect, ids in self._group_by_effect().items():
            counts = Counter(ids)
            if effect == "delivered":
                counts.subtract(self.possibly_rolled_back)
            violations[f"{effect} twice"] = [id for id, count in counts.items() if count > 1]
            violations[f"{effect} though never sent"] = sorted(set(ids) - self.acknowledged)
        violations["out of order"], max_numbers = [], defaultdict(int)
        for id in self.replied:
            customer, number = id.split("/")
            if int(number) < max_numbers[customer]:
                violations["out of order"].append(id)
            max_numbers[customer] = max(max_numbers[customer], int(number))
        return {name: ids for name, ids in violations.items() if ids}
