"""What clients that each wait for their answer see once a deployment has settled, for many runs at once.

A fit needs this thousands of times, which the simulator is too slow for. The step times are the planner's own.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from benchmarks.planner.serving_runs import Pool, ServingRun
from kvbaton.planner.hardware.roofline import Efficiency, Values, step_seconds
from kvbaton.planner.hardware.shard import Shard, shard_of
from kvbaton.planner.hardware.workers import kv_budget

STEP_TOKENS = 8192  # the default of these engines on large devices
LINK_BYTES_PER_SECOND = 50e9  # for each device
_HALVINGS = 16


@dataclass(frozen=True, slots=True)
class Conditions:
    """What the measured runs have that a plan has not: other engines than vLLM, and a load generator."""

    sglang_kernels: float = 0.81
    """SGLang's fixed cost of a step, over vLLM's."""
    trtllm_kernels: float = 0.61
    request_seconds: float = 0.064
    """What the client and the server's front end add to TTFT."""
    bunching: float = 0.12
    """The share of the other clients' prompts that a request queues behind, since all the clients start at once."""


class SteadyState:
    def __init__(self, runs: Sequence[ServingRun]) -> None:
        self._prefill = Shard(*_columns(_shard(run, run.prefill or run.decode) for run in runs))
        self._decode = Shard(*_columns(_shard(run, run.decode) for run in runs))
        self._prefill_workers = _columns(run.prefill.workers if run.prefill else 1 for run in runs)
        self._decode_workers = _columns(run.decode.workers for run in runs)
        self._prompt, self._answer, self._clients = _columns((run.prompt, run.answer, run.clients) for run in runs)
        self._is_split = _columns(bool(run.prefill) for run in runs)
        self._is_sglang, self._is_trtllm = _columns((run.engine == "sglang", run.engine == "trtllm") for run in runs)
        self._most_streams = np.minimum(self._clients / self._decode_workers, _columns(map(_streams_that_fit, runs)))
        kv_bytes = _columns(run.model.kv_bytes(run.prompt, run.decode.parallelism.tensor) for run in runs)
        self._transfer = kv_bytes / LINK_BYTES_PER_SECOND

    def predict(self, efficiency: Efficiency, conditions: Conditions) -> tuple[Values, Values]:
        """Returns each run's mean TTFT and TPOT, in ms."""
        by_engine = conditions.sglang_kernels**self._is_sglang * conditions.trtllm_kernels**self._is_trtllm
        efficiency = replace(efficiency, kernel_seconds=efficiency.kernel_seconds * by_engine)
        split, colocated = (layout(efficiency, conditions.bunching) for layout in (self._split, self._colocated))
        prefill, tpot, streams = np.where(self._is_split, split, colocated)
        # By Little's law, since the clients that are not streaming are waiting for a first token.
        queueing = (self._clients / (streams * self._decode_workers) - 1) * tpot * self._answer
        return 1000 * (np.maximum(prefill, queueing) + conditions.request_seconds), 1000 * tpot

    def _colocated(self, efficiency: Efficiency, bunching: float) -> tuple[Values, Values, Values]:
        """Returns the time to prefill, TPOT and the batch. While a request streams, all others in it are replaced."""
        shard, streams = self._decode, self._most_streams
        prompts_in_a_step = np.maximum(np.minimum(shard.replicas, streams), streams / self._answer)
        chunk = np.minimum(self._prompt, STEP_TOKENS) * prompts_in_a_step
        decode_step, mixed_step = (step_seconds(shard, efficiency, tokens, streams) for tokens in (0, chunk))
        steps = self._prompt / chunk
        others_prefill = (streams - 1) * steps * (mixed_step - decode_step)
        prefill = decode_step + np.maximum(steps, 1) * mixed_step + bunching * others_prefill
        return prefill, decode_step + (1 - bunching) * others_prefill / self._answer, streams

    def _split(self, efficiency: Efficiency, bunching: float) -> tuple[Values, Values, Values]:
        """Returns the same, for the batch whose streams end as fast as the clients and prefill can replace them."""
        batch = np.maximum(self._prompt, STEP_TOKENS) * self._prefill.replicas
        prefill_rate = self._prefill_workers * batch / self._prompt / step_seconds(self._prefill, efficiency, batch, 0)
        prefill = step_seconds(self._prefill, efficiency, self._prompt, 0) + self._transfer
        low, high = np.zeros_like(prefill), self._most_streams
        for _ in range(_HALVINGS):
            streams = (low + high) / 2
            tpot = step_seconds(self._decode, efficiency, 0, np.maximum(streams, 1))
            streaming = streams * self._decode_workers
            replaced = np.minimum(prefill_rate, (self._clients - streaming) / prefill)
            is_too_many = streaming / (tpot * self._answer) > replaced
            low, high = np.where(is_too_many, low, streams), np.where(is_too_many, streams, high)
        return prefill + bunching * streaming / prefill_rate, tpot, streams


def _columns(rows: Iterable[object]) -> Values:
    return np.array(list(rows), dtype=float).T


def _shard(run: ServingRun, pool: Pool) -> Shard:
    return shard_of(run.model, run.device, pool.parallelism, run.lengths)


def _streams_that_fit(run: ServingRun) -> float:
    """Returns the limit on a decode worker's batch. A run that seems not to fit had more memory than we know."""
    parallelism = run.decode.parallelism
    each = kv_budget(run.model, run.device, parallelism) / run.model.kv_bytes(run.lengths.context, parallelism.tensor)
    return parallelism.data * each if each >= 1 else np.inf
