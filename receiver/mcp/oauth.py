"""OAuth 2.1 for /mcp. The SDK implements the protocol, and an admin consents in the dashboard."""

import re
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from mcp.server.auth.provider import (
    AccessToken,
    AuthorizationCode,
    AuthorizationParams,
    AuthorizeError,
    OAuthAuthorizationServerProvider,
    RefreshToken,
    RegistrationError,
    TokenError,
    construct_redirect_uri,
)
from mcp.server.auth.routes import (
    REVOCATION_PATH,
    TOKEN_PATH,
    build_resource_metadata_url,
    create_auth_routes,
    create_protected_resource_routes,
)
from mcp.server.auth.settings import ClientRegistrationOptions, RevocationOptions
from mcp.shared.auth import OAuthClientInformationFull as Client
from mcp.shared.auth import OAuthToken
from pydantic import AnyHttpUrl, AnyUrl, BaseModel, ValidationError
from starlette.routing import Route

from wakeline.core.encryption import DecryptionError, SecretCipher
from wakeline.core.errors import GoneError
from wakeline.core.settings import Settings
from wakeline.core.wakeups import Queue
from wakeline.models.auth import oauth_server
from wakeline.models.auth.oauth_server import StoredToken, TokenKind
from wakeline.models.services import Services
from wakeline.receiver.mcp.oauth_throttle import throttle_rejections

MCP_PATH = "/mcp"
CONSENT_PATH = "/consent"
SCOPES = ["read", "subscribe"]
MAX_REGISTRATION_BYTES = 8 * 1024

_CONSENT_TTL_SECONDS = 15 * 60
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "[::1]")
_BROWSER_SCHEMES = ("javascript", "vbscript", "data", "blob", "file", "about", "ftp", "ws", "wss")


class ConsentRequest(BaseModel):
    """An authorization request that awaits consent.

    It is encrypted into the consent URL, so an unauthenticated client causes no database write.
    """

    client_id: str
    client_name: str
    params: AuthorizationParams
    scopes: list[str]
    expires_at: float

    @classmethod
    def decrypt(cls, cipher: SecretCipher, ciphertext: str) -> ConsentRequest:
        """Return the request in `ciphertext`. Raise `GoneError` if it is invalid or has expired."""
        with suppress(DecryptionError, ValidationError):
            consent_request = cls.model_validate_json(cipher.decrypt(ciphertext.encode()))
            if consent_request.expires_at > time.time():
                return consent_request
        raise GoneError("The authorization request has expired. Connect again from the client.")

    def build_redirect_url(self, **fields: str) -> str:
        """Return the client's redirect URI with `fields` and `state` as query parameters."""
        uri = str(self.params.redirect_uri)
        return construct_redirect_uri(uri, **fields, state=self.params.state)


class _RegisteredClient(Client):
    def validate_scope(self, requested_scope: str | None) -> list[str]:
        """Return the supported scopes in `requested_scope`, ignoring others (`offline_access`)."""
        return [scope for scope in SCOPES if scope in (requested_scope or "").split()]


@dataclass
class AuthorizationServer(
    OAuthAuthorizationServerProvider[AuthorizationCode, RefreshToken, AccessToken]
):
    services: Services

    async def get_client(self, client_id: str) -> Client | None:
        ciphertext = await oauth_server.get_registration(self.services.db, client_id)
        return (
            _RegisteredClient.model_validate_json(self._cipher.decrypt(ciphertext))
            if ciphertext
            else None
        )

    async def register_client(self, client_info: Client) -> None:
        if not all(map(_is_safe_redirect, client_info.redirect_uris or [])):
            description = "redirect_uris must use https, http on loopback, or a private-use scheme."
            raise RegistrationError("invalid_redirect_uri", description)
        document = client_info.model_dump_json().encode()
        if len(document) > MAX_REGISTRATION_BYTES:
            raise RegistrationError(
                "invalid_client_metadata",
                f"The client metadata exceeds the limit of {MAX_REGISTRATION_BYTES // 1024} KiB.",
            )
        await oauth_server.register_client(
            self.services.db, client_info.client_id, self._cipher.encrypt(document)
        )

    async def authorize(self, client: Client, params: AuthorizationParams) -> str:
        base_url = self.services.settings.base_url
        if params.resource and _canonicalize_url(params.resource) not in _get_audiences(base_url):
            raise AuthorizeError("invalid_target", f"The only resource is {base_url}{MCP_PATH}.")
        if not re.fullmatch(r"[\w-]{43}", params.code_challenge, re.ASCII):
            raise AuthorizeError(
                "invalid_request", "code_challenge must be a base64url SHA-256 digest."
            )
        consent_request = ConsentRequest(
            client_id=client.client_id,
            client_name=(client.client_name or "an unnamed client")[:80],
            params=params.model_copy(update={"scopes": None, "resource": None}),
            scopes=params.scopes or SCOPES,
            expires_at=time.time() + _CONSENT_TTL_SECONDS,
        )
        ciphertext = self._cipher.encrypt(consent_request.model_dump_json().encode()).decode()
        return construct_redirect_uri(base_url + CONSENT_PATH, request=ciphertext)

    async def load_authorization_code(
        self, client: Client, authorization_code: str
    ) -> AuthorizationCode | None:
        stored = await oauth_server.find_token(self.services.db, TokenKind.CODE, authorization_code)
        if stored:
            return AuthorizationCode(
                code=authorization_code, **_build_claims(stored), **stored.terms
            )
        return None

    async def load_refresh_token(self, client: Client, refresh_token: str) -> RefreshToken | None:
        stored = await oauth_server.find_token(self.services.db, TokenKind.REFRESH, refresh_token)
        return RefreshToken(token=refresh_token, **_build_claims(stored)) if stored else None

    async def load_access_token(self, token: str) -> AccessToken | None:
        stored = await oauth_server.find_token(self.services.db, TokenKind.ACCESS, token)
        return AccessToken(token=token, **_build_claims(stored)) if stored else None

    async def exchange_authorization_code(
        self, client: Client, authorization_code: AuthorizationCode
    ) -> OAuthToken:
        return await self._exchange_token(authorization_code.code, authorization_code.scopes)

    async def exchange_refresh_token(
        self, client: Client, refresh_token: RefreshToken, scopes: list[str]
    ) -> OAuthToken:
        return await self._exchange_token(refresh_token.token, scopes)

    async def revoke_token(self, token: AccessToken | RefreshToken) -> None:
        await oauth_server.revoke_grant(self.services.db, UUID(token.subject), "oauth:client")
        self.services.wakeups.send(Queue.DELIVERIES)

    async def _exchange_token(self, token: str, scopes: list[str]) -> OAuthToken:
        if (tokens := await oauth_server.exchange_token(self.services.db, token, scopes)) is None:
            raise TokenError(
                "invalid_grant", "The code or refresh token was already used. Sign in again."
            )
        return OAuthToken(
            access_token=tokens.access_token,
            refresh_token=tokens.refresh_token,
            expires_in=int(oauth_server.LIFETIMES[TokenKind.ACCESS].total_seconds()),
            scope=" ".join(scopes),
        )

    @property
    def _cipher(self) -> SecretCipher:
        return self.services.settings.cipher


def build_routes(services: Services) -> list[Route]:
    """Return the OAuth routes, or none if the base URL does not support OAuth."""
    if not _is_oauth_available(services.settings):
        return []
    issuer = AnyHttpUrl(services.settings.base_url)
    registration = ClientRegistrationOptions(enabled=True, default_scopes=SCOPES)
    auth_routes = create_auth_routes(
        AuthorizationServer(services), issuer, None, registration, RevocationOptions(enabled=True)
    )
    for route in auth_routes:
        if route.path in (TOKEN_PATH, REVOCATION_PATH):
            route.app = throttle_rejections(route.app)
    return [
        *auth_routes,
        *create_protected_resource_routes(
            _get_resource_url(services.settings), [issuer], SCOPES, "Wakeline"
        ),
    ]


def build_challenge(settings: Settings) -> str:
    """Return the `WWW-Authenticate` value, with the resource metadata URL if OAuth is on."""
    if not _is_oauth_available(settings):
        return "Bearer"
    metadata = build_resource_metadata_url(_get_resource_url(settings))
    return f'Bearer resource_metadata="{metadata}", scope="{" ".join(SCOPES)}"'


def _is_oauth_available(settings: Settings) -> bool:
    """OAuth requires HTTPS or loopback, and a base URL with no path, for `/.well-known`."""
    url = AnyHttpUrl(settings.base_url)
    return (
        (url.scheme == "https" or url.host in _LOOPBACK_HOSTS) and url.path == "/" and not url.query
    )


def _get_resource_url(settings: Settings) -> AnyHttpUrl:
    return AnyHttpUrl(settings.base_url + MCP_PATH)


def _get_audiences(base_url: str) -> tuple[str | None, ...]:
    return _canonicalize_url(base_url), _canonicalize_url(base_url + MCP_PATH)


def _canonicalize_url(url: str) -> str | None:
    with suppress(ValidationError):
        return str(AnyHttpUrl(url)).rstrip("/")
    return None


def _is_safe_redirect(uri: AnyUrl) -> bool:
    if uri.fragment is not None or uri.username:
        return False
    return (
        uri.host in _LOOPBACK_HOSTS if uri.scheme == "http" else uri.scheme not in _BROWSER_SCHEMES
    )


def _build_claims(token: StoredToken) -> dict[str, Any]:
    return {
        "client_id": token.client_id,
        "scopes": token.scopes,
        "expires_at": int(token.expires_at.timestamp()),
        "subject": str(token.key_id),
    }
