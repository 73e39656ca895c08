"""vLLM's engine inside this process, so that no time goes to messages between processes."""

import itertools
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from benchmarks.engine.workload import KV_TOKENS, MAX_STREAMS, STREAM_TOKENS, kv_values_per_token

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class Vllm:
    def __init__(self, model: Path, compiled: bool, dtype: str = "float32") -> None:
        os.environ.update(_ENVIRONMENT)
        import vllm  # it reads the environment as it is imported

        self._vllm: Any = vllm
        self._settings = {
            "dtype": dtype,
            "enforce_eager": not compiled,
            "block_size": 32,
            "kv_cache_memory_bytes": KV_TOKENS * kv_values_per_token(model) * (4 if dtype == "float32" else 2),
            "max_model_len": STREAM_TOKENS,
            "max_num_seqs": MAX_STREAMS,
            "max_num_batched_tokens": 2048,
            "enable_prefix_caching": True,
            "distributed_executor_backend": "uni",
            "skip_tokenizer_init": True,
            "disable_log_stats": True,
        }
        self._engine = self._vllm.LLM(str(model), **self._settings).llm_engine
        self._numbers = itertools.count()
        self._streams: dict[str, int] = {}

    def start(self, stream: int, prompt: list[int], max_tokens: int) -> None:
        only_new_tokens = self._vllm.sampling_params.RequestOutputKind.DELTA
        sampling = self._vllm.SamplingParams(
            temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False, output_kind=only_new_tokens
        )
        request_id = str(next(self._numbers))
        self._streams[request_id] = stream
        self._engine.add_request(request_id, {"prompt_token_ids": prompt}, sampling)

    def step(self) -> list[tuple[int, int]]:
        return [
            (self._streams[output.request_id], token)
            for output in self._engine.step()
            for token in output.outputs[0].token_ids
        ]

    def stop_all(self) -> None:
        self._engine.abort_request(list(self._streams))
        self._streams.clear()
        self._engine.step()  # lets it tidy up outside the next measurement

    def describe(self) -> dict[str, object]:
        return {"versions": {name: version(name) for name in ("vllm-cpu", "torch")}, "settings": self._settings}
