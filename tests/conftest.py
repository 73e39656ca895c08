import faulthandler
import gc
import os
import secrets
import sys
import tempfile
from contextlib import AsyncExitStack, closing
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["OMP_WAIT_POLICY"] = "passive"  # many engines share few cores, so idle threads must not spin
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)  # the cluster secret, so that the user's own is left alone
_STATE = tempfile.TemporaryDirectory(prefix="kvbaton-tests-")
os.environ["XDG_STATE_HOME"] = _STATE.name  # and so are the user's logs and usage
for name in [name for name in os.environ if name.startswith("KVBATON_")]:
    del os.environ[name]
pytest.register_assert_rewrite("tests.support")

from kvbaton.cluster.redis_server import RedisServer  # noqa: E402
from tests.support.engines import make_small_engine  # noqa: E402
from tests.support.in_process import InProcessCluster  # noqa: E402
from tests.support.models import Reference, save_tiny_model  # noqa: E402
from tests.support.programs import need_program  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
TERMINAL = pytest.StashKey[int]()


def pytest_addoption(parser):
    parser.addoption("--engine", choices=["builtin", "vllm"], default="builtin", help="for tests that run on either")


def pytest_configure(config):
    config.stash[TERMINAL] = os.dup(sys.stderr.fileno())  # output is not being captured at this point


def pytest_collection_finish():
    gc.freeze()  # going through torch and transformers would stop a cluster in this process at each full collection


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Past its limit, a test that pytest-timeout cannot interrupt ends the run, with each thread's stack."""
    marker = item.get_closest_marker("timeout")
    limit = float(marker.args[0] if marker else item.config.option.timeout or item.config.getini("timeout"))
    if not item.config.option.usepdb:
        faulthandler.dump_traceback_later(limit + 20, exit=True, file=item.config.stash[TERMINAL])


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item):
    pytest_runtest_setup(item)  # a failure has cancelled every timer
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


def pytest_ignore_collect(collection_path, config):
    return (collection_path == Path(__file__).with_name("vllm") and config.option.engine != "vllm") or None


@pytest.fixture(scope="session")
def engine_name(request):
    return request.config.option.engine


@pytest.fixture(scope="session")
def only_engine(engine_name, tiny_model):
    """One for the whole session, since a process can hold only one vLLM."""
    with closing(make_small_engine(engine_name, tiny_model)) as engine:
        yield engine


@pytest.fixture(scope="session")
def redis_program():
    return need_program("redis-server", "valkey-server")


@pytest.fixture(scope="session")
def redis_url(redis_program):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, RedisServer(redis_program, Path(folder)) as server:
        yield server.url


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def reference(tiny_model):
    return Reference(tiny_model)


@pytest.fixture
async def start_cluster(tiny_model, redis_url):
    """Starts clusters inside the test's process, where faults can be injected. Each must end the test idle."""
    async with AsyncExitStack() as stack:

        async def start(*roles, model=tiny_model, **settings):
            cluster = InProcessCluster(model, **{"redis_url": redis_url, "placement": "split"} | settings)
            await stack.enter_async_context(cluster)
            for role in roles:
                await cluster.add_worker(role)
            return cluster

        yield start
