"""SmolVLM in a split cluster, against a single vLLM engine that reads the same chats by itself."""

import base64
import json

import anthropic
import ollama
import openai
import psutil
import pytest

from kvbaton import AsyncClient, KvbatonError
from tests.support.engines import BLOCK, GREEDY
from tests.support.images import picture
from tests.support.models import downloaded
from tests.support.served import Served
from tests.support.waiting import counters
from tests.vllm.test_real_models import single_engine

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"mm_processor_kwargs": {"size": {"longest_edge": 512}}}  # by default an image is 17, and each takes seconds
PREFACE = "Below are some simple drawings, each of one shape on a plain background. " * 3
QUESTION = "What colour is the shape?"
RED, BLUE = picture("red"), picture("blue", mode="RGBA", background=(0, 0, 0, 0))
CASES = [([PREFACE, RED, QUESTION], 12), ([PREFACE, BLUE, QUESTION], 12), ([PREFACE, RED, BLUE, "Describe both."], 64)]


def encoded(file):
    return base64.b64encode(file).decode()


def url(file):
    return f"data:image/png;base64,{encoded(file)}"


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def openai_chat(parts):
    def part(it):
        return (
            {"type": "text", "text": it}
            if isinstance(it, str)
            else {"type": "image_url", "image_url": {"url": url(it)}}
        )

    return user(*map(part, parts))


def through_each_api(address, file):
    """Returns what each HTTP API says of the image."""
    gpt = openai.OpenAI(base_url=f"http://{address}/v1", api_key="none")
    claude = anthropic.Anthropic(base_url=f"http://{address}", api_key="none")
    source = {"type": "base64", "media_type": "image/png", "data": encoded(file)}
    inputs = user({"type": "input_image", "image_url": url(file)}, {"type": "input_text", "text": QUESTION})
    blocks = user({"type": "image", "source": source}, {"type": "text", "text": QUESTION})
    turn, options = {"role": "user", "content": QUESTION, "images": [file]}, {"temperature": 0, "num_predict": 16}
    with gpt, claude:
        chat = gpt.chat.completions.create(
            model="", messages=openai_chat([file, QUESTION]), max_tokens=16, temperature=0
        )
        return [
            chat.choices[0].message.content,
            gpt.responses.create(model="", input=inputs, max_output_tokens=16, temperature=0).output_text,
            claude.messages.create(model="", messages=blocks, max_tokens=16, extra_body={"temperature": 0})
            .content[0]
            .text,
            ollama.Client(address).chat(MODEL, [turn], options=options).message.content,
        ]


async def test_a_split_cluster_equals_a_single_engine_on_images(redis_url, tmp_path):
    folder = downloaded(MODEL)
    cases = [(openai_chat(parts), GREEDY | {"max_tokens": count}) for parts, count in CASES]
    settings = {"engine": "vllm", "placement": "split", "step_tokens": 3 * BLOCK, "kv_cache": "200MB"}
    with Served(MODEL, redis_url=redis_url, vllm_args=json.dumps(ONE_TILE), **settings) as served:
        expected = single_engine(folder, cases, tmp_path / "answers.json", **ONE_TILE)  # while the cluster starts
        async with AsyncClient(served.address) as client:

            def ask(parts, count):
                return client.chat(user(*parts), max_tokens=count, **GREEDY)

            red, blue, both, again = [await ask(*case).result() for case in (*CASES, CASES[0])]
            with pytest.raises(KvbatonError, match=r"image 1 cannot be read: .*truncated"):
                await ask([RED[: len(RED) // 2], QUESTION], 1).result()
            said = through_each_api(served.http_address, RED)
            pools = await counters(client)

            moved = ask(*CASES[2])
            for _ in range(3):
                await anext(moved)
            psutil.Process(pools["decode"]["pid"]).kill()
            moved = await moved.result()

    assert [each.choices[0].token_ids for each in (red, blue, both)] == expected
    assert "red" in red.choices[0].text.lower()
    assert "blue" in blue.choices[0].text.lower()
    assert (pools["decode"]["prompt_tokens_computed"], pools["decode"]["transfers_failed"]) == (0, 0)

    assert blue.usage.prompt_tokens == red.usage.prompt_tokens
    assert (red.usage.cached_tokens, blue.usage.cached_tokens) == (0, BLOCK)  # the preface
    assert (again.choices, again.usage.cached_tokens) == (red.choices, (red.usage.prompt_tokens - 1) // BLOCK * BLOCK)

    assert (moved.choices, moved.timings.migrations) == (both.choices, 1)
    assert len(set(said)) == 1
    assert "red" in said[0].lower()
