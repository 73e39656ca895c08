"""Today's architectures as checkpoints small enough for a test, with random weights and the byte tokenizer.

Each config has the keys of the published one, in the same places, and leaves out what that leaves out. Widths, depths
and windows are shrunk, token ids are the byte tokenizer's, and no weight is quantized.
"""

import copy
import json
from dataclasses import dataclass, field

import torch
import transformers

from tests.support.models import BOS, EOS, VOCAB_SIZE, byte_tokenizer

WINDOW = 64  # two pages, so that a test's prompt leaves several behind it
_TOKENS = {"vocab_size": VOCAB_SIZE, "bos_token_id": BOS, "eos_token_id": EOS}
_SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
_USUAL = {"attention_bias": False, "hidden_act": "silu", "tie_word_embeddings": False, "torch_dtype": "bfloat16"}


@dataclass(frozen=True)
class Architecture:
    source: str
    """The published model whose config this follows."""
    config: dict
    vllm_args: dict = field(default_factory=dict)
    """What vLLM's CPU build needs for it, beyond kvbaton's defaults."""

    def save(self, folder, seed=0):
        """Writes the checkpoint, and returns its folder."""
        torch.manual_seed(seed)
        model = self._model_class(transformers.AutoConfig.for_model(**copy.deepcopy(self.config)))
        _randomize(model)
        model.to(torch.bfloat16).save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(self.config))  # `save_pretrained` spells out every default
        return folder

    @torch.no_grad()
    def logprobs(self, folder, prompt, answer):
        """Returns the log probabilities that `transformers` gives in float32, a row for each token of the answer."""
        model = self._model_class.from_pretrained(folder, dtype=torch.float32).eval()
        return model(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0].log_softmax(-1)

    @property
    def _model_class(self):
        return getattr(transformers, self.config["architectures"][0])


@torch.no_grad()
def _randomize(model):
    """Draws weights under which the output depends on the whole context, so that wrong KV or state shows."""
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):  # a state-space layer must forget slowly
            parameter.uniform_(-7, -4)
        elif name.endswith("dt_bias"):
            parameter.uniform_(-1, 0)
        elif name.endswith(("q_norm.weight", "k_norm.weight")):  # or attention would be nearly uniform
            parameter.add_(0.5)
        elif "norm" in name:  # some families start these at zero and add one
            parameter.add_(0.1 * torch.randn_like(parameter))
        elif tied and "embed_tokens" in name:  # larger ones would make the model repeat its last token
            parameter.normal_(std=0.03)
        else:
            parameter.normal_(std=0.2 * min(1, (64 / parameter.shape[-1]) ** 0.5))
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(std=0.1)


LLAMA = Architecture(
    "meta-llama/Llama-3.1-8B-Instruct",
    {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        **_TOKENS | _SMALL | _USUAL,
        "hidden_size": 128,  # the config gives no head size, and the CPU's attention takes none under 32
        "num_hidden_layers": 2,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 8.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
    },
)

QWEN3_MOE = Architecture(
    "Qwen/Qwen3-30B-A3B",
    {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        **_TOKENS | _SMALL | _USUAL,
        "num_hidden_layers": 2,
        "head_dim": 128,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "max_position_embeddings": 40960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1000000.0,
        "rope_scaling": None,
        "sliding_window": None,
        "use_sliding_window": False,
    },
)

DEEPSEEK_V3 = Architecture(
    "deepseek-ai/DeepSeek-V3",
    {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},  # never needed, and not in the folder
        **_TOKENS | _SMALL | _USUAL,
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 64,
        "kv_lora_rank": 512,  # the CPU's kernel takes only the published latent size, 512 + 64
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 1,
        "moe_layer_freq": 1,
        "moe_intermediate_size": 64,
        "n_routed_experts": 16,
        "n_shared_experts": 1,
        "num_experts_per_tok": 4,
        "n_group": 4,
        "topk_group": 2,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "num_nextn_predict_layers": 1,
        "max_position_embeddings": 163840,
        "rms_norm_eps": 1e-6,
        "rope_theta": 10000,
        "rope_scaling": {
            "type": "yarn",
            "factor": 40,
            "beta_fast": 32,
            "beta_slow": 1,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 4096,
        },
    },
    # AMX's back end takes only bfloat16. This one has no chunked prefill, and sizes a step for the whole context.
    {"attention_backend": "CPU_MLA", "max_model_len": 1024},
)

GEMMA_3 = Architecture(
    "google/gemma-3-4b-it",
    {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "torch_dtype": "bfloat16",
        "eos_token_id": [EOS, 106],
        "boi_token_index": 255999,
        "eoi_token_index": 256000,
        "image_token_index": 262144,
        "mm_tokens_per_image": 4,
        "text_config": {  # the vocabulary, the context, the heads and the pattern of layers are left to defaults
            "model_type": "gemma3_text",
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 6,
            "sliding_window": WINDOW,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        },
        "vision_config": {
            "model_type": "siglip_vision_model",
            "hidden_size": 64,
            "intermediate_size": 128,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "image_size": 56,
            "patch_size": 14,
            "vision_use_head": False,
        },
    },
)

GPT_OSS = Architecture(
    "openai/gpt-oss-20b",
    {
        "architectures": ["GptOssForCausalLM"],
        "model_type": "gpt_oss",
        "vocab_size": VOCAB_SIZE,
        "eos_token_id": EOS,
        "pad_token_id": BOS,
        **_SMALL,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": WINDOW,
        "head_dim": 64,
        "attention_bias": True,
        "hidden_act": "silu",
        "swiglu_limit": 7.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 4,
        "experts_per_token": 4,
        "tie_word_embeddings": False,
        "initial_context_length": 4096,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
        "rope_theta": 150000,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
)

QWEN3_5 = Architecture(
    "Qwen/Qwen3.5-27B",
    {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "tie_word_embeddings": False,
        "image_token_id": 248056,
        "video_token_id": 248057,
        "vision_start_token_id": 248053,
        "vision_end_token_id": 248054,
        "text_config": {
            "model_type": "qwen3_5_text",
            "dtype": "bfloat16",
            "vocab_size": VOCAB_SIZE,
            "eos_token_id": EOS,
            **_SMALL,
            "num_hidden_layers": 4,
            "layer_types": ["linear_attention"] * 3 + ["full_attention"],
            "full_attention_interval": 4,
            "head_dim": 256,
            "attention_bias": False,
            "attn_output_gate": True,
            "hidden_act": "silu",
            "linear_conv_kernel_dim": 4,
            "linear_key_head_dim": 128,
            "linear_value_head_dim": 128,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "mamba_ssm_dtype": "float32",
            "mlp_only_layers": [],
            "mtp_num_hidden_layers": 1,
            "max_position_embeddings": 262144,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 10000000,
                "partial_rotary_factor": 0.25,
                "mrope_interleaved": True,
                "mrope_section": [11, 11, 10],
            },
        },
        "vision_config": {
            "model_type": "qwen3_5",
            "depth": 1,
            "hidden_size": 64,
            "intermediate_size": 128,
            "out_hidden_size": 64,
            "num_heads": 2,
            "num_position_embeddings": 16,
            "deepstack_visual_indexes": [],
            "hidden_act": "gelu_pytorch_tanh",
            "in_channels": 3,
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        },
    },
    {"dtype": "bfloat16"},  # the CPU's Gated DeltaNet takes no other
)

NEMOTRON_H = Architecture(
    "nvidia/Nemotron-H-56B-Base-8K",
    {
        "architectures": ["NemotronHForCausalLM"],
        "model_type": "nemotron_h",
        "auto_map": {"AutoConfig": "configuration_nemotron_h.NemotronHConfig"},
        **_TOKENS | _SMALL,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
        "num_hidden_layers": 5,
        "hybrid_override_pattern": "M-M*-",
        "attention_head_dim": 128,
        "attention_bias": False,
        "mlp_bias": False,
        "mlp_hidden_act": "relu2",
        "mamba_hidden_act": "silu",
        "mamba_num_heads": 4,
        "mamba_head_dim": 32,
        "mamba_proj_bias": False,
        "ssm_state_size": 32,
        "n_groups": 2,
        "expand": 2,
        "conv_kernel": 4,
        "chunk_size": 128,
        "use_bias": False,
        "use_conv_bias": True,
        "time_step_limit": [0.0, float("inf")],
        "layer_norm_epsilon": 1e-5,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "sliding_window": None,
    },
    {"enable_prefix_caching": False},  # it needs states from inside a pass, which the CPU's Mamba 2 scan does not give
)

ARCHITECTURES = {
    "llama": LLAMA,
    "qwen3_moe": QWEN3_MOE,
    "deepseek_v3": DEEPSEEK_V3,
    "gemma3": GEMMA_3,
    "gpt_oss": GPT_OSS,
    "qwen3_5": QWEN3_5,
    "nemotron_h": NEMOTRON_H,
}
