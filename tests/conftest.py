import gc
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.harness.event_loop import TIMEOUT_SECONDS
from tests.harness.model import ModelServer
from tests.harness.servers import Servers
from tests.harness.stack import Stack, stopping_services
from tests.harness.tools import ToolServer
from wakeline.cli.process import GC_THRESHOLD

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# Isolate the tests from the developer's WAKELINE_ variables and HTTP proxy.
for name in [name for name in os.environ if name.startswith("WAKELINE_")]:
    del os.environ[name]
os.environ.update(NO_PROXY="127.0.0.1", PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1")


def pytest_collection_finish():
    gc.freeze()  # as the commands do after their imports
    gc.set_threshold(GC_THRESHOLD)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"A skipped test fails in CI: {report.longrepr}"
    return report


def _yield_and_close(servers):
    try:
        yield servers
        for service in stopping_services:
            service.result(TIMEOUT_SECONDS)
    finally:
        servers.close(wait=False)


@pytest.fixture(scope="session")
def shared_servers():
    yield from _yield_and_close(Servers(durable=False))


@pytest.fixture(scope="session")
def durable_servers():
    yield from _yield_and_close(Servers())


@pytest.fixture
def servers(request):
    durable = request.node.get_closest_marker("durable")
    return request.getfixturevalue("durable_servers" if durable else "shared_servers")


@pytest.fixture(scope="session")
def models():
    server = ModelServer().start()
    os.environ.update(server.get_environment())
    yield server
    server.stop()


@pytest.fixture
def model(models):
    return models.create_model()


@pytest.fixture
def tools():
    server = ToolServer().start()
    yield server
    server.stop()


@pytest.fixture
def stack(servers, model, tools, tmp_path):
    """A stack with an empty database. `stack.start()` adds a config, a receiver and a worker."""
    stack = Stack(servers, model, tools, tmp_path)
    yield stack
    stack.close()


@pytest.fixture(scope="session")
def node_modules():
    """The directory of the npm packages that tests/interop/package.json lists."""
    directory = Path(__file__).parent / "interop" / "node_modules"
    if not shutil.which("node") or not directory.exists():
        pytest.skip("requires Node and tests/interop/node_modules, which `make test` installs")
    return directory
