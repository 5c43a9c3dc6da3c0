"""The dashboard: HTML pages that call the same operations as the admin API."""

from fastapi import FastAPI
from starlette.staticfiles import StaticFiles

from wakeline.receiver.dashboard.pages import (
    config_entries,
    consent,
    conversations,
    deliveries,
    events,
    inbox,
    keys,
    overview,
    recovery,
    search,
    signin,
    turns,
)
from wakeline.receiver.dashboard.rendering import STATIC_DIRECTORY
from wakeline.receiver.dashboard.routing import handle_unknown_route

_TRAFFIC_MODULES = (overview, inbox, search, events, turns, conversations, deliveries)
PAGE_MODULES = (signin, consent, *_TRAFFIC_MODULES, config_entries, keys, recovery)


def add_dashboard(app: FastAPI) -> None:
    for module in PAGE_MODULES:
        app.include_router(module.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC_DIRECTORY))
    app.router.default = handle_unknown_route
