"""One choice of a job as a vLLM request."""

from collections.abc import Mapping
from functools import partial

import xxhash
from vllm.lora.request import LoRARequest
from vllm.sampling_params import SamplingParams
from vllm.v1.request import Request

from kvbaton_core.engine.vllm.images import features_without_pixels
from kvbaton_core.jobs import GREEDY_BELOW, Job, Priority

HISTORY = "kvbaton_history"
SEED = "kvbaton_seed"
_PRIORITIES = {Priority.HIGH: -1, Priority.NORMAL: 0, Priority.BACKGROUND: 1}  # to vLLM, less is sooner
_LEAST_TEMPERATURE = 0.01  # vLLM raises lower ones to this, with a warning for each request


def mix(*numbers: int) -> int:
    """Returns a seed that depends on all of the numbers."""
    return xxhash.xxh3_64_intdigest(repr(numbers).encode()) >> 1


class RequestMaker:
    def __init__(self, block_size: int, runner_takes_seeds: bool, adapters: Mapping[str, LoRARequest]) -> None:
        self._adapters = adapters
        self._block_size = block_size
        # vLLM's V2 model runner draws its noise from (seed, position). V1 needs the help in `runner_v1.py`.
        self._runner_takes_seeds = runner_takes_seeds

    def make(
        self, request_id: str, job: Job, choice: int, generated: list[int], max_tokens: int, scores: bool = False
    ) -> Request:
        """Builds the request. `generated` is output, not prompt, since penalties and `min_tokens` tell them apart.

        If it `scores`, it computes the prompt log probabilities that the job asks for.
        """
        params = self._sampling_params(job, choice, generated, max_tokens)
        if scores:
            params.prompt_logprobs, params.skip_reading_prefix_cache = job.sampling.prompt_logprobs, True
        request = Request(
            request_id,
            job.prompt,
            params,
            None,
            mm_features=features_without_pixels(job) if job.images else None,
            lora_request=self._adapters[job.adapter] if job.adapter else None,
            block_hasher=partial(self._new_hashes, job),
        )
        request.priority = _PRIORITIES[job.priority]
        request.append_output_token_ids(generated)
        request.prefill_stats = None  # these assert that a cache hit ends within the prompt
        return request

    def _sampling_params(self, job: Job, choice: int, generated: list[int], max_tokens: int) -> SamplingParams:
        sampling, seed = job.sampling, mix(job.sampling.seed, choice)
        greedy = sampling.temperature < GREEDY_BELOW or sampling.top_p == 0
        return SamplingParams(
            max_tokens=max_tokens,
            min_tokens=min(sampling.min_tokens, max_tokens),
            temperature=0.0 if greedy else max(sampling.temperature, _LEAST_TEMPERATURE),
            top_k=sampling.top_k,
            top_p=sampling.top_p or 1.0,
            min_p=sampling.min_p,
            seed=seed if self._runner_takes_seeds else None,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=sampling.repetition_penalty,
            logit_bias=sampling.logit_bias or None,
            stop_token_ids=list(sampling.stop_token_ids),
            logprobs=None if sampling.label_ids else sampling.logprobs,
            logprob_token_ids=list(sampling.label_ids) or None,
            detokenize=False,
            extra_args=None if self._runner_takes_seeds else {SEED: seed, HISTORY: list(generated)},
        )

    def _new_hashes(self, job: Job, request: Request) -> list[bytes]:
        """Returns the block hashes that the request lacks, computed as the router computes them, tenant included."""
        known = request.block_hashes or job.prompt_hashes(self._block_size)
        tokens = request.all_token_ids[len(known) * self._block_size :]
        new = job.hashes_after(known, tokens, self._block_size)
        return new if request.block_hashes else known + new
