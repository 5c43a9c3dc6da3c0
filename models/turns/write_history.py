"""What a turn's earlier writes mean for its next one: a duplicate, a reused key, or an approval."""

from collections.abc import Mapping
from typing import Any

from wakeline.models.tables.turn_states import Safety, StepState
from wakeline.models.turns.journal import Step, StepIndex
from wakeline.providers.json_codec import is_equal


class WriteHistory:
    """The writes before one call. It is derived from the journal alone, so a replay agrees."""

    def __init__(
        self, steps: Mapping[StepIndex, Step], index: StepIndex, tool: str, arguments: Any
    ) -> None:
        self._index = index
        self._writes = sorted(
            (
                step
                for step in steps.values()
                if step.state in (StepState.DONE, StepState.UNCONFIRMED)
                and step.is_write
                and step.index < index
            ),
            key=lambda step: step.index,
        )
        self._same_tool = [step for step in self._writes if step.tool == tool]
        self._equal = [
            step for step in self._same_tool if is_equal(step.parsed_arguments, arguments)
        ]

    def find_original(self) -> Step | None:
        """Return the successful write that this call would duplicate."""
        if (last := self._get_last_equal(StepState.DONE)) is None:
            return None
        # Setting a value back after another write has changed it is no duplicate.
        is_overwritten = last.safety is Safety.IDEMPOTENT and last is not self._writes[-1]
        return None if is_overwritten else last

    def find_unconfirmed(self) -> Step | None:
        """Return the unconfirmed write that this call might repeat, in equal or other words.

        A later success settles such a write if it has equal arguments. One that an operator
        approved settles it for other arguments only.
        """
        unsettled: list[Step] = []
        for step in self._same_tool:
            if step.state is StepState.UNCONFIRMED:
                unsettled.append(step)
            elif step.approved:
                unsettled.clear()
            else:
                unsettled = [
                    s for s in unsettled if not is_equal(s.parsed_arguments, step.parsed_arguments)
                ]
        return self._get_last_equal(StepState.UNCONFIRMED) or next(reversed(unsettled), None)

    def is_safe_resend(self) -> bool:
        """Return whether this call repeats an unconfirmed one that cannot take effect twice."""
        last = self._get_last_equal(StepState.UNCONFIRMED)
        return last is not None and last.safety is not Safety.UNSAFE

    def get_key_origin(self) -> StepIndex:
        """Return the call whose idempotency key this one uses: itself, or the one it repeats."""
        origin = self._index
        for step in reversed(self._equal):
            if step.state is StepState.DONE:
                break
            origin = step.index
        return origin

    def _get_last_equal(self, state: StepState) -> Step | None:
        """Return the last write with equal arguments, if it is in `state`."""
        return self._equal[-1] if self._equal and self._equal[-1].state is state else None


def has_unconfirmed_write(steps: Mapping[StepIndex, Step]) -> bool:
    """Return whether a write in `steps` is unconfirmed, and no later success has settled it."""
    end = StepIndex(max(steps, default=StepIndex(0)).request + 1)
    tools = {step.tool or "" for step in steps.values() if step.state is StepState.UNCONFIRMED}
    return any(WriteHistory(steps, end, tool, None).find_unconfirmed() for tool in tools)
