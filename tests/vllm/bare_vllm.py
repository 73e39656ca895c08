"""vLLM through its own API, with nothing of kvbaton's. Reads cases as JSON, and writes their tokens to a file."""

import json
import os
import sys
from pathlib import Path

os.environ.update(
    VLLM_ENABLE_V1_MULTIPROCESSING="0",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    TORCHDYNAMO_DISABLE="1",  # its sampler would call a C++ compiler
    GLOO_SOCKET_IFNAME="lo",
)

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    settings = {"dtype": "float32", "enforce_eager": True, "max_model_len": 1024, "kv_cache_memory_bytes": 200_000_000}
    llm = LLM(sys.argv[1], distributed_executor_backend="uni", skip_tokenizer_init=True, **settings)
    answers = [
        llm.generate({"prompt_token_ids": prompt}, SamplingParams(**sampling, detokenize=False))[0].outputs[0].token_ids
        for prompt, sampling in json.load(sys.stdin)
    ]
    Path(sys.argv[2]).write_text(json.dumps(answers))
