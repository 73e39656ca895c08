"""Scaling under plain `kvbaton serve`, beside the commands that set the pools."""

import pytest

from kvbaton import Client
from tests.support.programs import run_kvbaton
from tests.support.served import Served
from tests.support.traffic import Traffic

pytestmark = pytest.mark.slow


def test_one_machine_grows_with_the_traffic_and_scales_on_after_a_sweep_or_when_told(tiny_model, reference, tmp_path):
    # With this target, a few streams are too much for one worker.
    with Served(tiny_model, min_workers=1, max_workers=2, tpot="0.1ms") as served, Client(served.address) as client:

        def output(*arguments):
            done = run_kvbaton(*arguments, "--address", served.address)
            assert done.returncode == 0, done.stderr
            return done.stdout

        with Traffic(client, reference, streams=8, pause=0):
            served.wait_for(r"(?s)The traffic .*Started the \w+ worker w1")
        assert "scaling between 1 and 2 workers; a start takes" in output("status")

        output("profile", "--max-prompt", 16, "--max-streams", 2, "--out", tmp_path)
        load = ["--input", 40, "--output", 3, "--rate", 15, "--duration", "0.5s", "--repeats", 1]
        output("sweep", "--profile", tmp_path, "--out", tmp_path, *load, "--ttft", "20s", "--tpot", "20s")
        assert ("Scaling is off" in served.output, client.status()["scaling"]["on"]) == (True, True)

        assert "Scaling is off" in output("scale", "--workers", 1)
        assert "is off until `kvbaton scale --auto`" in output("status")
        assert "--auto alone" in run_kvbaton("scale", "--auto", "--decode", 1, "--address", served.address).stderr
        assert "Scaling is on, between 1 and 2 workers" in output("scale", "--auto")
