"""No cursor skips an event, in any interleaving of writes, commits, routing and reads."""

import asyncio
from contextlib import AsyncExitStack

from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.harness import event_loop
from tests.outbox.client import build_callback
from tests.outbox.conftest import configure_stack
from wakeline.core.http.webhook_client import WebhookClient
from wakeline.core.principal import ADMIN
from wakeline.models.db.ids import hash_parts
from wakeline.models.deliveries import queues
from wakeline.models.deliveries.event_filter import Selection
from wakeline.models.events.log import NewEvent, append_events
from wakeline.models.operations.subscriptions import SubscriptionService
from wakeline.models.restores.detection import RestoreDetector
from wakeline.models.routing.router import Router
from wakeline.models.services import open_services
from wakeline.models.subscriptions import cursors, lifecycle, log_reader
from wakeline.providers.mcp_events import SubscribeParams

SHOP = Selection.from_filters(None, "shop")
WRITERS = st.integers(0, 2)
STEP = st.one_of(
    st.tuples(st.just("write_event"), WRITERS, st.sampled_from(["shop", "shop", "bank"])),
    st.tuples(st.just("commit_writer"), WRITERS),
    st.tuples(st.just("route_events")),
    st.tuples(st.just("poll_events"), st.integers(1, 3)),
    st.tuples(st.just("ensure_subscription")),
    st.tuples(st.just("deliver_event"), st.integers(0, 3)),
)
# The steps of one round run concurrently.
ROUNDS = st.lists(
    st.lists(STEP, min_size=1, max_size=4, unique_by=lambda s: s[0]), min_size=8, max_size=25
)
LATE_COMMIT = [
    [step]
    for step in [
        ("ensure_subscription",),
        ("write_event", 0, "shop"),
        ("write_event", 1, "shop"),
        ("commit_writer", 1),
        ("route_events",),
        ("poll_events", 3),
        ("deliver_event", 0),
    ]
]


class Simulation:
    """Writers with open transactions, a router, a poller and a webhook subscriber."""

    def __init__(self, db, config_store, start_subscription):
        self.db, self.config_store, self.start_subscription = db, config_store, start_subscription
        self.transactions, self.writer_locks = {}, [asyncio.Lock() for _ in range(3)]
        self.written, self.polled, self.delivered, self.cursor_snapshots = [], [], set(), []
        self.destination = None

    async def write_event(self, writer, source):
        async with self.writer_locks[writer]:
            if writer not in self.transactions:
                exit_stack = AsyncExitStack()
                self.transactions[writer] = (
                    exit_stack,
                    await exit_stack.enter_async_context(self.db.transaction()),
                )
            id = f"{self.initial_cursor.position}/{len(self.written)}"
            self.written.append((source, id))
            await append_events(
                self.transactions[writer][1], [NewEvent(hash_parts(id), source, id, "t", raw=b"{}")]
            )

    async def commit_writer(self, writer):
        async with self.writer_locks[writer]:
            if writer in self.transactions:
                await self.transactions.pop(writer)[0].aclose()

    async def route_events(self):
        routers = [Router(self.db, self.config_store, RestoreDetector(self.db)) for _ in range(2)]
        await asyncio.gather(*[router.route_batch() for router in routers])

    async def poll_events(self, limit):
        start = await cursors.resolve_start(self.db, SHOP, self.cursor)
        page = await log_reader.read_page(self.db, SHOP, start, limit)
        self.polled += [event.external_id for event in page.events]
        self.cursor = str(page.through)
        return page.has_more

    async def ensure_subscription(self):
        self.destination = self.destination or await self.start_subscription(
            str(self.initial_cursor)
        )

    async def deliver_event(self, index):
        """Deliver the due delivery at `index`, modulo their count. Return False if none is due."""
        if not self.destination:
            return False
        subscription = await lifecycle.load_for_delivery(self.db, self.destination)
        self.cursor_snapshots.append((subscription.cursor.position, set(self.delivered)))
        if subscription.replay_is_due:
            await lifecycle.replay_next_page(self.db, subscription.id)
        lease = queues.DeliveryLease(self.destination, fencing_token=0)
        if due := await queues.load_due_deliveries(self.db, self.destination, [], 1000):
            delivery = due[index % len(due)]
            self.delivered.add(delivery.event.external_id)
            result = queues.DeliveryResult(delivery, queues.DeliveryOutcome.DELIVERED)
            await queues.record_results(self.db, lease, [result], 60)
        return bool(due)

    async def run_rounds(self, rounds):
        await self.db.run("UPDATE subscriptions SET state = 'ended'")
        self.initial_cursor = (await cursors.resolve_start(self.db, SHOP, None)).cursor
        self.cursor = str(self.initial_cursor)
        final_rounds = [
            [("commit_writer", n) for n in range(3)],
            [("route_events",), ("ensure_subscription",)],
        ]
        for steps in rounds + final_rounds:
            await asyncio.gather(*[getattr(self, name)(*arguments) for name, *arguments in steps])
        while await self.poll_events(2):
            pass
        while await self.deliver_event(0):
            pass
        rows = await self.db.all(
            """
            SELECT external_id, position FROM events
            WHERE source = 'shop' AND position > %(after)s ORDER BY position
            """,
            after=self.initial_cursor.position,
        )
        return {row["external_id"]: row["position"] for row in rows}


def test_no_cursor_skips_an_event(stack, endpoint):
    configure_stack(stack)

    async def open_dependencies(exit_stack):
        services = await exit_stack.enter_async_context(open_services(stack.build_settings()))
        webhook_client = await exit_stack.enter_async_context(WebhookClient(["127.0.0.1"]))
        return (
            services,
            await exit_stack.enter_async_context(services.create_pool(10)),
            webhook_client,
        )

    exit_stack = AsyncExitStack()
    services, db, webhook_client = event_loop.run_coroutine(open_dependencies(exit_stack))

    async def start_subscription(cursor):
        await db.run("DELETE FROM challenges")
        params = SubscribeParams.model_validate(build_callback(endpoint.url, cursor=cursor))
        await SubscriptionService(services, webhook_client, ADMIN, "beta").subscribe(params, SHOP)
        return await db.value("SELECT destination FROM subscriptions WHERE state = 'active'")

    @settings(max_examples=20)
    @given(ROUNDS)
    @example(LATE_COMMIT)
    def check_rounds(rounds):
        simulation = Simulation(db, services.config_store, start_subscription)
        positions = event_loop.run_coroutine(simulation.run_rounds(rounds))

        assert set(positions) == {id for source, id in simulation.written if source == "shop"}
        assert simulation.polled == list(positions)
        assert simulation.delivered == set(positions)
        for cursor, delivered in simulation.cursor_snapshots:
            assert {id for id, position in positions.items() if position <= cursor} <= delivered

    try:
        check_rounds()
    finally:
        event_loop.run_coroutine(exit_stack.aclose())
