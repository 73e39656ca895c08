"""The kernels compile for real GPUs, and fit their shared memory. That needs no GPU."""

import json
import os
import subprocess
import sys

from tests.support.checkout import ROOT

SHARED_BYTES = {89: 99 << 10, 90: 227 << 10}
CASES = [
    {"capability": 90, "dtype": "bfloat16", "kv_dtype": "bfloat16"},
    {"capability": 89, "dtype": "float32", "kv_dtype": "float32", "heads": 14, "kv_heads": 2, "head_dim": 96},
]


def test_the_kernels_compile_and_fit():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.cuda.compile_kernels", json.dumps(CASES)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    for case, kernels in zip(CASES, map(json.loads, done.stdout.splitlines()), strict=True):
        assert sorted(name for name, _ in kernels) == ["_attend"] * 3 + ["_exponentials", "_merge", "_rotate_and_store"]
        assert max(shared for _, shared in kernels) <= SHARED_BYTES[case["capability"]]
