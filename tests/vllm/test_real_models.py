"""A split vLLM cluster against a single vLLM engine, on real weights."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from kvbaton import AsyncClient
from tests.support.engines import BLOCK, GREEDY
from tests.support.models import REAL_MODEL, downloaded
from tests.support.served import Served
from tests.support.waiting import counters

NOTES = " ".join(f"On day {day} the river rose by {day * 7 % 31} centimetres." for day in range(1, 15))
CASES = [
    ("The sky is blue because", GREEDY | {"max_tokens": 24}),
    (NOTES, GREEDY | {"max_tokens": 24, "presence_penalty": 1.5, "frequency_penalty": 1, "repetition_penalty": 1.2}),
]


def single_engine(folder, cases, answers, **arguments):
    command = [sys.executable, Path(__file__).with_name("bare_vllm.py"), folder, answers, json.dumps(arguments)]
    subprocess.run(command, input=json.dumps(cases), text=True, check=True)
    return json.loads(answers.read_text())


@pytest.mark.parametrize(("name", "transport"), [(REAL_MODEL, "ray"), ("openai-community/gpt2", "grpc")])
async def test_a_split_cluster_equals_a_single_engine(name, transport, redis_url, tmp_path):
    folder = downloaded(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    cases = [(tokenizer.encode(text).ids, sampling) for text, sampling in CASES]
    settings = {"engine": "vllm", "placement": "split", "step_tokens": 2 * BLOCK, "kv_cache": "200MB"}
    with Served(folder, transport=transport, redis_url=redis_url, **settings) as served:
        expected = single_engine(folder, cases, tmp_path / "answers.json")  # while the cluster starts
        async with AsyncClient(served.address) as client:
            answers = [await client.generate(prompt, **sampling).result() for prompt, sampling in cases]
            pools = await counters(client)

    assert len(cases[-1][0]) > 2 * settings["step_tokens"]
    assert [answer.choices[0].token_ids for answer in answers] == expected
    assert pools["prefill"]["prompt_tokens_computed"] == sum(len(prompt) for prompt, _ in cases)
    assert pools["prefill"]["tokens_generated"] == len(cases)
    assert (pools["decode"]["prompt_tokens_computed"], pools["decode"]["tokens_generated"]) == (0, 23 * len(cases))
    assert pools["decode"]["kv_bytes_received"] == pools["prefill"]["kv_bytes_sent"] > 0
