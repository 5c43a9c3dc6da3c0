"""An agent's spec and tool definitions when a turn started. Equal snapshots share one row."""

from datetime import timedelta

from wakeline.core.database import Queries
from wakeline.core.encryption import SecretCipher


async def save_snapshot(db: Queries, cipher: SecretCipher, digest: str, snapshot: bytes) -> None:
    """Store `snapshot` encrypted, like the config that it is copied from, or renew it."""
    await db.run(
        """
        INSERT INTO agent_snapshots (digest, sealed) VALUES (%(digest)s, %(sealed)b)
        ON CONFLICT (digest) DO UPDATE SET created_at = excluded.created_at
        """,
        digest=digest,
        sealed=cipher.encrypt(snapshot),
    )


async def load_snapshot(db: Queries, cipher: SecretCipher, digest: str) -> bytes:
    query = "SELECT sealed FROM agent_snapshots WHERE digest = %(digest)s"
    return cipher.decrypt(await db.value(query, digest=digest))


async def delete_unused_snapshots(db: Queries, retention: timedelta) -> None:
    """A worker renews a snapshot well within `retention` while it starts turns with it."""
    await db.run(
        """
        DELETE FROM agent_snapshots WHERE created_at < now() - %(retention)s
        AND NOT EXISTS (SELECT FROM turns WHERE snapshot_digest = digest)
        """,
        retention=retention,
    )
