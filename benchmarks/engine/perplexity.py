"""What the lower precisions cost in perplexity, on the opening of Newton's Opticks (1730, public domain)."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Tokenizer

from benchmarks.engine.report import table
from benchmarks.engine.run_kvbaton import load_kernels
from benchmarks.engine.workload import CONTEXT
from benchmarks.options import add_model_flag, fetch_model, parse_options
from kvbaton_core.engine.builtin.model import Model, Span
from kvbaton_core.engine.options import BuiltinOptions

TEXT = Path(__file__).with_name("opticks.txt")
TARGETS = {16: 0.003, 8: 0.015}
"""The most that perplexity may change, by the bits of the weights."""
_FULL = BuiltinOptions(page_count=CONTEXT // 16, kernels=True)
_VARIANTS: dict[str, dict[str, Any]] = {
    "as stored": {},
    "8-bit weights": {"int8": True},
    "16-bit KV": {"kv_dtype": "float16"},
    "both": {"int8": True, "kv_dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "bfloat16, 8-bit weights and activations": {"dtype": "bfloat16", "int8": True},
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.engine.perplexity", description=__doc__)
    add_model_flag(parser)
    options = parse_options(parser)
    folder = fetch_model(options.model)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT.read_text("utf-8")).ids
    windows = [tokens[start : start + CONTEXT] for start in range(0, len(tokens) - CONTEXT + 1, CONTEXT)]
    windows = windows[:1] if options.smoke else windows
    scores = {}
    for name, change in _VARIANTS.items():
        model = load_kernels(folder, replace(_FULL, **change)).model
        scores[name] = np.concatenate([_score(model, window) for window in windows], axis=1)
    full_losses, full_choices = scores["as stored"]
    rows = []
    for name, (losses, choices) in scores.items():
        extra = losses - full_losses
        rise, doubt = np.expm1(extra.mean()), 2 * extra.std() / np.sqrt(len(extra))
        cells = f"{np.exp(losses.mean()):.3f}", f"{rise:+.2%} ± {doubt:.2%}", f"{np.mean(choices == full_choices):.1%}"
        target = TARGETS[8 if _VARIANTS[name].get("int8") else 16]
        rows.append([name, *cells, f"{target:.1%}: {'met' if abs(rise) <= target else 'missed'}"])
    print(f"{options.model}, {len(full_losses)} tokens in windows of {CONTEXT}. The range is two standard errors.\n")
    print(table(["Precision", "Perplexity", "Change", "Same likeliest token", "Target"], rows))


def _score(model: Model, window: list[int]) -> NDArray[np.float64]:
    """Two rows: the loss on each token after the first, and the token that the model found likeliest there."""
    logits = model.forward([Span(window[:-1], 0, list(range(_FULL.page_count)), True, drafts=len(window) - 2)])
    logits -= logits.max(1, keepdims=True)
    losses = np.log(np.exp(logits).sum(1, dtype=np.float64)) - logits[np.arange(len(logits)), window[1:]]
    return np.stack([losses, logits.argmax(1)])


if __name__ == "__main__":
    main()
