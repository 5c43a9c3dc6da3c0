"""The hashes of all active credentials, to reject wrong ones without one query for each."""

import asyncio
from time import monotonic

from wakeline.core.database import Queries

_MIN_RELOAD_INTERVAL_SECONDS = 0.05
_MAX_RELOAD_INTERVAL_SECONDS = 1
_INTERVAL_TO_QUERY_RATIO = 10  # a large index is reloaded less often


class CredentialIndex:
    """A filter in front of the real lookup. It never authenticates, so it delays no revocation."""

    def __init__(self, db: Queries) -> None:
        self._db = db
        self._hashes: set[bytes] = set()
        self._lock = asyncio.Lock()
        self._pending_reload: asyncio.Task[None] | None = None
        self._next_reload_at = monotonic()

    async def may_be_active(self, credential_hash: bytes) -> bool:
        """Return False only if no key, access token, session or link has `credential_hash`.

        A miss waits for the next reload, which callers share, so a new credential is found.
        """
        if credential_hash not in self._hashes:
            await asyncio.shield(self._schedule_reload())
        return credential_hash in self._hashes

    def discard_hash(self, credential_hash: bytes) -> None:
        """Remove the hash of a credential that the real lookup has rejected."""
        self._hashes.discard(credential_hash)

    def _schedule_reload(self) -> asyncio.Task[None]:
        """Return a task whose query starts after this call, and no sooner than the interval."""
        if self._pending_reload is None:
            self._pending_reload = asyncio.create_task(self._reload_when_due())
        return self._pending_reload

    async def _reload_when_due(self) -> None:
        async with self._lock:
            await asyncio.sleep(self._next_reload_at - monotonic())
            self._pending_reload = None  # later callers need a query that starts after this one
            await self._reload_hashes()

    async def _reload_hashes(self) -> None:
        started_at = monotonic()
        self._next_reload_at = started_at + _MIN_RELOAD_INTERVAL_SECONDS
        hashes = await self._db.column(
            """
            SELECT hash FROM keys WHERE revoked_at IS NULL
            UNION ALL
            SELECT t.hash FROM oauth_tokens t JOIN keys k ON k.id = key_id
            WHERE kind = 'access' AND expires_at > now() AND revoked_at IS NULL
            UNION ALL
            SELECT s.hash FROM sessions s LEFT JOIN keys k ON k.id = key_id
            WHERE expires_at > now() AND revoked_at IS NULL
            """
        )
        self._hashes = set(hashes)
        interval_seconds = (monotonic() - started_at) * _INTERVAL_TO_QUERY_RATIO
        self._next_reload_at = max(
            self._next_reload_at, started_at + min(interval_seconds, _MAX_RELOAD_INTERVAL_SECONDS)
        )
