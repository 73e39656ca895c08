"""Writes a checkpoint in OpenVINO's format, with the converter that `benchmarks/peers/install.sh` installs."""

import subprocess
import sys
from pathlib import Path


def write_openvino(model: Path, target: Path, weights: str) -> None:
    """`weights` is "fp16" or "int8"."""
    command = [Path(sys.prefix) / "converter" / "bin" / "optimum-cli", "export", "openvino", f"--model={model}"]
    flags = ["--task=text-generation-with-past", f"--weight-format={weights}", "--disable-convert-tokenizer"]
    subprocess.run([*map(str, command), *flags, str(target)], check=True, stdin=subprocess.DEVNULL)
