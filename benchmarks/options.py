"""The flags that benchmarks share: the model, the smoke run, and where results go."""

import argparse
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from benchmarks.checkout import RESULTS
from benchmarks.engine.workload import MODEL

SMOKE_HELP = "A run of a few seconds, which only shows that the benchmark works."
SMOKE_NOTICE = "SMOKE RUN: it is too small to measure anything, so its figures and verdicts mean nothing."


def add_model_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=MODEL, help="a hub name or a folder")


def fetch_model(model: str) -> Path:
    """Returns the folder of a checkpoint, which is downloaded if `model` is not a folder already."""
    if (folder := Path(model).expanduser()).is_dir():
        return folder.resolve()
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def parse_options(parser: argparse.ArgumentParser, **smoke_defaults: object) -> argparse.Namespace:
    """Adds `--smoke` and parses the command line. A smoke run says what it is, and takes these defaults."""
    parser.add_argument("--smoke", action="store_true", help=SMOKE_HELP)
    if parser.parse_args().smoke:
        parser.set_defaults(**smoke_defaults)
        print(SMOKE_NOTICE, flush=True)
    return parser.parse_args()


def choose_output(given: Path | None, name: str, smoke: bool, model: str = MODEL) -> Path:
    """Returns the file or folder for the results, which for a usual run is `benchmarks/results/NAME`.

    Neither a smoke run nor a run of another model may replace those by accident.
    """
    if not smoke:
        if not given and model != MODEL:
            raise SystemExit(f"{RESULTS / name} is for {MODEL}; name another path for the results of {model}")
        return given or RESULTS / name
    if not given:
        return Path(tempfile.mkdtemp(prefix="kvbaton-smoke-")) / name
    if given.exists() or given.resolve().is_relative_to(RESULTS.resolve()):
        raise SystemExit(f"a smoke run writes only to a new path outside {RESULTS} (got {given})")
    return given
