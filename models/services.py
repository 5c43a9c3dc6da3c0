"""The connections and config store that every long-running process keeps open."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from opentelemetry.trace import Tracer

from wakeline.core.database import TRANSIENT_DATABASE_ERRORS, Database
from wakeline.core.periodic import run_periodically
from wakeline.core.settings import Settings
from wakeline.core.tracing import open_tracer
from wakeline.core.wakeups import Wakeups, create_redis_client
from wakeline.models.config.store import ConfigStore
from wakeline.models.health.monitor import HealthMonitor
from wakeline.models.restores.detection import RestoreDetector
from wakeline.models.restores.witness import RedisWitness

CONFIG_POLL_SECONDS = 1


@dataclass(frozen=True)
class Services:
    settings: Settings
    db: Database
    config_store: ConfigStore
    wakeups: Wakeups
    restore_detector: RestoreDetector
    witness: RedisWitness
    health: HealthMonitor
    tracer: Tracer | None = None

    def create_pool(self, size: int, timeout_seconds: float = 30) -> Database:
        """Return a separate pool of `size` connections, so one workload cannot starve another."""
        return Database(
            self.settings.get_required("database_url"), size=size, timeout_seconds=timeout_seconds
        )


@asynccontextmanager
async def open_services(settings: Settings) -> AsyncIterator[Services]:
    redis_url = settings.get_required("redis_url")
    async with (
        Database(settings.get_required("database_url"), size=6, timeout_seconds=2) as db,
        Wakeups(redis_url) as wakeups,
    ):
        config_store, detector = ConfigStore(db, settings.cipher), RestoreDetector(db)
        witness = RedisWitness(create_redis_client(redis_url), db, detector)
        health = HealthMonitor(db, config_store, redis_url)
        # A wrong secret key or a missing schema aborts startup. A database outage does not.
        with suppress(*TRANSIENT_DATABASE_ERRORS):
            await config_store.refresh()
            await witness.synchronize()

        async def check_database() -> None:
            await db.check_writable()  # a pool that only reads would never leave an old primary
            await witness.synchronize()

        async with (
            run_periodically(CONFIG_POLL_SECONDS, config_store.refresh),
            run_periodically(CONFIG_POLL_SECONDS, check_database),
        ):
            with open_tracer() as tracer:
                yield Services(
                    settings, db, config_store, wakeups, detector, witness, health, tracer
                )
