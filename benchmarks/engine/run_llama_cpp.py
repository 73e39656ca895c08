"""llama.cpp through its C interface, with no server or scheduler to pay for."""

import json
from functools import partial
from pathlib import Path

import llama_cpp
import numpy as np

from benchmarks.engine.conversions import converted
from benchmarks.engine.to_gguf import write_gguf
from benchmarks.engine.workload import CONTEXT, MAX_STREAMS


class LlamaCpp:
    def __init__(self, model: Path, weights: str, flash_attention: bool) -> None:
        llama_cpp.llama_backend_init()
        path = converted(model, f"{weights}.gguf", partial(write_gguf, model, weights=weights))
        loaded = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self._vocab_size = json.loads((model / "config.json").read_bytes())["vocab_size"]
        self._settings = {
            "n_ctx": MAX_STREAMS * CONTEXT,  # streams start together, so none runs on past it
            "n_seq_max": MAX_STREAMS,
            "n_batch": MAX_STREAMS * CONTEXT,
            "n_ubatch": CONTEXT if flash_attention else 128,  # plain attention computes the masked half too
            "n_threads": 1,
            "n_threads_batch": 1,
            "flash_attn_type": int(flash_attention),
            "kv_unified": False,  # or every stream would attend over the masked KV of all the others
        }
        parameters = llama_cpp.llama_context_default_params()
        for name, value in self._settings.items():
            setattr(parameters, name, value)
        self._context = loaded and llama_cpp.llama_init_from_model(loaded, parameters)
        if not self._context:
            raise RuntimeError("llama.cpp could not load the model")
        self._batch = llama_cpp.llama_batch_init(MAX_STREAMS * CONTEXT, 0, 1)
        self._computed: dict[int, list[int]] = {stream: [] for stream in range(MAX_STREAMS)}
        self._pending: dict[int, list[int]] = {}

    def start(self, stream: int, prompt: list[int], max_tokens: int) -> None:
        if max_tokens > 1 and not self._computed[stream] and len(self._computed[0]) >= len(prompt) - 1:
            # A decode step takes as long whatever its KV holds, so a copy spares this stream an untimed prefill.
            llama_cpp.llama_memory_seq_cp(llama_cpp.llama_get_memory(self._context), 0, stream, -1, -1)
            self._computed[stream] = prompt[:-1]
        computed, kept = self._computed[stream], 0
        while kept < min(len(computed), len(prompt) - 1) and computed[kept] == prompt[kept]:
            kept += 1
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self._context), stream, kept, -1)
        self._computed[stream], self._pending[stream] = prompt[:kept], prompt[kept:]

    def step(self) -> list[tuple[int, int]]:
        batch, last_rows = self._batch, {}
        batch.n_tokens = 0
        for stream, tokens in self._pending.items():
            for position, token in enumerate(tokens, len(self._computed[stream])):
                row = last_rows[stream] = batch.n_tokens
                batch.token[row], batch.pos[row], batch.logits[row] = token, position, False
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, stream
                batch.n_tokens += 1
            batch.logits[last_rows[stream]] = True
            self._computed[stream] += tokens
        if status := llama_cpp.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        for stream, row in last_rows.items():
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(self._context, row), (self._vocab_size,))
            self._pending[stream] = [int(logits.argmax())]
        return [(stream, token) for stream, (token,) in self._pending.items()]

    def stop_all(self) -> None:
        self._pending.clear()

    def describe(self) -> dict[str, object]:
        return {
            "versions": {"llama-cpp-python": llama_cpp.__version__},
            "settings": self._settings,
            "build": llama_cpp.llama_print_system_info().decode(),
        }
