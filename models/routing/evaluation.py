"""Match a batch of events within a time budget, so that no source's filters delay the others."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog

from wakeline.core.expression_budget import (
    SlowEvaluationError,
    evaluate_in_thread,
    evaluate_inline,
)
from wakeline.models.deliveries.fanout import DestinationMatch, DestinationMatcher
from wakeline.models.events.log import Event
from wakeline.models.events.matching import Match, Mismatch, match_triggers
from wakeline.models.spec.config import Config
from wakeline.models.tables.log_states import EventState

# The sources of a batch share these equally. Each source may route one event in any case.
_BATCH_SECONDS = 0.1
_BATCH_MATCHES = 600
_MAX_BATCH_SECONDS = 1  # the remaining sources wait for the next batch
_BACKGROUND_SECONDS = 1  # a slow source's results are then committed

type MatchResult = Match | DestinationMatch | Mismatch

log = structlog.get_logger()


@dataclass
class EvaluatedEvent:
    event: Event
    results: list[MatchResult]


class EventMatcher:
    """The triggers and destinations of one config."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._destinations = DestinationMatcher(config)

    def evaluate_event(self, event: Event) -> EvaluatedEvent:
        if event.state is EventState.SET_ASIDE:  # by an expression of its source
            return EvaluatedEvent(event, [])
        return EvaluatedEvent(event, self.match_event(event))

    def match_event(self, event: Event) -> list[MatchResult]:
        try:
            results = [*match_triggers(self._config, event), *self._destinations.match_event(event)]
        except Exception as error:  # one event must never block the log
            log.exception("an event could not be routed", event_id=str(event.id))
            reason = f"{type(error).__name__}; see the worker's log"
            return [Mismatch("the router", reason, failed=True)]
        # An unreadable entry might have matched. The event is set aside, to be routed again.
        return results + [
            Mismatch(f"{kind}.{name}", "its stored config is unreadable", failed=True)
            for (kind, name), entry in self._config.unreadable.items()
            if kind in ("triggers", "destinations") and entry.source in (event.source, None)
        ]


class BatchEvaluator:
    """Evaluates fast events at once, and slow ones between batches, when no lock is held."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called when a slow source has results for the next batch."""
        self._on_ready = on_ready
        self._background: dict[str, asyncio.Task[list[EvaluatedEvent]]] = {}

    @property
    def busy_sources(self) -> list[str]:
        """The sources that the next batch must omit."""
        return [source for source, task in self._background.items() if not task.done()]

    def discard_results(self) -> None:
        """Free the finished results, once another worker has routed their events."""
        self._background = {source: self._background[source] for source in self.busy_sources}

    def evaluate_batch(self, config: Config, events: list[Event]) -> list[EvaluatedEvent]:
        """Return a prefix of each source's `events`, in id order."""
        matcher, started_at = EventMatcher(config), time.monotonic()
        events_by_source: dict[str, list[Event]] = {}
        for event in events:
            events_by_source.setdefault(event.source, []).append(event)
        evaluated: list[EvaluatedEvent] = []
        for source, source_events in events_by_source.items():
            evaluated += self._pop_results(source, source_events) or self._evaluate_source(
                matcher, source_events, share=1 / len(events_by_source)
            )
            if time.monotonic() - started_at > _MAX_BATCH_SECONDS:
                break
        return sorted(evaluated, key=lambda item: item.event.id)

    def _evaluate_source(
        self, matcher: EventMatcher, events: list[Event], share: float
    ) -> list[EvaluatedEvent]:
        deadline, match_count = time.monotonic() + share * _BATCH_SECONDS, 0
        evaluated: list[EvaluatedEvent] = []
        for index, event in enumerate(events):
            try:
                evaluated.append(evaluate_inline(partial(matcher.evaluate_event, event)))
            except SlowEvaluationError:
                task = asyncio.create_task(_evaluate_slow_events(matcher, events[index:]))
                task.add_done_callback(lambda _: self._on_ready())
                self._background[event.source] = task
                break
            match_count += _count_matches(evaluated[-1])
            if time.monotonic() > deadline or match_count > share * _BATCH_MATCHES:
                break
        return evaluated

    def _pop_results(self, source: str, events: list[Event]) -> list[EvaluatedEvent]:
        """Return the background results for a prefix of `events` that has not changed since."""
        if (task := self._background.pop(source, None)) is None:
            return []
        by_id = {item.event.id: item for item in task.result()}
        evaluated = []
        for event in events:
            if (item := by_id.get(event.id)) is None or item.event != event:  # erased meanwhile
                break
            evaluated.append(item)
        return evaluated


async def _evaluate_slow_events(matcher: EventMatcher, events: list[Event]) -> list[EvaluatedEvent]:
    deadline, match_count = time.monotonic() + _BACKGROUND_SECONDS, 0
    evaluated = []
    for event in events:
        evaluated.append(await evaluate_in_thread(partial(matcher.evaluate_event, event)))
        match_count += _count_matches(evaluated[-1])
        if time.monotonic() > deadline or match_count > _BATCH_MATCHES:
            break
    return evaluated


def _count_matches(item: EvaluatedEvent) -> int:
    return sum(not isinstance(result, Mismatch) for result in item.results)
