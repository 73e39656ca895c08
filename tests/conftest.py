import os
import tempfile
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
for name in [name for name in os.environ if name.startswith("KVBATON_")]:
    del os.environ[name]
pytest.register_assert_rewrite("tests.support")

from kvbaton.cluster.local_redis import private_redis  # noqa: E402
from tests.support.in_process import InProcessCluster  # noqa: E402
from tests.support.models import Reference, save_tiny_model  # noqa: E402
from tests.support.programs import need_program  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def redis_program():
    return need_program("redis-server", "valkey-server")


@pytest.fixture(scope="session")
def redis_url(redis_program):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, private_redis(redis_program, Path(folder)) as url:
        yield url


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
