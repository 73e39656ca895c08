import pytest

from kvbaton.cluster.machine import Machine
from kvbaton.cluster.sizing import size_workers
from kvbaton_core.engine.builtin.config import parse_config
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings

GB = 10**9
LLAMA_8B = parse_config(
    {
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 8192,
        "torch_dtype": "bfloat16",
    }
)


def test_cpu_workers_share_the_cores_and_the_spare_memory():
    options = size_workers(Settings(prefill=1, decode=2), LLAMA_8B, Machine(cores=16, free_memory=60 * GB)).options
    assert (options.device, options.dtype, options.kernels, options.threads) == ("cpu", "float32", True, 5)
    assert 1 * GB < options.page_count * 16 * LLAMA_8B.kv_values_per_token * 4 < 2 * GB


def test_without_the_kernels_float32_weights_take_twice_the_memory():
    with pytest.raises(SetupError, match=r"too little memory: .* \(2 x 32.1 GB of weights.* 60.0 GB is available"):
        size_workers(Settings(kernels=False), LLAMA_8B, Machine(16, 60 * GB))


def test_pytorch_takes_over_where_the_kernels_cannot_run(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "riscv64")
    sizing = size_workers(Settings(), LLAMA_8B, Machine(16, 200 * GB))
    assert (sizing.options.kernels, "riscv64" in sizing.why_not_kernels) == (False, True)


@pytest.mark.parametrize(("gpus", "share"), [(1, 0.3333), (2, 0.5), (4, 1)])
def test_workers_share_gpus_only_when_there_are_too_few(gpus, share):
    sizing = size_workers(Settings(prefill=1, decode=2), LLAMA_8B, Machine(16, 60 * GB, (80 * GB,) * gpus))
    assert (sizing.options.device, sizing.options.dtype, sizing.gpus_per_worker) == ("cuda", "bfloat16", share)


def test_a_kv_cache_with_no_unit_is_caught():
    with pytest.raises(SetupError, match="kv_cache is 2 bytes, but one page takes"):
        size_workers(Settings(kv_cache=2), LLAMA_8B, Machine(16, 60 * GB))
