"""A profile of `vllm serve`, so that the planner can choose its step size and its rates too."""

from pathlib import Path

from benchmarks.cluster.servers import VLLM_BLOCK, VLLM_CONTEXT, VLLM_KV_BYTES, VllmServer
from kvbaton.bench.profiler import Scope
from kvbaton.bench.step_timer import Limits, StepTimer, decode_points, prefill_points
from kvbaton.cluster.sizing.common import value_bytes
from kvbaton.planner.profile import Profile
from kvbaton_core.checkpoint import read_json
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.kv.format import KvFormat

PROFILED_STEP = 256


async def profile_vllm(server: VllmServer, model: Path, dtype: str, step_tokens: int, scope: Scope) -> Profile:
    """Profiles one replica. The times include the server's own overhead."""
    token_bytes = value_bytes(dtype) * parse_config(read_json(model / "config.json")).kv_values_per_token
    limits = Limits(step_tokens, VLLM_CONTEXT, VLLM_KV_BYTES // token_bytes, scope.most_prompt, scope.most_streams)
    async with server.only_replica(0) as replica:
        await replica.describe()
        timer = StepTimer(replica, limits, lambda _: None)
        rounds = [await timer.take_round() for _ in range(scope.rounds)]
    return Profile(
        model=model.name,
        device="cpu",
        kv_format=KvFormat("", "", "vllm", dtype, VLLM_BLOCK, VLLM_BLOCK * token_bytes, ""),
        kv_tokens=limits.kv_tokens,
        context_tokens=VLLM_CONTEXT,
        step_tokens=step_tokens,
        request_ms=0,
        crowding=(0, 0),
        prefill=prefill_points(rounds),
        decode=decode_points(rounds),
        transfer=[],
    )
