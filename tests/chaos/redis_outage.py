"""A long Redis outage, which runs in the background while other faults are injected."""

import threading

OUTAGE_SECONDS = 60
_IN_FLIGHT_SECONDS = 10  # work that finishes this early may have been started through Redis


class RedisOutage:
    def __init__(self, servers, services):
        self.observations = ()  # after `_IN_FLIGHT_SECONDS`, and just before Redis returns
        self._servers, self._services = servers, services
        self._cancelled = threading.Event()
        self._thread = threading.Thread(target=self._observe_and_restart)

    @property
    def is_active(self):
        return self._thread.is_alive()

    def start(self):
        self._servers.kill_redis()
        self._thread.start()

    def cancel(self):
        self._cancelled.set()
        if self.is_active:
            self._thread.join()

    def _observe_and_restart(self):
        self._cancelled.wait(_IN_FLIGHT_SECONDS)
        first = self._services.get_observations()
        self._cancelled.wait(OUTAGE_SECONDS - _IN_FLIGHT_SECONDS)
        self.observations = first, self._services.get_observations()
        self._servers.start_redis()
