"""What vLLM's V1 model runner lacks, above all to resume another worker's answer. V2 needs none of these."""

from typing import Any

import torch

from kvbaton_core.engine.vllm.requests import HISTORY, SEED, mix


def restore_history(runner: Any) -> None:
    """Gives a resumed request its earlier output tokens. V1 would start it with none, whatever the scheduler has."""
    add_request = runner.input_batch.add_request

    def add_with_history(state: Any) -> Any:
        if not state.output_token_ids:  # it has some if it only left the batch for a while
            state.output_token_ids.extend(state.sampling_params.extra_args[HISTORY])
        return add_request(state)

    runner.input_batch.add_request = add_with_history


def seed_by_position(runner: Any) -> None:
    """Seeds each draw by its position. V1 would seed once per request, which another worker could not resume midway."""
    sample, spares = runner._sample, list[torch.Generator]()

    def sample_with_seeds(*arguments: Any) -> Any:
        batch = runner.input_batch
        generators = batch.sampling_metadata.generators
        for request_id in batch.random_reqs:
            if len(spares) == len(generators):
                spares.append(torch.Generator(runner.device))
            state = runner.requests[request_id]
            seed = mix(state.sampling_params.extra_args[SEED], len(state.output_token_ids))
            generators[batch.req_id_to_index[request_id]] = spares[len(generators)].manual_seed(seed)
        try:
            return sample(*arguments)
        finally:
            generators.clear()  # or V1 would try to rewind them after an unfinished chunk, which fails on a CPU

    runner._sample = sample_with_seeds


def keep_alternatives_beside_labels(runner: Any) -> None:
    """Keeps the rest of a batch's top logprobs, which V1 drops if one request names the tokens to report."""
    gather = runner.sampler.gather_specific_token_logprobs

    def gather_for_all(logprobs: torch.Tensor, named: dict[int, list[int]], sampled: torch.Tensor) -> Any:
        count = runner.input_batch.max_num_logprobs
        likeliest = dict(enumerate(logprobs.topk(count).indices.tolist())) if count else {}
        return gather(logprobs, likeliest | named, sampled)

    runner.sampler.gather_specific_token_logprobs = gather_for_all
