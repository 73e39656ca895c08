"""The settings that put a planned layout to work."""

import math
from dataclasses import replace
from typing import Any

import yaml

from kvbaton.planner.goodput import Result
from kvbaton.planner.hardware.devices import PRESETS
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.tiers import size_text
from kvbaton_core.settings import Settings

ROUTER_TOKENS_PER_SECOND = 5000  # assumed, since routers are not simulated
USUAL_STORE = "~/.kvbaton/kv-store"
_HEADROOM = 1.25
_LEAST_STREAMS = 256
_HEADING = "# From `kvbaton plan`. Give it to `kvbaton serve --config`.\n"
_FOR_RAY_UP = """
# For `ray up`, save it as deploy/settings.yaml and uncomment these, or only the hosts themselves can reach the routers.
# host: 0.0.0.0
# api_key_file: ~/.kvbaton/api-keys
"""


def settings_text(plan: Plan, result: Result, store: str | None = None) -> str:
    """Returns the settings file for the result's layout, which must be one that can be served."""
    layout, kind, scenario, usual = result.layout, result.layout.decode_kind, plan.scenario, Settings.model_fields
    rate = plan.served_rate(result)
    if scaling := plan.scaling:  # routers are not scaled, so their settings are for the peak
        layout, rate, scaled = scaling.bounds.fit(layout), scaling.peak_rate, scaling.scaled
        result = replace(result, most_open=scaled.most_open, most_streams=max(result.most_streams, scaled.most_streams))
    tokens_per_second = rate * (scenario.mean_request(layout).steps + 1)
    routers = min(256, math.ceil(tokens_per_second / ROUTER_TOKENS_PER_SECOND))
    settings: dict[str, Any] = {
        "version": 1,
        "model": plan.inputs.model_name,
        "engine": kind.kv_format.engine,
        "placement": layout.placement,
        "prefill": layout.prefill,
        "decode": layout.decode,
        "step_tokens": layout.prefill_kind.step_tokens,
        "ttft": scenario.targets.ttft,
        "tpot": scenario.targets.tpot,
        "routers": routers,
        "max_requests": max(usual["max_requests"].default, math.ceil(_HEADROOM * result.most_open / routers)),
    }
    if scaling:
        settings |= {"min_workers": scaling.bounds.min_workers, "max_workers": scaling.bounds.max_workers}
    if kind.gap_growth:  # `step_tokens` alone would turn pacing off
        settings["gap_growth"] = kind.gap_growth
    if layout.is_split and kind.kv_format.direct:
        settings["transport"] = "nixl"  # under vLLM, `auto` picks it only for KV that nothing else can move
    speedups = {name: value for name, value in kind.speedups._asdict().items() if value}
    if kind.speedups.weight_bits and not layout.prefill_kind.speedups.weight_bits:
        speedups["decode_weight_bits"] = speedups.pop("weight_bits")
    if kind.speedups.draft_tokens and layout.is_split and not kind.kv_format.state_bytes:
        # Under vLLM, that leaves a pool for what speculation rules out. Drafts change a state's shape, though.
        speedups["decode_draft_tokens"] = speedups.pop("draft_tokens")
    settings |= speedups
    if layout.tiers.host_bytes:
        settings["kv_host_cache"] = size_text(layout.tiers.host_bytes)
    if layout.tiers.store_bytes:
        settings |= {"kv_store": store or USUAL_STORE, "kv_store_size": size_text(layout.tiers.store_bytes)}
    if scenario.queue_seconds > usual["max_queue_seconds"].default:
        settings["max_queue_seconds"] = scenario.queue_seconds
    if kind.kv_format.engine == "vllm":
        settings |= _vllm_settings(plan, result)
    if layout.prefill_kind.device != kind.device:
        for pool, name in (("prefill", layout.prefill_kind.device), ("decode", kind.device)):
            settings[f"{pool}_hosts"] = [f"accelerator={PRESETS[name].ray_name if name in PRESETS else name}"]
    return _HEADING + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True) + _FOR_RAY_UP


def _vllm_settings(plan: Plan, result: Result) -> dict[str, Any]:
    """Returns each pool's GPUs and arguments. `max_model_len` is left to vLLM, which alone knows what memory holds."""
    kinds = {"prefill": result.layout.prefill_kind, "decode": result.layout.decode_kind}
    pools = {role: _vllm_arguments(plan, result, kind) for role, kind in kinds.items()}
    settings: dict[str, Any] = {}
    if any(kind.devices > 1 for kind in kinds.values()):
        for role, kind in kinds.items():
            if plan.inputs.model:
                settings[f"{role}_gpus"] = kind.devices
            else:  # a profile's ranks may be on a CPU
                pools[role]["tensor_parallel_size"] = kind.devices
    settings["vllm_args"] = {
        name: value for name, value in pools["prefill"].items() if pools["decode"].get(name) == value
    }
    for role, arguments in pools.items():
        if own := {name: value for name, value in arguments.items() if name not in settings["vllm_args"]}:
            settings[f"{role}_vllm_args"] = own
    return settings


def _vllm_arguments(plan: Plan, result: Result, kind: WorkerKind) -> dict[str, Any]:
    streams = max(_LEAST_STREAMS, 1 << math.ceil(math.log2(_HEADROOM * max(1, result.most_streams))))
    # vLLM does not start with more streams than a step has tokens, or than its memory has room for states.
    state_bytes, kv_dtype = kind.kv_format.state_bytes, kind.kv_format.kv_dtype
    states = max(1, int(kind.kv_tokens * kind.kv_bytes_per_token / state_bytes)) if state_bytes else streams
    has_own_step = kind.step_tokens != result.layout.prefill_kind.step_tokens
    arguments = {
        "max_num_seqs": min(streams, kind.step_tokens, states),
        "max_num_batched_tokens": has_own_step and kind.step_tokens,
        "enable_expert_parallel": kind.expert_ranks > 1,
        "kv_cache_dtype": kv_dtype.startswith("fp8") and kv_dtype,
        "quantization": plan.inputs.quantizes and "fp8",
    }
    return {name: value for name, value in arguments.items() if value}
