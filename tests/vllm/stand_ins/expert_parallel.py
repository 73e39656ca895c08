"""A `worker_cls` that gives vLLM's CPU build the expert parallelism that it accepts and does not implement.

Its kernel is handed the ids of all experts and the weights of one rank's, and reads past their end.
"""

from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.v1.worker.cpu_worker import CPUWorker

_apply = CPUUnquantizedExperts.apply


def _apply_own_experts(self, *, topk_ids, topk_weights, expert_map, **others):
    """Runs this rank's experts. Another rank's has the id -1, and becomes the first one here with a weight of zero."""
    own_ids = expert_map[topk_ids].to(topk_ids.dtype)
    own = {"topk_ids": own_ids.clamp(min=0), "topk_weights": topk_weights * (own_ids >= 0)}
    _apply(self, expert_map=None, **own, **others)


class Worker(CPUWorker):
    def init_device(self):
        CPUUnquantizedExperts.apply = _apply_own_experts
        super().init_device()
