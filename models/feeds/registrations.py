"""The encrypted record of the subscription or webhook endpoint that a feed has at its provider."""

from datetime import datetime

from pydantic import BaseModel, Field

from wakeline.core.database import Database
from wakeline.core.encryption import SecretCipher
from wakeline.core.leases import LeaseLostError
from wakeline.models.feeds.leases import FEED_LEASES, FeedLease
from wakeline.models.spec.agent import Server
from wakeline.models.spec.source import Source


class ProviderRegistration(BaseModel):
    """Stored as JSON in `feeds.sealed` before the request that creates it is sent.

    It includes the `source` and `server` specs, so that it can still be deleted at the provider
    after they are removed from the config.
    """

    source: Source
    server: Server
    url: str
    secrets: list[str] = Field([], repr=False)  # newest first
    confirmed_at: datetime | None = None  # when the provider first used the newest secret
    endpoint_id: str | None = None


def decrypt_registration(
    cipher: SecretCipher, ciphertext: bytes | None
) -> ProviderRegistration | None:
    if not ciphertext:
        return None
    return ProviderRegistration.model_validate_json(cipher.decrypt(ciphertext), extra="ignore")


async def save_registration(
    db: Database, cipher: SecretCipher, lease: FeedLease, registration: ProviderRegistration | None
) -> None:
    """Store `registration`, or clear it if None. Raise `LeaseLostError` if `lease` is lost."""
    plaintext = registration.model_dump_json(by_alias=True).encode() if registration else None
    async with db.transaction() as tx:
        if not await tx.one(
            f"""
            UPDATE feeds SET sealed = %(ciphertext)b::bytea
            WHERE {FEED_LEASES.owned_condition} RETURNING id
            """,
            **lease.fence,
            ciphertext=plaintext and cipher.encrypt(plaintext),
        ):
            raise LeaseLostError
