"""Pools with settings of their own: those that work together, and those that are refused."""

import asyncio
import json

import httpx
import jsonschema
import psutil
import pytest
import torch
import transformers

from kvbaton import AsyncClient
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.factory import load_engine
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.errors import SetupError
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.engines import BLOCK, GREEDY, STEP_TOKENS, TOKEN_BYTES, prompt_of, run_alone
from tests.support.models import VOCAB_SIZE, Reference, byte_tokenizer, save_tiny_model
from tests.support.programs import need_nixl
from tests.support.request_kinds import KINDS
from tests.support.served import Served, refusal, survivors
from tests.support.waiting import counters, eventually

CONTEXT = 2048
SMALL = {
    "engine": "vllm",
    "placement": "split",
    "step_tokens": STEP_TOKENS,
    "kv_cache": (CONTEXT + BLOCK) * TOKEN_BYTES,
}
PROMPT = prompt_of(3 * STEP_TOKENS, "pools")


async def assert_streams_outlive(process, client, *more_kinds):
    long_name = {"type": "string", "pattern": "^[a-z]{90,99}$"}
    kinds = [KINDS[name] | {"max_tokens": 100} for name in ("greedy", "penalties", "two choices")]
    kinds += [KINDS["schema"] | {"json_schema": long_name}, *more_kinds]
    calm = await asyncio.gather(*(client.generate(PROMPT, **kind).result() for kind in kinds))
    streams = [client.generate(PROMPT, **kind) for kind in kinds]
    for stream in streams * 5:
        await anext(stream)
    process.kill()
    for stream, expected in zip(streams, calm, strict=True):
        answer = await stream.result()
        assert (answer.choices, answer.timings.migrations) == (expected.choices, 1)


async def assert_echo_is_scored(served, reference):
    request = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 4, "n": 2} | GREEDY
    async with httpx.AsyncClient(trust_env=False, timeout=60) as http:
        answer = (await http.post(f"http://{served.http_address}/v1/completions", json=request)).json()
    tokens = PROMPT + reference.greedy(PROMPT, 4)
    expected = reference.logprobs(tokens)[range(len(tokens) - 1), tokens[1:]]
    for choice in answer["choices"]:
        assert choice["logprobs"]["token_logprobs"] == pytest.approx([None, *expected], abs=1e-3)
    assert (answer["timings"]["placement"], answer["timings"]["cache_n"]) == ("split", 0)


async def assert_an_evicted_conversation_is_restored(client, reference):
    """The answer comes from the decode worker's pages, and the prompt from the prefill worker's."""
    prompt = prompt_of(3 * BLOCK + 4, "returns")
    turn = prompt + (await client.generate(prompt, max_tokens=BLOCK, **GREEDY).result()).choices[0].token_ids + [1]

    async def is_saved():
        return sum(worker["store_tokens_saved"] for worker in (await client.status())["workers"]) >= 4 * BLOCK

    await eventually(is_saved)
    await client.generate(prompt_of(CONTEXT - 2, "takes every page"), max_tokens=2).result()
    answer = await client.generate(turn, max_tokens=16, **GREEDY).result()
    assert (answer.choices[0].token_ids, answer.timings.restored_n) == (reference.greedy(turn, 16), 4 * BLOCK)


async def test_two_ranks_each_move_their_own_shard_and_streams_outlive_one(
    tiny_model, reference, only_engine, tmp_path
):
    sampling = {"seed": 11, "temperature": 0.9, "presence_penalty": 1, "max_tokens": 16, "n": 2}
    adapter, tuned = save_adapter(tmp_path / "adapter", tiny_model), GREEDY | {"model": "tuned", "max_tokens": 100}
    settings = {"vllm_args": json.dumps({"tensor_parallel_size": 2}), "kv_store": tmp_path / "store"}
    with Served(tiny_model, lora=f"tuned={adapter}", **settings, **SMALL) as served:
        async with AsyncClient(served.address) as client:
            await assert_an_evicted_conversation_is_restored(client, reference)
            greedy = await client.generate(PROMPT, max_tokens=16, **GREEDY).result()
            seeded = await client.generate(PROMPT[:-1], ignore_eos=True, **sampling).result()
            adapted = await client.generate(PROMPT, **tuned).result()
            pools = await counters(client)
            await assert_echo_is_scored(served, reference)
            processes = served.descendants()
            ranks = {role: psutil.Process(pools[role]["pid"]).children() for role in pools}
            sockets = {role: [rank.net_connections() for rank in ranks[role]] for role in pools}
            victim = next(rank for rank in ranks["decode"] if rank.net_connections())
            await assert_streams_outlive(victim, client, tuned)
        served.wait_for(f"decode worker {pools['decode']['id']} died")

    assert greedy.choices[0].token_ids == reference.greedy(PROMPT, 16)
    assert adapted.choices[0].token_ids == AdaptedReference(tiny_model, adapter).greedy(PROMPT, 100)
    assert (adapted.timings.placement, adapted.timings.cache_n) == ("split", 0)
    assert [choice.token_ids for choice in seeded.choices] == run_alone(only_engine, PROMPT[:-1], **sampling)
    assert (greedy.timings.transfer_bytes, seeded.timings.transfer_bytes) == (
        4 * BLOCK * TOKEN_BYTES,
        BLOCK * TOKEN_BYTES,
    )
    assert (pools["decode"]["prompt_tokens_computed"], pools["decode"]["transfers_failed"]) == (0, 0)

    listening = [
        {socket.laddr for socket in rank if socket.status == psutil.CONN_LISTEN} for rank in sockets["prefill"]
    ]
    calling = [{socket.raddr for socket in rank} for rank in sockets["decode"]]
    assert sum(bool(ours & theirs) for ours in listening for theirs in calling) == 2
    assert all(address.ip.endswith("127.0.0.1") for rank in listening for address in rank)
    assert survivors(processes) == []


async def test_a_worker_that_pulls_through_nixl_has_tiers_too(tiny_model, reference, tmp_path):
    need_nixl()
    with Served(tiny_model, transport="nixl", prefill=0, kv_store=tmp_path, **SMALL) as served:
        async with AsyncClient(served.address) as client:
            await assert_an_evicted_conversation_is_restored(client, reference)
            assert (await counters(client))["decode"]["kv_format"]["direct"]


async def test_the_decode_pool_alone_can_speculate(tiny_model, reference):
    with Served(tiny_model, decode_draft_tokens=3, **SMALL) as served:
        async with AsyncClient(served.address) as client:
            # These penalties reward repeating, so that drafts are accepted.
            repetitive = GREEDY | {"max_tokens": 60, "presence_penalty": -2, "frequency_penalty": -2, "logprobs": 1}
            drafted = await client.generate(PROMPT, **repetitive).result()
            decode = (await counters(client))["decode"]
            plain = await client.generate(PROMPT, max_tokens=60, **GREEDY).result()
            # vLLM cannot bias while it speculates, so the prefill worker runs this one whole.
            biased = await client.generate(PROMPT, logit_bias={0: 0}, **repetitive).result()
            # Drafts repeat what came before, so some of them run past the end of a string.
            rows = {"type": "array", "items": {"type": "string", "pattern": "^[ab]{5}$"}, "minItems": 6, "maxItems": 6}
            shaped = await client.generate(PROMPT, json_schema=rows, temperature=0).result()

    jsonschema.validate(json.loads(shaped.text), rows)
    assert (shaped.timings.placement, shaped.timings.migrations) == ("split", 0)
    assert plain.choices[0].token_ids == reference.greedy(PROMPT, 60)
    assert drafted.choices[0].token_ids == biased.choices[0].token_ids
    assert (drafted.timings.placement, biased.timings.placement) == ("split", "colocated")
    assert [entry.chosen.token_id for entry in drafted.choices[0].logprobs] == drafted.choices[0].token_ids
    assert (decode["prompt_tokens_computed"], decode["tokens_recomputed"]) == (0, 0)
    assert decode["steps"] < 40
    assert drafted.timings.draft_n >= drafted.timings.draft_n_accepted >= 59 - decode["steps"]


def test_pools_whose_pages_differ_are_refused_at_start(tiny_model):
    pools = ("--kv-cache", "8MiB", "--decode-vllm-args", "{dtype: bfloat16}")
    line = refusal("--model", tiny_model, "--engine", "vllm", *pools)
    assert "the prefill and decode pools cannot pair: kv_dtype differs (float32 and bfloat16)" in line


def test_an_override_of_the_model_is_part_of_the_format(tiny_model, only_engine, monkeypatch):
    from kvbaton_core.engine.vllm.startup import _describe

    monkeypatch.setattr(only_engine._core.vllm_config.model_config, "hf_overrides", {"rms_norm_eps": 0.1})
    overridden = _describe(only_engine._core, Checkpoint.open(tiny_model), VllmOptions({}))
    assert only_engine.kv_format.mismatch(overridden) == 'overrides differs ({} and {"rms_norm_eps": 0.1})'


def test_a_misspelt_argument_is_named(tiny_model):
    with pytest.raises(SetupError, match=r"has no argument max_num_seq; did you mean max_num_seqs\?"):
        load_engine(Checkpoint.open(tiny_model), VllmOptions({"max_num_seq": 8}))


async def test_a_cache_that_cannot_be_moved_is_not_split_and_still_serves(tmp_path):
    folder = save_tiny_model(
        tmp_path, "Ministral", sliding_window=2 * BLOCK, layer_types=["sliding_attention", "full_attention"]
    )
    with Served(folder, **SMALL | {"placement": "auto", "transport": "grpc"}) as served:
        async with AsyncClient(served.address) as client:
            answer = await client.generate(PROMPT, max_tokens=16, **GREEDY).result()
            await counters(client)
        assert "No request will be split, since this model's KV cannot be moved: its sliding-window" in served.output
    expected = Reference(folder).greedy(PROMPT, 16)
    assert (answer.choices[0].token_ids, answer.timings.placement) == (expected, "colocated")
    assert len(set(expected)) > 8


async def test_a_state_space_model_serves_colocated(tmp_path):
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "state_size": 16, "n_groups": 1, "num_hidden_layers": 2}
    model = transformers.Mamba2ForCausalLM(transformers.Mamba2Config(vocab_size=VOCAB_SIZE, **shape))
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    with Served(tmp_path, engine="vllm", placement="colocated", prefill=0, kv_cache="64MiB") as served:
        async with AsyncClient(served.address) as client:
            answer = await client.generate(PROMPT, max_tokens=8, **GREEDY).result()
            await counters(client)
    tokens = answer.choices[0].token_ids
    assert tokens == Reference(tmp_path).logits(PROMPT + tokens[:-1])[-8:].argmax(-1).tolist()
