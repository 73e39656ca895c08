import subprocess
import sys

import psutil
import pytest

from tests.chaos.footprints import Footprints

ROUNDS = 16


@pytest.mark.skipif(sys.platform != "linux", reason="the soak needs Linux")
@pytest.mark.parametrize(
    ("each_round", "leaks"),
    [
        ("kept.append(b'x' * 3_000_000)", True),
        ("kept += [open('/dev/null') for _ in range(8)]", True),
        ("kept += [b'x' * 3_000_000 for _ in range(len(kept) < 6)]", False),  # a cache that fills
    ],
)
def test_the_soak_tells_a_leak_from_a_cache(each_round, leaks):
    program = f"import sys\nkept = []\nfor _ in sys.stdin:\n    {each_round}\n    print(flush=True)"
    footprints = Footprints()
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        for number in range(ROUNDS):
            child.stdin.write(b"\n")
            child.stdin.flush()
            child.stdout.readline()
            footprints.sample([psutil.Process(child.pid)], number)
    assert [trend.leaks for trend in footprints.trends(ROUNDS - 1)] == [leaks]
    assert footprints.trends(ROUNDS) == []
