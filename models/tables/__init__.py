"""The schema. Importing this package registers every table in `metadata`."""

from wakeline.models.tables import (
    auth,
    config,
    deliveries,
    events,
    feeds,
    installation,
    stats,
    turns,
)
from wakeline.models.tables.columns import metadata

__all__ = [
    "auth",
    "config",
    "deliveries",
    "events",
    "feeds",
    "installation",
    "metadata",
    "stats",
    "turns",
]
