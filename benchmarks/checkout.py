"""Where this checkout is, so that no benchmark or child process depends on the working directory.

The peers' environment imports this module too, so it uses only the standard library.
"""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RESULTS = ROOT / "benchmarks" / "results"


def export_python_path() -> None:
    """Makes every process that is started from now on import from this checkout, Ray's actors included.

    `benchmarks` is not installed, and only the process that `python -m` started finds it in the working directory.
    """
    others = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path not in ("", str(ROOT))]
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *others])
