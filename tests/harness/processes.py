"""Real Wakeline processes, forked from a server that has preloaded the slow imports."""

import multiprocessing
import os
import signal
import sys
from pathlib import Path

from tests.harness.event_loop import TIMEOUT_SECONDS

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    [
        "wakeline.cli.main",
        "wakeline.cli.run",
        "wakeline.receiver.main",
        "wakeline.worker.main",
        "pydantic_ai.models.openai",
        "openai.resources.chat",
        __name__,
    ]
)


def _run_command(arguments, environment, log, prepare):
    from wakeline.cli.main import main

    # The fork server keeps the variables of whichever test started it.
    for name in [name for name in os.environ if name.startswith("WAKELINE_")]:
        del os.environ[name]
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    sys.argv = ["wakeline", *arguments]
    if prepare:
        prepare()
    main()


def get_peak_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


class Process:
    """Runs `wakeline ARGUMENTS`. `prepare` runs in it first, and must be picklable."""

    def __init__(self, arguments, environment, log, prepare=None):
        self.log = log
        self._process = _FORK_SERVER.Process(
            target=_run_command, args=(arguments, environment, log, prepare)
        )
        self._process.start()
        self.pid = self._process.pid

    @property
    def is_alive(self):
        return self._process.is_alive()

    def signal(self, number):
        if self.is_alive:
            os.kill(self.pid, number)

    def wait(self):
        self._process.join(TIMEOUT_SECONDS)
        assert not self.is_alive
        return self._process.exitcode

    def kill(self):
        self.signal(signal.SIGKILL)
        self.wait()
