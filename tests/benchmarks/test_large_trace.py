import re

import pytest

from tests.benchmarks.running import run_smoke

pytestmark = pytest.mark.bench


def test_a_generated_week_is_read_whole():
    output = run_smoke("planner", "large-trace")
    assert f"Read 20,000 requests at {20_000 / (7 * 86_400):.3g} req/s" in output
    assert float(re.findall(r"([\d.]+) GB of memory", output)[0]) > 0
