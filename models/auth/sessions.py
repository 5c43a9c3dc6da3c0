"""Dashboard sessions and sign-in links. Only hashes are stored, so a dump leaks no session."""

import hmac
import secrets
from dataclasses import dataclass
from datetime import timedelta
from enum import StrEnum

from wakeline.core.database import Database, Queries
from wakeline.core.principal import ADMIN, Principal
from wakeline.core.settings import Settings
from wakeline.models.audit import record_action
from wakeline.models.auth import api_keys


class SessionKind(StrEnum):
    LINK = "link"
    COOKIE = "cookie"


LIFETIMES: dict[str, timedelta] = {
    SessionKind.LINK: timedelta(hours=1),
    SessionKind.COOKIE: timedelta(days=7),
}


@dataclass(frozen=True)
class SessionStore:
    db: Database
    settings: Settings

    async def create_link(self) -> str:
        """Return a single-use URL that signs a browser in as the admin."""
        token = await self._issue_token(self.db, SessionKind.LINK, ADMIN)
        return f"{self.settings.local_url}/signin/{token}"

    async def redeem_link(self, token: str) -> bool:
        """Delete the link with `token`. Return whether it existed and had not expired."""
        is_valid = await self.db.value(
            """
            DELETE FROM sessions WHERE hash = %(hash)b AND kind = 'link'
            RETURNING expires_at > now()
            """,
            hash=self.hash_token(token),
        )
        return bool(is_valid)

    async def sign_in(self, principal: Principal) -> str:
        """Create a session for `principal`, and return its cookie value."""
        async with self.db.transaction() as tx:
            await record_action(tx, principal, "dashboard.sign_in", principal.name)
            return await self._issue_token(tx, SessionKind.COOKIE, principal)

    async def sign_out(self, principal: Principal, cookie: str) -> None:
        async with self.db.transaction() as tx:
            await tx.run("DELETE FROM sessions WHERE hash = %(hash)b", hash=self.hash_token(cookie))
            await record_action(tx, principal, "dashboard.sign_out", principal.name)

    async def authenticate(self, cookie: str) -> Principal | None:
        """Return the session's principal, or None if the session or its key is not active."""
        session = await self.db.one(
            """
            SELECT key_id FROM sessions
            WHERE hash = %(hash)b AND kind = 'cookie' AND expires_at > now()
            """,
            hash=self.hash_token(cookie),
        )
        if session is None:
            return None
        return (
            await api_keys.authenticate_key_id(self.db, session["key_id"])
            if session["key_id"]
            else ADMIN
        )

    async def _issue_token(self, db: Queries, kind: SessionKind, principal: Principal) -> str:
        token = secrets.token_hex(24)
        await db.run(
            """
            WITH expired AS (DELETE FROM sessions WHERE expires_at < now())
            INSERT INTO sessions (hash, kind, key_id, expires_at)
            VALUES (%(hash)b, %(kind)s, %(key_id)s, now() + %(lifetime)s)
            """,
            hash=self.hash_token(token),
            kind=kind,
            key_id=principal.key_id,
            lifetime=LIFETIMES[kind],
        )
        return token

    def hash_token(self, token: str) -> bytes:
        # Keyed with the admin token, so that rotating it invalidates every session.
        return hmac.digest(
            self.settings.get_required("admin_token").encode(), token.encode(), "sha256"
        )
