"""Find the queues that have due work, for the sweep that recovers lost wake-ups."""

from wakeline.core.database import Queries
from wakeline.core.wakeups import Queue
from wakeline.models.deliveries import queues
from wakeline.models.routing import router
from wakeline.models.turns import scheduler

_IS_DUE = {
    Queue.ROUTE: router.HAS_UNROUTED_EVENTS,
    Queue.TURNS: scheduler.HAS_DUE_TURNS,
    Queue.DELIVERIES: queues.HAS_DUE_QUEUE,
}


async def find_queues_with_work(db: Queries) -> list[Queue]:
    due: list[bool] = await db.value(f"SELECT ARRAY[{', '.join(_IS_DUE.values())}]")
    return [queue for queue, is_due in zip(_IS_DUE, due, strict=True) if is_due]
