"""The entry point of a receiver process."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog
import uvicorn

from wakeline.core.errors import ValidationFailedError
from wakeline.core.settings import Settings
from wakeline.models.services import open_services
from wakeline.receiver.app import open_app
from wakeline.receiver.authenticator import require_admin_token
from wakeline.receiver.http_protocol import LimitedHttpProtocol, enforce_connection_limits
from wakeline.receiver.webhooks.tracing import add_webhook_tracing

log = structlog.get_logger()


class _EmbeddedServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the CLI command handles signals, because it may also have a worker to stop


def open_listener(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise ValidationFailedError(
            f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}. "
            "Set WAKELINE_PORT or WAKELINE_HOST."
        ) from None


async def serve(
    settings: Settings, stop: asyncio.Event, on_ready: Callable[[], None] = lambda: None
) -> None:
    """Serve HTTP until `stop` is set, then give in-flight requests up to 5 s to finish."""
    require_admin_token(settings)  # before any connection is opened
    async with open_services(settings) as services, open_app(services, stop) as app:
        config = uvicorn.Config(
            add_webhook_tracing(app, services.tracer) if services.tracer else app,
            interface="asgi3",
            http=LimitedHttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=5,
        )
        server = _EmbeddedServer(config)
        stop_task = asyncio.create_task(stop.wait())
        stop_task.add_done_callback(lambda _: setattr(server, "should_exit", True))
        with open_listener(settings) as listener:
            log.info("receiver started", url=settings.local_url)
            on_ready()
            async with enforce_connection_limits(server.server_state):
                await server.serve([listener])
