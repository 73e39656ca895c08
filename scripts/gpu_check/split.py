"""Checks that a split request gives the answer of a whole one, on a real cluster under vLLM."""

import json
import os
import random
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import torch

from scripts.gpu_check.device import Device
from scripts.gpu_check.lines import Line, failure, judged

ROOT = Path(__file__).resolve().parents[2]
START_SECONDS = 900


@dataclass(frozen=True)
class Outcome:
    tokens: list[int]
    placement: str
    transfer_bytes: int
    recomputed: int
    """Prompt tokens, by the answer's own count or the decode worker's, whichever is more."""


def judge_split(transport: str, whole: Outcome, split: Outcome) -> Line:
    was_split = split.placement == "split" and split.transfer_bytes > 0
    is_varied = len(set(whole.tokens)) > len(whole.tokens) // 4  # a model that repeats itself would hide wrong KV
    comparison = "equals" if split.tokens == whole.tokens else "DIFFERS from"
    return judged(
        was_split and is_varied and split.tokens == whole.tokens and not split.recomputed,
        f"split request over {transport}",
        f"the answer {comparison} the whole one ({len(set(whole.tokens))} distinct tokens of {len(whole.tokens)}); "
        f"ran {split.placement}, moved {split.transfer_bytes:,} bytes, recomputed {split.recomputed} prompt tokens",
    )


def lacking_for_split(device: Device, transport: str) -> list[str]:
    needs = {
        "vLLM": find_spec("vllm"),
        "an installed kvbaton": all(map(find_spec, ("ray", "grpc", "xxhash", "transformers"))),
        "a second GPU": not device.is_gpu or torch.cuda.device_count() >= 2,
        "the nixl package": transport != "nixl" or find_spec("nixl"),
    }
    return [name for name, present in needs.items() if not present]


def save_random_model(folder: Path) -> None:
    """Saves a small Llama, with weights so large that its answer depends on every token's KV."""
    from safetensors.torch import save_file
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    vocabulary = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "</s>"]
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(), decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    tokenizer_config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))

    width, layers = 128, 2
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "float16"}
    shape = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    limits = {"vocab_size": len(vocabulary), "eos_token_id": len(vocabulary) - 1, "max_position_embeddings": 2048}
    (folder / "config.json").write_text(json.dumps(config | shape | limits))

    torch.manual_seed(0)
    weights = {name: 0.15 * torch.randn(len(vocabulary), width) for name in ("model.embed_tokens", "lm_head")}
    weights["model.norm"] = torch.ones(width)
    matrices = [f"self_attn.{name}_proj" for name in "qkvo"] + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]
    for layer in (f"model.layers.{number}" for number in range(layers)):
        weights |= {f"{layer}.{name}": 0.15 * torch.randn(width, width) for name in matrices}
        weights |= {f"{layer}.{name}_layernorm": torch.ones(width) for name in ("input", "post_attention")}
    save_file({f"{name}.weight": values.half() for name, values in weights.items()}, folder / "model.safetensors")


@contextmanager
def serving(*flags: str) -> Iterator[str]:
    """Runs this checkout's `kvbaton serve` on loopback, and yields its gRPC address."""
    command = [sys.executable, "-m", "kvbaton", "serve", "--grpc-port", "0", "--http-port", "0", *flags]
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("w") as output:
        server = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": search_path}, stdout=output, stderr=output)
        try:
            deadline = time.monotonic() + START_SECONDS
            while not (ready := re.search(r"kvbaton is ready\s+gRPC +(\S+)\n", log.read_text(errors="replace"))):
                if server.poll() is not None or time.monotonic() > deadline:
                    last_line = log.read_text(errors="replace").strip().rpartition("\n")[2]
                    raise RuntimeError(f"`kvbaton serve` did not start: {last_line}")
                time.sleep(0.2)
            yield ready[1]
        except Exception:
            print(log.read_text(errors="replace"), file=sys.stderr)
            raise
        finally:
            server.send_signal(signal.SIGTERM)
            try:
                server.wait(60)
            finally:
                server.kill()


def ask(device: Device, model: Path, *flags: str) -> Outcome:
    """Starts a cluster, and returns what it makes of one prompt whose last page is partial."""
    from kvbaton import Client

    # The rest of this script has a context on one GPU, so vLLM cannot have its usual share of the memory.
    arguments = {"enforce_eager": True} | ({"gpu_memory_utilization": 0.5} if device.is_gpu else {})
    engine = ["--engine", "vllm", "--vllm-args", json.dumps(arguments), "--kv-cache", "64MiB"]
    dtype = str(device.dtype).removeprefix("torch.")
    prompt = random.Random(0).choices(range(256), k=601)
    with serving("--model", str(model), "--dtype", dtype, *engine, *flags) as address, Client(address) as client:
        answer = client.generate(prompt, max_tokens=32, temperature=0, ignore_eos=True, timeout=300).result()
        workers = client.status()["workers"]
    timings = answer.timings
    by_decode = sum(worker["prompt_tokens_computed"] for worker in workers if worker["role"] == "decode")
    recomputed = max(timings.recomputed_n, by_decode)
    return Outcome(list(answer.choices[0].token_ids), timings.placement, timings.transfer_bytes, recomputed)


async def check_split(device: Device, transports: Sequence[str]) -> AsyncIterator[Line]:
    for name in [name for name in os.environ if name.startswith("KVBATON_")]:  # they describe some other cluster
        del os.environ[name]
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)  # the cluster secret, so that the user's own is left alone
    whole = None
    with tempfile.TemporaryDirectory() as folder:
        for transport in transports:
            name, model = f"split request over {transport}", Path(folder)
            if lacking := lacking_for_split(device, transport):
                yield Line("skipped", name, f"it needs {', '.join(lacking)}")
                continue
            try:
                if whole is None:
                    save_random_model(model)
                    whole = ask(device, model, "--placement", "colocated", "--prefill", "0")
                split = ask(device, model, "--placement", "split", "--transport", transport)
            except Exception as error:
                yield failure(name, error)
            else:
                yield judge_split(transport, whole, split)
