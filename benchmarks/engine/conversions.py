"""Keeps each peer's copy of a checkpoint in the user's cache folder, since a conversion can take minutes."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path


def converted(model: Path, name: str, write: Callable[[Path], object]) -> Path:
    """Returns the file or folder called `name` for this checkpoint, which `write` makes the first time."""
    files = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(model.iterdir())]
    weights = [each for each in files if each[0] == "config.json" or each[0].endswith(".safetensors")]
    key = hashlib.sha256(repr((str(model), weights)).encode()).hexdigest()[:16]
    target = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvbaton-benchmarks" / key / name
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # so that a stopped conversion is not kept
            write(partial := Path(folder) / name)
            partial.rename(target)
    return target
