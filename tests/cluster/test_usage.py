"""Usage under `kvbaton serve`, through the loss of its processes and its own end."""

import asyncio
import json

import psutil

from kvbaton import Client
from kvbaton_core.usage import COUNTS, UsageFile
from tests.support.programs import run_kvbaton
from tests.support.served import Served


def totals(*flags):
    done = run_kvbaton("usage", "--json", *flags)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    return [row[name] for name in COUNTS]


def test_usage_outlives_redis_the_supervisor_and_the_cluster(tiny_model, redis_program, tmp_path):
    path = tmp_path / "kvbaton" / "usage-local.sqlite"
    asyncio.run(UsageFile(path).add("an earlier start", 1, [(0, "anonymous", "tiny", 100, 0, 0, 0)]))
    unnamed = {"cluster": "", "prefill": 0, "served_model_name": "tiny"}
    with (
        Served(tiny_model, env={"XDG_STATE_HOME": str(tmp_path)}, **unnamed) as served,
        Client(served.address) as client,
    ):
        served.wait_for("kvbaton is ready")

        def ask():
            client.generate([5] * 10, max_tokens=3, ignore_eos=True).result()

        ask()
        names = ("ray::Supervisor", "redis-server", "valkey-server")
        victims = [each for each in served.descendants() if each.name().startswith(names)]
        assert len(victims) == 2
        for victim in victims:
            victim.kill()
        ask()
        psutil.wait_procs(victims, timeout=10)
        served.wait_for("The supervisor restarted")
        assert totals("--address", served.address) == [102, 20, 0, 6]
        ask()
    assert totals("--usage-file", path) == [103, 30, 0, 9]
