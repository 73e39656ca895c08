"""Builds a warmed-up vLLM engine from a checkpoint."""

import gc
import os
import sys
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.engine.options import VllmOptions
from kvbaton_core.kv.nixl_agent import ucx_environment

if TYPE_CHECKING:
    from kvbaton_core.engine.vllm.engine import VllmEngine

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_REQUIRED = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # gRPC's threads do not survive a fork
    "VLLM_KV_EVENTS_USE_INT_BLOCK_HASHES": "0",  # events must carry whole hashes, since they are the router's too
}
_UNLESS_SET = {
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "PYTHONWARNINGS": "ignore::FutureWarning",  # for ranks in other processes; vLLM trips torch's own deprecations
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every worker on the machine would pick the same cores
    "VLLM_HOST_IP": "127.0.0.1",  # a worker's ranks are all on one host
    "GLOO_SOCKET_IFNAME": _LOOPBACK,
    "NCCL_SOCKET_IFNAME": _LOOPBACK,
}


def load_engine(checkpoint: Checkpoint, options: VllmOptions) -> "VllmEngine":
    """Starts vLLM. Call it on the thread that will step the engine, since vLLM keeps that thread's CUDA stream."""
    prepare_environment(options)
    gc.disable()  # importing vLLM makes little garbage, and looking for it takes a fifth of the time
    try:
        from kvbaton_core.engine.vllm.startup import start_engine
    finally:
        gc.freeze()
        gc.enable()
    return start_engine(checkpoint, options)


def prepare_environment(options: VllmOptions) -> None:
    """Sets the variables that vLLM reads, some of them as it is imported. Ranks in other processes inherit them."""
    # On a GPU the warnings name slow fallbacks and missing kernels. On a CPU they list what a CPU lacks, at each start.
    defaults, required = _UNLESS_SET | {"VLLM_LOGGING_LEVEL": "WARNING" if options.on_gpu else "ERROR"}, dict(_REQUIRED)
    if options.direct and options.moves_kv:
        kv_host = options.peering.kv_host if options.peering else "127.0.0.1"
        defaults |= ucx_environment(kv_host, options.on_gpu) | {"NIXL_LOG_LEVEL": "ERROR"}
        required |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": kv_host, "VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    os.environ.update(defaults | dict(os.environ) | required)
    if options.threads:
        os.environ["OMP_NUM_THREADS"] = str(options.threads)
    else:  # Ray sets it for every actor, and vLLM would take that for the user's wish
        os.environ.pop("OMP_NUM_THREADS", None)
    # FlashInfer compiles with the `ninja` of this environment, which may not be active.
    os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    warnings.filterwarnings("ignore", category=FutureWarning, module="vllm")
