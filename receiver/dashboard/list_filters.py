"""Shared by the list pages: filters from the query string, their choices, and bulk actions."""

from collections.abc import Awaitable, Callable, Collection
from datetime import UTC, datetime
from enum import StrEnum
from functools import cache
from typing import Any
from uuid import UUID

from pydantic import BaseModel, Field

from wakeline.models.db.pagination import MAX_PAGE_SIZE, Filter
from wakeline.models.operations.bulk import BulkResult, apply_to_each
from wakeline.models.operations.config_entries import ConfigEntryService, EntryKind
from wakeline.models.spec.fields import Duration
from wakeline.receiver.dashboard.request_context import DashboardRequest
from wakeline.receiver.dashboard.template_filters import format_count
from wakeline.receiver.problem_details import validate_input

MAX_CHOICES = 200


class _TimeWindow(BaseModel):
    within: Duration


class _PreviewedRevisions(BaseModel):
    revisions: dict[UUID, str] = Field(max_length=MAX_PAGE_SIZE)


def parse_filters[FilterT: Filter](
    request: DashboardRequest, filter_type: type[FilterT], **overrides: Any
) -> FilterT:
    """Return the query string as a `filter_type`, with `overrides` applied.

    Besides the API's filters, it accepts `within`: a duration that sets `since` relative to now,
    and so stays valid in a bookmark.
    """
    params: dict[str, Any] = request.query | overrides
    if "within" in params:
        params["since"] = datetime.now(UTC) - validate_input(_TimeWindow, params).within
        del params["within"]
    return validate_input(filter_type, params)


async def list_choices(
    request: DashboardRequest, kind: EntryKind, field: str = "name"
) -> list[str]:
    """Return the distinct values of `field` in the first `MAX_CHOICES` entries of `kind`."""
    service = ConfigEntryService(request.services, request.principal, kind)
    entries, _ = await service.list_page(MAX_CHOICES)
    return sorted({entry[field] for entry in entries})


@cache
def list_states(state_type: type[StrEnum]) -> list[str]:
    return [state.value for state in state_type]


async def retry_previewed(
    request: DashboardRequest,
    noun: str,
    retry: Callable[[UUID, str], Awaitable[object]],
    sort_ids: Callable[[Collection[UUID]], Awaitable[list[UUID]]] | None = None,
) -> str:
    """Call `retry(id, revision)` for each row that the preview listed. Return the notice text.

    `retry` raises `ConflictError` for a row that has changed since the preview. Rows are retried in
    the order that `sort_ids` returns, or else oldest first.
    """
    revisions = parse_previewed_revisions(request)
    ids = await sort_ids(revisions) if sort_ids else sorted(revisions)
    result = await apply_to_each(
        ids, lambda id: retry(id, revisions[id]), dry_run=False, next_cursor=None
    )
    return format_bulk_notice("Retrying", noun, result)


def parse_previewed_revisions(request: DashboardRequest) -> dict[UUID, str]:
    """Return the revision of each row that a preview's form lists, by id."""
    return validate_input(_PreviewedRevisions, {"revisions": dict(request.form)}).revisions


def format_bulk_notice(verb: str, noun: str, result: BulkResult) -> str:
    skipped_text = (
        f" {len(result.skipped):,} had changed since the preview." if result.skipped else ""
    )
    return f"{verb} {format_count(result.count, noun)}.{skipped_text}"
