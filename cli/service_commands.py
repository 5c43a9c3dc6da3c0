"""The steps of `run` as separate commands, for a deployment on several machines."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from wakeline.cli.output import print_message
from wakeline.cli.process import freeze_gc_after_imports, run_until_stopped
from wakeline.core.database import Database, check_connection
from wakeline.core.errors import ValidationFailedError
from wakeline.core.settings import Settings
from wakeline.models.config.file import add_path_to_error
from wakeline.models.config.store import Change, ConfigStore
from wakeline.models.spec.config import Config
lazy from wakeline.models.db import migrations
lazy from wakeline.models.db.key_rotation import reencrypt_secrets
lazy from wakeline.receiver.main import serve as serve_receiver
lazy from wakeline.worker.main import serve as serve_worker


def migrate_schema() -> None:
    migrations.migrate_database(Settings.load().get_required("database_url"))
    print_message("The database is up to date.")


async def store_config(
    settings: Settings, file: Path, config: Config, *, dry_run: bool = False
) -> list[Change]:
    """Apply `config` and return the changes. `file` is only named in validation errors."""
    async with open_config_store(settings) as config_store:
        try:
            return await config_store.apply(config, dry_run=dry_run)
        except ValidationFailedError as error:
            raise add_path_to_error(file, error) from None


def rotate_secret_key() -> None:
    async def reencrypt_all(settings: Settings) -> dict[str, int]:
        async with _open_database(settings) as db:
            return await reencrypt_secrets(db, settings.cipher)

    for table, count in asyncio.run(reencrypt_all(Settings.load())).items():
        print_message(f"{table}: {count} re-encrypted")
    print_message(
        "Every secret is encrypted with the first key. "
        "Once every process lists that key first, remove the others."
    )


@asynccontextmanager
async def open_config_store(settings: Settings) -> AsyncIterator[ConfigStore]:
    async with _open_database(settings) as db:
        config_store = ConfigStore(db, settings.cipher)
        await config_store.refresh()
        yield config_store


@asynccontextmanager
async def _open_database(settings: Settings) -> AsyncIterator[Database]:
    url = settings.get_required("database_url")
    await check_connection(url)
    async with Database(url, size=1) as db:
        yield db


def run_receiver() -> None:
    settings = Settings.load()
    with freeze_gc_after_imports():
        serve = partial(serve_receiver, settings)
    run_until_stopped(settings, serve)


def run_worker(health_port: int | None) -> None:
    settings = Settings.load()
    # Otherwise Pydantic AI logs a banner, and makes a network request for its latest version.
    os.environ.setdefault("PYDANTIC_AI_NO_BANNER", "1")
    os.environ.setdefault("PYDANTIC_AI_NO_VERSION_CHECK", "1")
    with freeze_gc_after_imports():
        serve = partial(serve_worker, settings, health_port=health_port)
    run_until_stopped(settings, serve)
