"""Bearer authentication, and the FastAPI dependencies for services and authorization."""

from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from wakeline.core.database import Database
from wakeline.core.errors import UnauthorizedError
from wakeline.core.principal import Principal, Scope
from wakeline.models.services import Services
from wakeline.receiver.authenticator import get_authenticator

BEARER = HTTPBearer(auto_error=False, description="The admin token, or a key.")


async def require_principal(
    request: Request, bearer: HTTPAuthorizationCredentials | None, mcp_db: Database | None = None
) -> Principal:
    """Return the principal of `bearer`. Raise `UnauthorizedError` if it is missing or invalid.

    See `Authenticator.authenticate_token` for `mcp_db` and `ThrottledError`.
    """
    if bearer is None:
        raise UnauthorizedError("Send the admin token or a key as `Authorization: Bearer …`.")
    authenticator = get_authenticator(request)
    if principal := await authenticator.authenticate_token(
        request, bearer.credentials, mcp_db=mcp_db
    ):
        return principal
    raise UnauthorizedError(
        "The token is neither the admin token nor an active API key. It may have been revoked."
    )


async def _get_services(request: Request) -> Services:
    services: Services = request.app.state.services
    return services


ServicesDependency = Annotated[Services, Depends(_get_services)]


async def _get_principal(
    request: Request,
    bearer: Annotated[HTTPAuthorizationCredentials | None, Depends(BEARER)],
) -> Principal:
    return await require_principal(request, bearer)


AuthenticatedPrincipal = Annotated[Principal, Depends(_get_principal)]


def build_scope_dependency(scope: Scope) -> Any:
    """Return a dependency that resolves to the principal, and responds 403 if it lacks `scope`."""

    async def require_scope(principal: AuthenticatedPrincipal) -> Principal:
        principal.require_scope(scope)
        return principal

    return Depends(require_scope)


async def _require_admin(principal: AuthenticatedPrincipal) -> Principal:
    principal.require_admin()
    return principal


Reader = Annotated[Principal, build_scope_dependency("read")]
Operator = Annotated[Principal, build_scope_dependency("operate")]
Configurer = Annotated[Principal, build_scope_dependency("configure")]
Admin = Annotated[Principal, Depends(_require_admin)]
