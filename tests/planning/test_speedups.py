"""Plans and profiles count speculation, 8-bit weights and 16-bit KV."""

import json
from dataclasses import asdict, replace

import pytest

from kvbaton.bench.cluster import Cluster
from kvbaton.bench.profiler import Scope, take_profile
from kvbaton.connection import Connection
from kvbaton.planner.layout import Layout
from kvbaton.planner.profile import Profile
from kvbaton.planner.simulator.cluster import simulate
from kvbaton.planner.speculation import speculating
from kvbaton.workloads.workload import Request
from kvbaton_core.errors import SetupError
from kvbaton_core.settings_loader import load_settings
from tests.planning.hardware import COST, FORMAT, kind
from tests.planning.test_plan_command import H100
from tests.support.engines import TOKEN_BYTES


def profile_json(prompt_ms, step_ms, **more):
    """As version 1 wrote it."""
    sizes = {"kv_tokens": 40_000, "context_tokens": 4096, "step_tokens": 256}
    return json.dumps(
        {
            "version": 1,
            "model": "toy",
            "device": "cpu",
            "kv_format": asdict(FORMAT),
            "request_ms": 1,
            "crowding": [0, 0],
        }
        | sizes
        | {
            "prefill": [{"tokens": tokens, "ms": prompt_ms * tokens} for tokens in (1, 256)],
            "decode": [{"streams": streams, "context_tokens": 32, "ms": step_ms + streams} for streams in (1, 64)],
            "transfer": [{"tokens": 256, "bytes": 256_000, "ms": 1}],
        }
        | more
    )


def test_a_stream_gains_what_its_accepted_drafts_outweigh():
    """One stream with two drafts is 13 ms of work, and gives 1 + 0.5 + 0.25 tokens."""
    run = simulate(Layout.colocated(1, speculating(kind(), 2, 0.5)), [Request(0, 4, 200)])
    assert run.outcomes[0].tpot == pytest.approx(0.013 / 1.75)


@pytest.mark.parametrize(("acceptance", "streams"), [(0, 1), (0.9, 100)])
def test_only_the_built_in_engine_backs_off(acceptance, streams):
    ours, vllm = (
        speculating(kind(kv_format=replace(FORMAT, engine=engine)), 4, acceptance).cost.seconds(streams=streams)
        for engine in ("builtin", "vllm")
    )
    assert ours == COST.seconds(streams=streams) < vllm


def test_a_plan_pairs_a_profile_of_version_1_with_one_of_8_bit_weights(plan, tmp_path):
    (tmp_path / "full.json").write_text(profile_json(1, 80))
    (tmp_path / "int8.json").write_text(profile_json(8, 10, version=2, weight_bits=8, draft_tokens=4))
    flags = ("--profile", "full.json", "--profile", "int8.json", "--gpus", 3, "--tpot", "30ms", "--json")
    unknown, known = (json.loads(plan(*flags, *more, "--out", "out")) for more in ((), ("--acceptance", 0.9)))
    assert "P cpu + " in known["best"]["layout"] and "D cpu 8-bit" in known["best"]["layout"]
    assert known["best"]["tpot_p90_ms"] < 0.8 * unknown["best"]["tpot_p90_ms"]
    assert any("--acceptance" in note for note in unknown["notes"])
    settings = load_settings(tmp_path / "out" / "settings.yaml")
    assert [settings.speedups(role) for role in settings.pools] == [(0, None, None), (4, 8, None)]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--draft-tokens", 4), "needs --acceptance"),
        (("--acceptance", 0.5), "needs --draft-tokens"),
        (("--draft-tokens", 4, "--acceptance", 70), "--acceptance should be from 0 to 1"),
        (("--draft-tokens", 17, "--acceptance", 0.5), "--draft-tokens should be from 0 to 16"),
    ],
)
def test_half_a_question_about_speculation_is_refused(plan, flags, message):
    with pytest.raises(SetupError, match=message):
        plan(*H100, "--gpus", 2, *flags)


async def test_a_profile_records_the_settings_and_asks_for_the_other_pool(start_cluster, monkeypatch):
    monkeypatch.setattr("kvbaton.bench.step_timer._POINT_SECONDS", 1e-3)
    cluster = await start_cluster(decode_draft_tokens=4, decode_weight_bits=8, kv_bits=16)
    prefill = await cluster.add_worker("prefill", kv_dtype="float16")
    decode = await cluster.add_worker("decode", kv_dtype="float16", int8=True, draft_tokens=4)
    async with Cluster(Connection.to(cluster.client.address, None, None)) as live:
        taken = await take_profile(live, Scope(decode.id, most_prompt=32, most_streams=2, rounds=1), lambda _: None)
    measured = Profile.model_validate_json(taken.model_dump_json()).worker_kind()
    assert (measured.speedups, measured.kv_bytes_per_token) == ((4, 8, 16), TOKEN_BYTES / 2)
    assert [f"--worker {prefill.id}" in note for note in live.notes] == [True]
