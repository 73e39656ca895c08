"""Starts the check from a bare checkout. Most of it needs only torch and numpy."""

import sys
from importlib.util import find_spec
from pathlib import Path

if sys.version_info < (3, 11):  # noqa: UP036 - nothing has checked which `python3` this is
    sys.exit("gpu-check needs Python 3.11 or later")
for package in ("numpy", "torch"):
    if not find_spec(package):
        sys.exit(f"gpu-check needs torch and numpy, and {sys.executable} has no {package}")

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from scripts.gpu_check.report import main  # noqa: E402

main()
