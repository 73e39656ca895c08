"""A split cluster in the test's process, with the official clients pointed at it."""

from contextlib import AsyncExitStack

import anthropic
import httpx
import ollama
import openai
import pytest

from tests.support import chat_models


class Apis:
    def __init__(self, cluster):
        self.cluster = cluster
        self.grpc = cluster.client
        url = f"http://{cluster.router.record.http}"
        self.http = httpx.AsyncClient(base_url=url, trust_env=False, timeout=60)
        self.ollama = ollama.AsyncClient(url, trust_env=False)
        direct = openai.DefaultAsyncHttpxClient(trust_env=False)
        self.openai = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=direct)
        direct = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        self.anthropic = anthropic.AsyncAnthropic(base_url=url, api_key="none", max_retries=0, http_client=direct)

    def recite(self, text):
        """Has the model give this answer to the next prompt."""
        dispatcher = self.cluster.dispatcher
        tokens = dispatcher.model.validator.tokenizer.backend.encode(text, add_special_tokens=False).ids
        model = chat_models.Reciter(tokens, dispatcher.model.checkpoint.vocab_size)
        for worker in self.cluster.workers:
            worker.gate.model = model

    async def close(self):
        await self.http.aclose()
        await self.ollama.close()
        await self.openai.close()
        await self.anthropic.close()


@pytest.fixture
async def start_apis(start_cluster):
    async with AsyncExitStack() as stack:

        async def start(**settings):
            apis = Apis(await start_cluster("prefill", "decode", **settings))
            stack.push_async_callback(apis.close)
            return apis

        yield start


@pytest.fixture
async def apis(start_apis):
    return await start_apis()


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    return chat_models.save_chat_model(tmp_path_factory.mktemp("qwen"), chat_models.QWEN)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return chat_models.save_chat_model(tmp_path_factory.mktemp("llama"), chat_models.LLAMA)
