"""A worker's liveness and readiness probes. They do not respond while its event loop is blocked."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from wakeline.core.errors import ValidationFailedError
from wakeline.models.health.problems import ProblemCode
from wakeline.models.services import Services

# With the other problems, this worker does all the work that any worker could.
_BLOCKING_CODES = (
    ProblemCode.DATABASE_UNAVAILABLE,
    ProblemCode.DISK_FULL,
    ProblemCode.READ_ONLY,
    ProblemCode.SCHEMA_DRIFT,
)


@asynccontextmanager
async def serve_health(
    services: Services,
    port: int,
    stop: asyncio.Event,
    find_problem: Callable[[], Awaitable[str | None]],
) -> AsyncIterator[None]:
    """`find_problem` returns why this worker cannot do some of its work, or None."""

    async def check_liveness(request: web.Request) -> web.Response:
        return web.json_response({"status": "alive"})

    async def find_unready_reason() -> str | None:
        if stop.is_set():
            return "The worker is stopping."
        for problem in await services.health.list_problems():
            if problem.code in _BLOCKING_CODES:
                return problem.code.summary
        return await find_problem()

    async def check_readiness(request: web.Request) -> web.Response:
        if reason := await find_unready_reason():
            return web.json_response({"status": "unavailable", "detail": reason}, status=503)
        return web.json_response(await services.health.build_ready_body())

    app = web.Application()
    app.add_routes([web.get("/healthz", check_liveness), web.get("/readyz", check_readiness)])
    runner, host = web.AppRunner(app, access_log=None, shutdown_timeout=1), services.settings.host
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port).start()
        except OSError as error:
            raise ValidationFailedError(
                f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --health-port."
            ) from None
        yield
    finally:
        await runner.cleanup()
