from contextlib import AsyncExitStack

import pytest

from tests.router.http.conftest import Apis
from tests.support.embeddings import add_embedding_worker, save_embedding_model


@pytest.fixture(scope="session")
def embedding_model(tmp_path_factory):
    return save_embedding_model(tmp_path_factory.mktemp("embedding"))


@pytest.fixture
async def start_apis(start_cluster, embedding_model):
    """Starts a cluster whose only model embeds, with the official clients pointed at it."""
    async with AsyncExitStack() as stack:

        async def start(model=embedding_model, workers=1, options=None, **settings):
            cluster = await start_cluster(model=model, task="embed", placement="colocated", **settings)
            for _ in range(workers):
                await add_embedding_worker(cluster, **options or {})
            stack.push_async_callback((apis := Apis(cluster)).close)
            return apis

        yield start


@pytest.fixture
async def apis(start_apis):
    return await start_apis()
