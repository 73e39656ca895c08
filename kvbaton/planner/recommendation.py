"""The settings that put a planned layout to work."""

import math
from typing import Any

import yaml

from kvbaton.planner.goodput import Result, Scenario
from kvbaton.planner.hardware.devices import PRESETS
from kvbaton.planner.tier_report import size_text
from kvbaton_core.settings import Settings

_ROUTER_TOKENS_PER_SECOND = 5000  # assumed, since routers are not simulated
_HEADROOM = 1.25
USUAL_STORE = "~/.kvbaton/kv-store"
_HEADING = "# From `kvbaton plan`. Give it to `kvbaton serve --config`.\n"
_FOR_RAY_UP = """
# For `ray up`, save it as deploy/settings.yaml and uncomment these, or only the hosts themselves can reach the routers.
# host: 0.0.0.0
# api_key_file: ~/.kvbaton/api-keys
"""


def settings_text(
    result: Result, scenario: Scenario, model: str, quantization: str | None, rate: float, store: str | None = None
) -> str:
    layout, kind, usual = result.layout, result.layout.decode_kind, Settings.model_fields
    routers = min(256, math.ceil(rate * (scenario.mean_request(layout).steps + 1) / _ROUTER_TOKENS_PER_SECOND))
    settings: dict[str, Any] = {
        "version": 1,
        "model": model,
        "engine": kind.kv_format.engine,
        "placement": layout.placement,
        "prefill": layout.prefill,
        "decode": layout.decode,
        "step_tokens": kind.step_tokens,
        "ttft": scenario.targets.ttft,
        "tpot": scenario.targets.tpot,
        "routers": routers,
        "max_requests": max(usual["max_requests"].default, math.ceil(_HEADROOM * result.most_open / routers)),
    }
    if layout.is_split and kind.kv_format.direct:
        settings["transport"] = "nixl"  # under vLLM, `auto` picks it only for KV that nothing else can move
    speedups = {name: value for name, value in kind.speedups._asdict().items() if value}
    if kind.speedups.weight_bits and not layout.prefill_kind.speedups.weight_bits:
        speedups["decode_weight_bits"] = speedups.pop("weight_bits")
    if kind.speedups.draft_tokens and layout.is_split:  # under vLLM, that leaves a pool for what speculation rules out
        speedups["decode_draft_tokens"] = speedups.pop("draft_tokens")
    settings |= speedups
    if layout.tiers.host_bytes:
        settings["kv_host_cache"] = size_text(layout.tiers.host_bytes)
    if layout.tiers.store_bytes:
        settings |= {"kv_store": store or USUAL_STORE, "kv_store_size": size_text(layout.tiers.store_bytes)}
    if scenario.queue_seconds > usual["max_queue_seconds"].default:
        settings["max_queue_seconds"] = scenario.queue_seconds
    if kind.kv_format.engine == "vllm":
        streams = min(kind.step_tokens, max(256, 1 << math.ceil(math.log2(_HEADROOM * max(1, result.most_streams)))))
        settings["vllm_args"] = {"max_num_seqs": streams, "max_model_len": kind.context}
        if quantization:
            settings["vllm_args"]["quantization"] = quantization
        if kind.devices > 1:
            settings |= {"prefill_gpus": kind.devices, "decode_gpus": kind.devices}
    if layout.prefill_kind.device != kind.device:
        for pool, name in (("prefill", layout.prefill_kind.device), ("decode", kind.device)):
            settings[f"{pool}_hosts"] = [f"accelerator={PRESETS[name].ray_name if name in PRESETS else name}"]
    return _HEADING + yaml.safe_dump(settings, sort_keys=False, allow_unicode=True) + _FOR_RAY_UP
