"""Each server's latest tool list. With it, a new worker starts turns while the server is down."""

from wakeline.core.database import Queries
from wakeline.core.encryption import SecretCipher


class ToolListingStore:
    """Listings are encrypted, like the agent snapshots that they are copied into."""

    def __init__(self, db: Queries, cipher: SecretCipher) -> None:
        self._db = db
        self._cipher = cipher

    async def save_listing(self, server: str, listing: bytes) -> None:
        await self._db.run(
            """
            INSERT INTO tool_listings (server, sealed) VALUES (%(server)s, %(sealed)b)
            ON CONFLICT (server) DO UPDATE SET sealed = excluded.sealed
            """,
            server=server,
            sealed=self._cipher.encrypt(listing),
        )

    async def load_listing(self, server: str) -> bytes | None:
        query = "SELECT sealed FROM tool_listings WHERE server = %(server)s"
        ciphertext = await self._db.value(query, server=server)
        return self._cipher.decrypt(ciphertext) if ciphertext else None


async def delete_removed_listings(db: Queries) -> None:
    await db.run(
        """
        DELETE FROM tool_listings WHERE server IN (
            SELECT name FROM config WHERE kind = 'servers' AND sealed IS NULL)
        """
    )
