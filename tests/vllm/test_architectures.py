"""Today's architectures through `kvbaton serve`: split, whole, and against `transformers`.

docs/vllm.md has the results. Each case starts a cluster, so those marked `models` are left to their own target.
"""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest

from kvbaton import AsyncClient
from kvbaton.bench.cluster import Cluster
from kvbaton.connection import Connection
from tests.support.architectures import DEEPSEEK_V3, GEMMA_3, GPT_OSS, LLAMA, NEMOTRON_H, QWEN3_5, QWEN3_MOE
from tests.support.engines import BLOCK, GREEDY, prompt_of
from tests.support.served import Served
from tests.support.waiting import counters

PROMPT_TOKENS, ANSWER_TOKENS = 300, 16  # past a step, several windows, and the largest page of a state-space model
SMALL = {"engine": "vllm", "placement": "split", "step_tokens": 192, "kv_cache": "128MiB"}
TOLERANCE = {"float32": 1e-3, "bfloat16": 0.25}  # of a log probability, against `transformers` in float32
TWO_RANKS = {"tensor_parallel_size": 2}
EXPERT_PARALLEL = TWO_RANKS | {"enable_expert_parallel": True, "worker_cls": "expert_parallel.Worker"}


def case(name, architecture, transport, asked="auto", in_ci=False, **vllm_args):
    """Returns a row of the table. `transport` is the one that the cluster must use when it is set to `asked`."""
    marks = () if in_ci else pytest.mark.models
    return pytest.param(architecture, asked, transport, vllm_args, id=name, marks=marks)


CASES = [
    case("llama", LLAMA, "ray"),
    case("qwen3_moe", QWEN3_MOE, "ray"),
    case("qwen3_moe-expert_parallel", QWEN3_MOE, "grpc", **EXPERT_PARALLEL),
    case("deepseek_v3", DEEPSEEK_V3, "ray", in_ci=True),
    case("deepseek_v3-nixl", DEEPSEEK_V3, "nixl", asked="nixl"),
    case("deepseek_v3-two_ranks", DEEPSEEK_V3, "grpc", **TWO_RANKS),
    case("gemma3", GEMMA_3, "nixl", in_ci=True),
    case("gpt_oss", GPT_OSS, "nixl"),
    case("qwen3_5", QWEN3_5, "nixl", in_ci=True, worker_cls="plain_convolution.Worker"),
    case("nemotron_h", NEMOTRON_H, "nixl"),
]


def stand_ins(architecture, vllm_args):
    """Returns the environment that lets workers import a stand-in, for the cases that need one."""
    needed = "worker_cls" in vllm_args or ("vision_config" in architecture.config and not find_spec("torchvision"))
    paths = [str(Path(__file__).with_name("stand_ins")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))} if needed else {}


@pytest.mark.parametrize(("architecture", "asked", "transport", "vllm_args"), CASES)
async def test_a_split_answer_equals_the_whole_one(architecture, asked, transport, vllm_args, tmp_path):
    folder, vllm_args = architecture.save(tmp_path), architecture.vllm_args | vllm_args
    first, second = prompt_of(PROMPT_TOKENS, "first"), prompt_of(PROMPT_TOKENS, "second")
    settings = SMALL | {"transport": asked, "vllm_args": json.dumps(vllm_args)}
    with Served(folder, env=stand_ins(architecture, vllm_args), **settings) as served:
        async with AsyncClient(served.address) as client, Cluster(Connection.to(served.address, None, None)) as admin:

            async def answer(prompt, placement):
                # Whole requests go to the prefill worker, whose cache holds nothing that was transferred.
                workers = [(await counters(client))["prefill"]["id"]] if placement == "colocated" else []
                async with admin.pinned(placement, workers):
                    return await client.generate(prompt, max_tokens=ANSWER_TOKENS, logprobs=0, **GREEDY).result()

            # In both orders, so that each placement meets an empty prefix cache once.
            split = [await answer(first, "split")]
            whole = [await answer(first, "colocated"), await answer(second, "colocated")]
            split.append(await answer(second, "split"))
            decode = (await counters(client))["decode"]
            assert (await client.status())["transport"] == transport

    assert [each.choices[0].token_ids for each in split] == [each.choices[0].token_ids for each in whole]
    assert [each.timings.placement for each in split + whole] == ["split", "split", "colocated", "colocated"]
    assert all(each.timings.transfer_bytes > 0 for each in split)
    assert (decode["prompt_tokens_computed"], decode["tokens_recomputed"], decode["transfers_failed"]) == (0, 0, 0)
    assert decode["tokens_generated"] == 2 * (ANSWER_TOKENS - 1)

    tolerance = TOLERANCE[vllm_args.get("dtype", "float32")]
    for prompt, each in zip([first, second] * 2, split + whole, strict=True):
        tokens, served_logprobs = each.choices[0].token_ids, [row.chosen.logprob for row in each.choices[0].logprobs]
        expected = architecture.logprobs(folder, prompt, tokens)
        assert served_logprobs == pytest.approx(expected[range(ANSWER_TOKENS), tokens].tolist(), abs=tolerance)
        assert served_logprobs == pytest.approx(expected.amax(-1).tolist(), abs=tolerance)

    # The control: the same comparison fails if the first page alone holds another prompt's KV.
    mistaken = architecture.logprobs(folder, first[:BLOCK] + second[BLOCK:], tokens)
    assert served_logprobs[1:] != pytest.approx(mistaken[range(ANSWER_TOKENS), tokens].tolist()[1:], abs=tolerance)
