"""vLLM through its own API, with nothing of kvbaton's. Reads cases as JSON, and writes their tokens to a file.

Its arguments are the model, that file, and more of vLLM's own as JSON. A case's prompt is token ids or a chat.
"""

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
    cases = json.load(sys.stdin)
    are_chats = isinstance(cases[0][0][0], dict)
    settings |= {"skip_tokenizer_init": not are_chats} | json.loads(sys.argv[3])
    llm = LLM(sys.argv[1], distributed_executor_backend="uni", **settings)
    answers = []
    for prompt, sampling in cases:
        params = SamplingParams(**sampling, detokenize=False)
        (result,) = llm.chat(prompt, params) if are_chats else llm.generate({"prompt_token_ids": prompt}, params)
        answers.append(result.outputs[0].token_ids)
    Path(sys.argv[2]).write_text(json.dumps(answers))
