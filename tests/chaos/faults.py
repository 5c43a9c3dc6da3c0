"""The fleet's processes, and the faults that are injected into them."""

import random
import signal
import time
from collections import Counter

import redis

from tests.chaos.external_services import ServiceFault
from tests.chaos.redis_outage import RedisOutage
from tests.harness.event_loop import reserve_port

LEASE_SECONDS = 2
SERVICE_FAULT_SECONDS = 3
SERVICE_FAULT_BUDGET = 80  # a count, because a few seconds may pass with every circuit open
TOOL_TIMEOUT_SECONDS = 6
TOOL_HANG_SECONDS = TOOL_TIMEOUT_SECONDS + 2
REDIS_OUTAGE_START_RANGE = (4, 12)  # how many faults precede the outage
RECEIVER_INDEXES = (0, 1)
WORKER_INDEXES = (2, 3, 4)


class Fleet:
    def __init__(self, stack, services, operator, restore, seed, prepare_worker):
        """`prepare_worker`, unless it is None, runs in each worker process before it starts."""
        self.fault_counts = Counter()
        self.redis_outage = RedisOutage(stack.servers, services)
        self._stack, self._services, self._prepare_worker = stack, services, prepare_worker
        self._operator, self._restore = operator, restore
        self._random = random.Random(seed)
        self._ports = [stack.options["port"], reserve_port()]
        self.urls = [f"http://127.0.0.1:{port}" for port in self._ports]
        self._processes = {index: self._spawn(index) for index in RECEIVER_INDEXES + WORKER_INDEXES}

    def inject_faults(self, should_stop):
        """Inject shuffled rounds of all faults, and one Redis outage in the background.

        Return once every fault has been injected, the outage has ended and `should_stop()` is true.
        """
        redis_faults = [self.flush_redis, self.restart_redis]
        faults = [
            *[self.kill_worker, self.freeze_worker] * 2,
            *(self.kill_receiver, self.freeze_receiver, self.restart_all_processes),
            *(*redis_faults, self.crash_postgres, self.fail_over_postgres, self.restore_dump),
            *(self.restart_tools, self.hang_tools, self.drop_tool_responses, self.fail_tools),
            *(self.throttle_model, self.repeat_model_calls, self.fail_destination),
        ]
        outage, queue = self.redis_outage, []
        outage_start_index = self._random.randint(*REDIS_OUTAGE_START_RANGE)
        while not (
            all(self.fault_counts[fault.__name__] >= faults.count(fault) for fault in faults)
            and not outage.is_active
            and should_stop()
        ):
            time.sleep(self._random.uniform(0.3, 1.5))
            if self.fault_counts.total() == outage_start_index:
                outage.start()
                self.fault_counts["redis_outage"] += 1
            if len(queue) < len(faults):
                queue += self._random.sample(faults, len(faults))
            # A fault that needs a running Redis stays in the queue until the outage ends.
            inject_fault = next(f for f in queue if not (outage.is_active and f in redis_faults))
            queue.remove(inject_fault)
            inject_fault()
            self.fault_counts[inject_fault.__name__] += 1

    def crash_workers_at(self, gate):
        """Kill every worker while `gate` blocks a tool's response, and start new workers."""
        gate.wait_until_reached()
        for index in WORKER_INDEXES:
            self._processes[index].kill()
        gate.open()
        for index in WORKER_INDEXES:
            self._processes[index] = self._spawn(index)
        self.fault_counts["crash_workers_at"] += 1

    def list_exited_processes(self):
        return [process.log.name for process in self._processes.values() if not process.is_alive]

    def kill_worker(self):
        self._restart(self._random.choice(WORKER_INDEXES), signal.SIGKILL)

    def kill_receiver(self):
        self._restart(self._random.choice(RECEIVER_INDEXES), signal.SIGKILL)

    def freeze_worker(self):
        self._freeze(self._random.choice(WORKER_INDEXES))

    def freeze_receiver(self):
        self._freeze(self._random.choice(RECEIVER_INDEXES))

    def restart_all_processes(self):
        for index in self._processes:
            assert self._restart(index, signal.SIGTERM) == 0

    def flush_redis(self):
        with redis.Redis.from_url(self._stack.options["redis_url"]) as client:
            client.flushall()

    def restart_redis(self):
        self._stack.servers.kill_redis()
        time.sleep(1)
        self._stack.servers.start_redis()

    def crash_postgres(self):
        self._stack.servers.kill_postgres()
        self._stack.servers.start_postgres()

    def fail_over_postgres(self):
        """Promote a synchronous standby, after up to two leases with no primary."""
        servers = self._stack.servers
        standby = servers.start_standby(is_synchronous=True)
        time.sleep(1)
        servers.kill_postgres()
        time.sleep(self._random.uniform(0, LEASE_SECONDS * 2))
        standby.promote()
        servers.switch_primary(standby)

    def restore_dump(self):
        self._restore.restore_and_recover()

    def hang_tools(self):
        self._stack.tools.hung_until = time.monotonic() + TOOL_HANG_SECONDS

    def fail_tools(self):
        self._services.fault_budgets[ServiceFault.TOOL_ERROR] += SERVICE_FAULT_BUDGET

    def repeat_model_calls(self):
        self._services.fault_budgets[ServiceFault.MODEL_REPEATS_CALLS] += SERVICE_FAULT_BUDGET

    def restart_tools(self):
        self._stack.tools.stop()
        self._stack.tools.sessions.clear()
        time.sleep(0.5)
        self._stack.tools.start()

    def throttle_model(self):
        self._start_service_fault(ServiceFault.MODEL_RATE_LIMIT)

    def drop_tool_responses(self):
        self._start_service_fault(ServiceFault.LOST_TOOL_RESPONSE)

    def fail_destination(self):
        self._start_service_fault(ServiceFault.DESTINATION_ERROR)

    def _start_service_fault(self, fault):
        self._services.fault_deadlines[fault] = time.monotonic() + SERVICE_FAULT_SECONDS

    def _spawn(self, index):
        if index in RECEIVER_INDEXES:
            return self._stack.spawn("receiver", port=self._ports[index])
        options = {"lease_seconds": LEASE_SECONDS, "shutdown_seconds": 5, "log_level": "warning"}
        return self._stack.spawn(
            "worker", self._prepare_worker, trusted_hosts="127.0.0.1", **options
        )

    def _restart(self, index, signal_number):
        """Stop the process with `signal_number`, replace it, and return its exit status."""
        self._processes[index].signal(signal_number)
        exit_status = self._processes[index].wait()
        self._processes[index] = self._spawn(index)
        return exit_status

    def _freeze(self, index):
        self._operator.is_process_frozen = True
        self._processes[index].signal(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS * 2.5)
        self._processes[index].signal(signal.SIGCONT)
        time.sleep(1)
        self._operator.is_process_frozen = False
