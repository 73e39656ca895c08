"""What a model's config.json shows of its KV, before any engine has loaded it."""

from typing import Any

from kvbaton_core.settings import Settings

_STATE_SPACE_KEYS = ("mamba", "ssm_", "linear_conv", "linear_attn", "conv_kernel", "conv_L_cache")
_MIXED_LAYER_KEYS = ("sliding_window_pattern", "attention_chunk_size")
STATE_SPACE, SLIDING_WINDOW = "the model has state-space layers", "the model has sliding-window layers"


def why_not_whole_pages(config: dict[str, Any], vllm_arguments: dict[str, Any]) -> str | None:
    """Returns why vLLM would not keep a page of every layer for every token, or None if it would."""
    config = _with_text_section(config)
    if any(name.startswith(_STATE_SPACE_KEYS) for name in config):
        return STATE_SPACE
    window = config.get("use_sliding_window", True) and config.get("sliding_window")
    local = [kind != "full_attention" for kind in config.get("layer_types") or ()]
    if not (any(local) if local else window or config.get("attention_chunk_size")):
        return None
    if vllm_arguments.get("disable_sliding_window") or vllm_arguments.get("disable_hybrid_kv_cache_manager"):
        return None
    return SLIDING_WINDOW


def why_no_tiers(settings: Settings, config: dict[str, Any]) -> str | None:
    """Returns why this model's KV cannot be kept in a tier, with the remedy if there is one, or None if it can."""
    for role in settings.pools if settings.engine == "vllm" else ():
        arguments = settings.vllm_arguments(role)
        if arguments.get("enable_prefix_caching") in (False, "false"):
            return "vLLM's prefix cache is off; drop the vLLM argument enable_prefix_caching"
        if arguments.get("scheduling_policy") == "priority":  # it may preempt a request that it has just scheduled
            return "vLLM's priority policy can cache KV that it never computes; drop the argument scheduling_policy"
        if reason := why_not_whole_pages(config, arguments):
            return f"{reason}; set the vLLM argument {_window_remedy(config)}" if reason == SLIDING_WINDOW else reason
    return None


def token_kv_bytes(config: dict[str, Any], dtype: str) -> int:
    """Returns the size of a token's KV in all layers, or 0 if the config does not say."""
    config, width = _with_text_section(config), 4 if dtype == "float32" else 1 if "fp8" in dtype else 2
    try:
        if latent := config.get("kv_lora_rank"):
            return width * int(config["num_hidden_layers"] * (latent + config["qk_rope_head_dim"]))
        heads = config["num_attention_heads"]
        head_size = config.get("head_dim") or config["hidden_size"] // heads
        return width * int(2 * config["num_hidden_layers"] * (config.get("num_key_value_heads") or heads) * head_size)
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 0


def _window_remedy(config: dict[str, Any]) -> str:
    config = _with_text_section(config)
    if "full_attention" in (config.get("layer_types") or ()) or any(map(config.get, _MIXED_LAYER_KEYS)):
        return "disable_hybrid_kv_cache_manager, for more KV memory"
    return "disable_sliding_window, which cuts the context to the window"


def _with_text_section(config: dict[str, Any]) -> dict[str, Any]:
    return config | (config.get("text_config") or {})
