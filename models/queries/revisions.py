"""Revision tokens for optimistic concurrency: a form applies only to the state it displayed."""

from wakeline.core.database import Queries
from wakeline.models.db.ids import normalize_identifier
from wakeline.models.queries.deliveries import DeliveryView
from wakeline.models.queries.turns import TurnView
from wakeline.models.turns.locking import LockedTurn


def compute_revision(view: TurnView | LockedTurn | DeliveryView) -> str:
    """Return the state and attempt number: a turn can be `uncertain` again, for another call."""
    return f"{view.state}-{view.attempt_count if isinstance(view, DeliveryView) else view.attempt}"


async def get_entry_revision(db: Queries, kind: str, name: str) -> str:
    """Return a hash of the entry's ciphertext, which reveals no secret and no other entry."""
    revision: str | None = await db.value(
        """
        SELECT left(encode(sha256(sealed), 'hex'), 16) FROM config
        WHERE kind = %(kind)s AND name = %(name)s
        """,
        kind=kind,
        name=normalize_identifier(name),
    )
    return revision or ""
