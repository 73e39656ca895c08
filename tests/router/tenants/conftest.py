"""A cluster with two routers and the keys of three tenants."""

import logging
from contextlib import AsyncExitStack

import httpx
import pytest

from kvbaton_core.tenants import TenantFile
from kvbaton_core.usage import UsageFile
from tests.support.waiting import eventually

KEYS = {"sales": ["sales-key", "sales-key-2"], "=cmd()": ["odd-key"], "": ["own-key"]}
CHAT = {"messages": [{"role": "user", "content": "private words"}], "max_tokens": 2}
QUESTIONS = {name: {"type": "noul", "instructions": name} for name in "abc"}
CALLS = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": {"prompt": ["private", "words"], "max_tokens": 2, "n": 2},
    "/v1/messages": CHAT,
    "/v1/responses": {"input": "private words", "max_output_tokens": 16},
    "/api/chat": {"messages": CHAT["messages"], "options": {"num_predict": 2}},
    "/v1/systemone": {"state": "private words", "questions": QUESTIONS},
}


class Site:
    def __init__(self, cluster, routers, http):
        self.cluster, self.routers, self.http = cluster, routers, http
        self.gate = cluster.workers[0].gate
        self.clients = [cluster.client_with("sales-key", router) for router in routers]

    def limit(self, **policy):
        for router in self.routers:
            router.dispatcher.tenants.use(TenantFile(tenants={"sales": policy}))

    def url(self, path="", router=0):
        return f"http://{self.routers[router].record.http}{path}"

    def post(self, path, router=0, key="sales-key", **fields):
        return self.http.post(self.url(path, router), json=CALLS[path] | fields, headers={"x-api-key": key})

    def generate(self, prompt_tokens=4, router=0, max_tokens=2, **options):
        return self.clients[router].generate([5] * prompt_tokens, max_tokens=max_tokens, ignore_eos=True, **options)

    async def has_open(self, count):
        await eventually(lambda: sum(router.dispatcher.active_requests for router in self.routers) == count)


@pytest.fixture
async def start_site(start_cluster, tmp_path):
    async with AsyncExitStack() as stack:

        async def start(roles=("decode",), **settings):
            cluster = await start_cluster(*roles, api_key=KEYS, routers=2, **settings)
            routers = [cluster.router, await cluster.add_router()]
            for router in routers:
                router.dispatcher.usage.store = UsageFile(tmp_path / "usage.sqlite")
            return Site(
                cluster, routers, await stack.enter_async_context(httpx.AsyncClient(trust_env=False, timeout=60))
            )

        yield start


@pytest.fixture
async def site(start_site):
    return await start_site()


@pytest.fixture
def access_lines(caplog):
    """Returns the fields of the lines since the last call, once there are so many."""
    caplog.set_level(logging.INFO, "kvbaton.access")

    async def take(count):
        def lines():
            return [record.fields for record in caplog.records if record.name == "kvbaton.access"]

        await eventually(lambda: len(lines()) >= count)
        found = lines()
        caplog.clear()
        assert len(found) == count
        return found

    return take
