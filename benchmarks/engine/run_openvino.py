"""OpenVINO GenAI's continuous batching pipeline, stepped from this process."""

import itertools
import json
import math
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engine.conversions import converted
from benchmarks.engine.to_openvino import write_openvino
from benchmarks.engine.workload import KV_TOKENS, MAX_STREAMS

_BLOCK_SIZE = 32  # fixed, on a CPU


class OpenVino:
    def __init__(self, model: Path, weights: str, **properties: object) -> None:
        if find_spec("openvino_telemetry"):
            raise RuntimeError("importing OpenVINO would send usage statistics; uninstall openvino-telemetry")
        import openvino  # type: ignore[import-not-found]
        import openvino_genai  # type: ignore[import-not-found]

        self._tensor, self._genai = openvino.Tensor, openvino_genai
        folder = converted(model, f"openvino-{weights}", partial(write_openvino, model, weights=weights))
        scheduling = {
            "num_kv_blocks": KV_TOKENS // _BLOCK_SIZE,
            "max_num_seqs": MAX_STREAMS,
            "max_num_batched_tokens": 2048,
            "enable_prefix_caching": True,
        }
        scheduler = openvino_genai.SchedulerConfig()
        for name, value in scheduling.items():
            setattr(scheduler, name, value)
        properties |= {"INFERENCE_NUM_THREADS": 1}
        if weights == "int8":
            properties.setdefault("DYNAMIC_QUANTIZATION_GROUP_SIZE", _largest_group(model))
        self._pipeline = openvino_genai.ContinuousBatchingPipeline(folder, scheduler, "CPU", properties)
        self._settings = {"weights": weights} | scheduling | properties
        self._numbers = itertools.count()
        self._handles: dict[int, Any] = {}

    def start(self, stream: int, prompt: list[int], max_tokens: int) -> None:
        sampling = self._genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        ids = self._tensor(np.array([prompt], np.int64))
        self._handles[stream] = self._pipeline.add_request(next(self._numbers), ids, sampling)

    def step(self) -> list[tuple[int, int]]:
        self._pipeline.step()
        return [
            (stream, token)
            for stream, handle in self._handles.items()
            if handle.can_read()
            for output in handle.read().values()
            for token in output.generated_ids
        ]

    def stop_all(self) -> None:
        for handle in self._handles.values():
            handle.stop()
        self._handles.clear()
        while self._pipeline.has_non_finished_requests():
            self._pipeline.step()

    def describe(self) -> dict[str, object]:
        return {"versions": {"openvino-genai": version("openvino-genai")}, "settings": self._settings}


def _largest_group(model: Path) -> int:
    """Returns how many 8-bit activations can share a scale. That is faster than the default of 32."""
    config = json.loads((model / "config.json").read_bytes())
    return math.gcd(config["hidden_size"], config["intermediate_size"])
