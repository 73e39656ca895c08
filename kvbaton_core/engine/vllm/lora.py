"""LoRA adapters on the scheduler's side: which the ranks hold, which jobs use them, and which may enter a batch."""

from collections import Counter
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request

from kvbaton_core.adapters import Adapter
from kvbaton_core.errors import SetupError
from kvbaton_core.jobs import Job

DEFAULT_ARGUMENTS = {"max_loras": 4, "max_lora_rank": 64, "max_cpu_loras": 256}
_WEIGHTS_FILE = "weights.safetensors"


class Adapters:
    """Ranks keep every adapter in host memory, so vLLM never reads one inside a step, where an error would end it."""

    def __init__(self, core: EngineCore) -> None:
        self.offered: frozenset[str] = frozenset()
        """The hashes that a new job may name."""
        self.loaded: dict[str, LoRARequest] = {}
        """By hash. It includes those that were removed and still have jobs."""
        self._core = core
        self._config = core.vllm_config.lora_config
        self.slots: int = self._config.max_loras if self._config else 0
        self.in_slots: tuple[str, ...] = ()
        """The hashes of those that ran last, and so are on the device. The most recent comes first."""
        self._ids = count(self.slots + 1)  # vLLM's warm-up used the lower ones
        self._hash_of_job: dict[str, str] = {}

    def read(self, adapter: Adapter) -> TemporaryDirectory[str]:
        """Writes the matrices, scaled and in vLLM's dtype, to a file that each rank can map. Any thread may call it."""
        if not self._config:
            raise SetupError("vLLM started without LoRA; start with a --lora, or set enable_lora: true in vllm_args")
        if adapter.rank > (most := self._config.max_lora_rank):
            raise SetupError(f"its rank is {adapter.rank}, and the limit is {most} (max_lora_rank in vllm_args)")
        matrices, folder = {}, TemporaryDirectory(prefix="kvbaton-lora-")
        try:
            for name, module in adapter.modules.items():
                a, b = module.read()
                matrices[f"{name}.a"] = torch.tensor(a, dtype=self._config.lora_dtype)
                matrices[f"{name}.b"] = torch.tensor(b * module.scale, dtype=self._config.lora_dtype)
            save_file(matrices, Path(folder.name, _WEIGHTS_FILE))
        except (OSError, SafetensorError) as error:
            folder.cleanup()
            raise SetupError(f"it cannot be copied for vLLM: {error}") from None
        return folder

    def add(self, adapter: Adapter, folder: TemporaryDirectory[str]) -> None:
        with folder:
            if adapter.hash not in self.loaded:
                self.loaded[adapter.hash] = self._load(adapter.hash, str(Path(folder.name, _WEIGHTS_FILE)))
        self.offered |= {adapter.hash}

    def remove(self, adapter_hash: str) -> None:
        self.offered -= {adapter_hash}
        self._free_if_unused(adapter_hash)

    def hold(self, job: Job) -> bool:
        """Keeps the job's adapter, if it has one, until `release`. Returns False if that is not offered."""
        if job.adapter in self.offered:
            self._hash_of_job[job.id] = job.adapter
        return not job.adapter or job.adapter in self.offered

    def release(self, job_id: str) -> None:
        if adapter_hash := self._hash_of_job.pop(job_id, None):
            self._free_if_unused(adapter_hash)

    def note_use(self, hashes: Iterable[str]) -> None:
        self.in_slots = tuple(dict.fromkeys([*filter(None, hashes), *self.in_slots]))[: self.slots]

    def _load(self, adapter_hash: str, path: str) -> LoRARequest:
        if len(self.loaded) >= (most := self._config.max_cpu_loras):
            raise SetupError(f"the worker has {most} adapters, which is its limit (max_cpu_loras in vllm_args)")
        request = LoRARequest(adapter_hash, next(self._ids), path)
        for problem in filter(None, self._core.collective_rpc("kvbaton_add_lora", args=(request.lora_int_id, path))):
            self._unload(request)
            raise SetupError(problem)
        self.note_use([adapter_hash])
        return request

    def _free_if_unused(self, adapter_hash: str) -> None:
        is_wanted = adapter_hash in self.offered or adapter_hash in self._hash_of_job.values()
        if not is_wanted and (request := self.loaded.pop(adapter_hash, None)):
            self._unload(request)

    def _unload(self, request: LoRARequest) -> None:
        """Ranks take calls in order, so this follows the passes in flight with no need to wait for them."""
        self.in_slots = tuple(each for each in self.in_slots if each != request.lora_name)
        self._core.model_executor.collective_rpc("remove_lora", args=(request.lora_int_id,), non_block=True)


def adapters_to_admit(slots: int, running: Iterable[Request], waiting: Iterable[Request]) -> set[LoRARequest]:
    """Returns the adapters whose waiting requests may join the batch in this step.

    vLLM's own rule overlooks the running requests that sit a step out, and lets busy adapters keep their slots for
    ever. Here, while a request waits for a slot, the adapter with the fewest running requests takes no more.
    """
    in_use = Counter(request.lora_request for request in running if request.lora_request)
    admitted = set(in_use)
    for request in waiting:
        if request.lora_request and request.lora_request not in admitted:
            if len(admitted) == slots:
                return admitted - {adapter for adapter, _ in in_use.most_common()[-1:]}
            admitted.add(request.lora_request)
    return admitted
