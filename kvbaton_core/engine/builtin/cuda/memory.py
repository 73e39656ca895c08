"""What a GPU worker needs beside its weights and its KV. Sizing reads this, and so it imports no PyTorch."""

from kvbaton_core.engine.builtin.config import ModelConfig

GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
"""The batch sizes that have a graph. A larger step is long enough to hide its launches."""
SAMPLED_ROWS = 128
"""The most rows of logits that the sampler works on at once."""

_CONTEXT_BYTES = 800_000_000  # CUDA's context and kernels, cuBLAS's workspaces, the graphs, and the hand-off's buffers
_SAMPLER_BYTES = 56  # for each logit: its float32 copies, a sort's values, indices and spare room, and a running sum


def working_bytes(config: ModelConfig, value_bytes: int, step_tokens: int) -> int:
    """Returns an estimate from above. PyTorch keeps what it has freed, so the parts add up though they take turns."""
    attention = 3 * (config.heads + config.kv_heads) * config.head_dim
    row = value_bytes * (4 * config.hidden_size + attention + 6 * config.mlp_size)
    streams = max(GRAPH_ROWS)
    activations = row * (step_tokens + 2 * streams)  # the graphs have a pool of their own
    page_tables = streams * config.max_context // 4
    logits = config.vocab_size * (streams * value_bytes + SAMPLED_ROWS * _SAMPLER_BYTES)
    return _CONTEXT_BYTES + activations + page_tables + logits
