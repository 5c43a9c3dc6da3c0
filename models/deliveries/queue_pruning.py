"""Delete the delivery queues of removed destinations. Every claim scans every queue.

A worker fails such a queue's deliveries as they become due. Until then they stay `pending`, so that
adding the destination again resumes them, and they keep their events from being pruned.
"""

from datetime import timedelta

from wakeline.core.database import Transaction
from wakeline.models.events.log import lock_log

BATCH_QUEUES = 500
BATCH_DELIVERIES = 1000
# A new queue's fencing token restarts at 0, so a queue is kept until long after its last lease.
MIN_IDLE_TIME = timedelta(hours=1)

# `config` keeps a removed entry's version, but not the time of its removal. A dedupe key for each
# (name, version) therefore records when a pass first saw the destination removed.
_REMOVAL_KEY = "sha256(convert_to('removed destination:' || c.version || ':' || c.name, 'UTF8'))"
_REMOVED_QUEUES = """delivery_queues q JOIN config c
    ON c.kind = 'destinations' AND c.name = q.destination AND c.sealed IS NULL"""
_HAS_PENDING_DELIVERY = (
    "EXISTS (SELECT FROM deliveries WHERE destination = q.destination AND state = 'pending')"
)

_RECORD_REMOVALS = f"""
INSERT INTO dedupe_keys (key)
SELECT {_REMOVAL_KEY} FROM {_REMOVED_QUEUES} WHERE {_HAS_PENDING_DELIVERY} ON CONFLICT DO NOTHING
"""

_SELECT_EXPIRED_QUEUES = f"""
SELECT q.destination FROM {_REMOVED_QUEUES}
WHERE q.lease_until < now() - %(idle_time)s AND (
    NOT {_HAS_PENDING_DELIVERY}
    OR (SELECT created_at FROM dedupe_keys WHERE key = {_REMOVAL_KEY}) < now() - %(retention)s)
LIMIT %(limit)s
"""

_FAIL_PENDING_DELIVERIES = """
UPDATE deliveries SET state = 'failed', due_at = NULL, reason = 'The destination has been removed.'
WHERE id = ANY(ARRAY(
    SELECT id FROM deliveries WHERE destination = ANY(%(names)s::text[]) AND state = 'pending'
    LIMIT %(limit)s FOR UPDATE SKIP LOCKED))
RETURNING true
"""

_DELETE_EMPTY_QUEUES = f"""
DELETE FROM delivery_queues q
WHERE destination = ANY(%(names)s::text[]) AND NOT {_HAS_PENDING_DELIVERY}
"""


async def prune_removed_queues(tx: Transaction, retention: timedelta) -> bool:
    """Delete one batch of the idle queues of removed destinations. Return whether more may remain.

    A queue with pending deliveries is kept for `retention` after the removal. They then fail.
    """
    await tx.run(_RECORD_REMOVALS)
    params = {
        "idle_time": min(MIN_IDLE_TIME, retention),
        "retention": retention,
        "limit": BATCH_QUEUES,
    }
    if not await tx.column(_SELECT_EXPIRED_QUEUES, **params):
        return False
    # If the destination is added again, the router and a retry create deliveries for its queue.
    # The log lock excludes the router, and the row lock a retry. Later statements see their rows.
    await lock_log(tx)
    names = await tx.column(f"{_SELECT_EXPIRED_QUEUES} FOR UPDATE OF q SKIP LOCKED", **params)
    failed_rows = await tx.column(_FAIL_PENDING_DELIVERIES, names=names, limit=BATCH_DELIVERIES)
    await tx.run(_DELETE_EMPTY_QUEUES, names=names)
    return len(names) == BATCH_QUEUES or len(failed_rows) == BATCH_DELIVERIES
