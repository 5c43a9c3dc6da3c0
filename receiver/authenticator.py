"""Checking every type of credential, under one throttle.

Clients behind a proxy share an address, so a throttled address can still use the credentials that
cannot be guessed: keys, OAuth tokens, sessions, sign-in links and a long admin token.
"""

import hmac
from collections.abc import Awaitable, Callable
from functools import partial

from starlette.requests import Request

from wakeline.core.database import Database
from wakeline.core.errors import ValidationFailedError
from wakeline.core.principal import ADMIN, Principal
from wakeline.core.settings import Settings
from wakeline.models.auth import api_keys, oauth_server
from wakeline.models.auth.credential_index import CredentialIndex
from wakeline.models.auth.sessions import SessionStore
from wakeline.models.services import Services
from wakeline.receiver.auth_throttle import AuthThrottle
from wakeline.receiver.problem_details import ThrottledError

MIN_ADMIN_TOKEN_LENGTH = 8
UNGUESSABLE_ADMIN_TOKEN_LENGTH = 24


def require_admin_token(settings: Settings) -> str:
    """Return the admin token. Raise `ValidationFailedError` if it is unset or too short."""
    token = settings.get_required("admin_token")
    if len(token) < MIN_ADMIN_TOKEN_LENGTH:
        raise ValidationFailedError(
            f"WAKELINE_ADMIN_TOKEN is too short: it needs at least {MIN_ADMIN_TOKEN_LENGTH} "
            "characters. Generate one with `openssl rand -hex 24`."
        )
    return token


class Authenticator:
    """For a wrong credential, each method returns None, or raises `ThrottledError` if throttled."""

    def __init__(self, services: Services) -> None:
        self.throttle = AuthThrottle()
        self._admin_token = require_admin_token(services.settings)
        self._db = services.db
        self._sessions = SessionStore(services.db, services.settings)
        self._index = CredentialIndex(services.db)

    async def authenticate_token(
        self, request: Request, token: str, *, mcp_db: Database | None = None
    ) -> Principal | None:
        """Return the principal of the admin token or an active key.

        /mcp passes its connection pool as `mcp_db`, and also accepts OAuth access tokens.
        """
        is_unguessable = len(self._admin_token) >= UNGUESSABLE_ADMIN_TOKEN_LENGTH
        if is_unguessable and self._is_admin_token(token):
            return ADMIN
        load_principal = None
        if token.startswith(api_keys.TOKEN_PREFIX):
            load_principal = partial(api_keys.authenticate_key, mcp_db or self._db, token)
        elif mcp_db and token.startswith(oauth_server.TOKEN_PREFIX):
            load_principal = partial(oauth_server.authenticate_access_token, mcp_db, token)
        if load_principal and (
            principal := await self._find_principal(
                request, api_keys.hash_token(token), load_principal
            )
        ):
            return principal
        # No await from here on: concurrent guesses must not pass the check before they count.
        if not self._is_throttled(request) and self._is_admin_token(token):
            return ADMIN
        self.record_failure(request, "token", token)
        return None

    async def authenticate_session(self, request: Request, cookie: str) -> Principal | None:
        """Return the principal of the session `cookie`. An empty one is not a failure."""
        if not cookie:
            return None
        principal = await self._find_principal(
            request, self._sessions.hash_token(cookie), partial(self._sessions.authenticate, cookie)
        )
        if principal is None:
            self.record_failure(request, "session", cookie)
        return principal

    async def redeem_link(self, request: Request, token: str) -> Principal | None:
        """Delete the sign-in link with `token`, and return its principal."""

        async def load_principal() -> Principal | None:
            return ADMIN if await self._sessions.redeem_link(token) else None

        link_hash = self._sessions.hash_token(token)
        principal = await self._find_principal(request, link_hash, load_principal)
        if principal is None:
            self.record_failure(request, "sign-in link", token)
        return principal

    def record_failure(self, request: Request, kind: str, credential: str) -> None:
        """Count and log a wrong credential. Raise `ThrottledError` if the client is throttled."""
        if retry_seconds := self.throttle.record_failure(_get_address(request), kind, credential):
            raise ThrottledError(
                f"There have been too many wrong credentials. Retry in {retry_seconds} s, or use "
                f"a valid API key or an admin token of at least {UNGUESSABLE_ADMIN_TOKEN_LENGTH} "
                "characters, which are not throttled.",
                retry_seconds,
            )

    async def _find_principal(
        self,
        request: Request,
        credential_hash: bytes,
        load_principal: Callable[[], Awaitable[Principal | None]],
    ) -> Principal | None:
        """Call `load_principal`, unless the client is throttled and the hash is not indexed."""
        if self._is_throttled(request) and not await self._index.may_be_active(credential_hash):
            return None
        if (principal := await load_principal()) is None:
            self._index.discard_hash(credential_hash)
        return principal

    def _is_throttled(self, request: Request) -> bool:
        return self.throttle.get_retry_seconds(_get_address(request)) > 0

    def _is_admin_token(self, token: str) -> bool:
        return hmac.compare_digest(token.encode(), self._admin_token.encode())


def get_authenticator(request: Request) -> Authenticator:
    authenticator: Authenticator = request.app.state.authenticator
    return authenticator


def _get_address(request: Request) -> str:
    """Return the peer address. `X-Forwarded-For` is ignored, because a client can forge it."""
    return request.client.host if request.client else ""
