"""`wakeline run`: the embedded servers, the receiver and a worker, on one machine."""

import asyncio
import os
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from pathlib import Path

from wakeline.cli.apply import store_unattended
from wakeline.cli.embedded.data_directory import is_admin_token_generated, run_embedded_servers
from wakeline.cli.output import print_message
from wakeline.cli.process import SUPERVISED_VARIABLE, freeze_gc_after_imports, run_until_stopped
from wakeline.cli.supervisor import ChildProcess, supervise_child
from wakeline.cli.validation.config_file import read_checked_config
from wakeline.core.database import Database
from wakeline.core.settings import KEYS_FILE, Settings
from wakeline.models.auth.sessions import SessionStore
from wakeline.models.db.migrations import migrate_database
from wakeline.models.spec.config import Config
from wakeline.receiver import main as receiver
from wakeline.receiver.authenticator import require_admin_token

type OnReady = Callable[[Settings, Config, str], None]  # the string is a sign-in link


def run_services(file: Path, with_worker: bool) -> None:
    run_until_stopped(Settings.load(), partial(serve, file, _print_banner, with_worker=with_worker))


async def serve(
    file: Path, on_ready: OnReady, stop: asyncio.Event, with_worker: bool = True
) -> None:
    """Start the servers, migrate, apply `file`, and serve until `stop` is set."""
    with freeze_gc_after_imports():  # the checks import Pydantic AI
        config = read_checked_config(file)  # before the servers start, to fail fast
    initial_settings = Settings()
    if initial_settings.secret_key:
        _ = initial_settings.cipher  # validates the key before it encrypts data
    if initial_settings.admin_token:
        require_admin_token(initial_settings)
    async with run_embedded_servers(initial_settings) as variables:
        os.environ.update(variables)
        settings = Settings()
        settings.get_required("secret_key")
        require_admin_token(settings)
        receiver.open_listener(settings).close()
        await asyncio.to_thread(migrate_database, settings.get_required("database_url"))
        await store_unattended(settings, file, config)
        async with Database(settings.get_required("database_url"), size=1) as db:
            sign_in_link = await SessionStore(db, settings).create_link()
        async with _supervise_worker(file, settings) if with_worker else nullcontext():
            await receiver.serve(settings, stop, partial(on_ready, settings, config, sign_in_link))


def _supervise_worker(file: Path, settings: Settings) -> AbstractAsyncContextManager[ChildProcess]:
    """Run the worker as a child process, so that no tool can block or crash the receiver."""
    worker = ChildProcess(
        "The worker",
        [sys.executable, "-P", "-m", "wakeline.cli", "worker"],
        cwd=file.parent,
        env=os.environ | {SUPERVISED_VARIABLE: "1"},
    )
    return supervise_child(worker, stop_timeout_seconds=settings.shutdown_seconds + 15)


def _print_banner(settings: Settings, config: Config, sign_in_link: str) -> None:
    print_message(f"Wakeline is running at {settings.local_url}. Ctrl-C stops it.", "bold")
    for name in list(config.sources)[:10]:
        print_message(f"  {name}: {settings.get_hook_url(name)}")
    if is_admin_token_generated(settings):
        print_message(f"  The admin token is in {settings.data_dir / KEYS_FILE}.")
    print_sign_in_link(sign_in_link)


def print_sign_in_link(sign_in_link: str) -> None:
    print_message("Open the dashboard. This link signs you in once, within an hour:", "bold")
    print_message(f"  {sign_in_link}")
