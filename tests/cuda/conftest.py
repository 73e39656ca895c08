"""These tests run on a GPU if there is one. Otherwise they need Triton's interpreter, as `make test-cuda` has it."""

import os
from importlib.util import find_spec

from tests.support.gpus import HAS_GPU

if not find_spec("triton") or not (HAS_GPU or os.environ.get("TRITON_INTERPRET") == "1"):
    collect_ignore_glob = ["test_*.py"]
