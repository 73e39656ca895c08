"""A long storm on the default settings. Besides the answers, it checks memory, usage and access lines."""

import asyncio
import contextlib
import json
import secrets
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

from kvbaton_core.logs import ACCESS_FILE, LogSetup
from kvbaton_core.settings import Settings
from tests.chaos import faults
from tests.chaos.admin import Admin
from tests.chaos.cases import make_cases
from tests.chaos.footprints import Footprints
from tests.chaos.storm import FAILURES, ROUTERS, WORKERS, Storm, calm_answers, serving
from tests.support.models import save_tiny_model
from tests.support.programs import run_kvbaton

CASES = 1000  # their prompts are more than the workers can cache, so pages are evicted and shipped all along
# Answers are short and most go over gRPC, whose client is the cheaper, so that two cores get through the run.
ANSWER_LENGTHS = (1, 2, 2, 3, 3, 3, 4, 16)
SAMPLES = 200
JUDGED_SHARE = 0.5  # of the run; a process with a shorter life may still be warming up
# Every request is claimed against limits, though none is reached.
TENANT_FILE = "default: {requests_per_minute: 1000000, tokens_per_minute: 1000000000, concurrent_requests: 1000}"


async def run_soak(options):
    """Returns whether the cluster came through."""
    faults.prepare_network()
    began, key = time.monotonic(), secrets.token_hex(16)
    cases = make_cases(min(CASES, options.requests), options.seed, lengths=ANSWER_LENGTHS, most_words=20)
    cases = [case if number % 2 else replace(case, api="grpc", stream=True) for number, case in enumerate(cases)]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model, engine = save_tiny_model(folder / "model"), {"engine": options.engine, "dtype": "auto"}
        expected = await calm_answers(model, cases, **engine)
        (folder / "keys").write_text(f"{key} soak\n")
        (folder / "tenants.yaml").write_text(TENANT_FILE)
        settings = {"workers": WORKERS, "routers": ROUTERS, "kv_interface": f"{faults.KV_HOST}/32"}
        settings |= {"api_key_file": folder / "keys", "tenant_file": folder / "tenants.yaml"}
        async with (
            serving(model, key, **engine | settings) as (served, clients),
            contextlib.aclosing(Admin(served.address)) as admin,
        ):
            soak = Soak(served, clients, admin, expected, options, store=None)
            try:
                await soak.blow(options.requests)
            finally:
                if not (passed := soak.report()):
                    print(served.output)
    print(f"{'Passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s, with seed {options.seed}")
    return passed


class Soak(Storm):
    round_requests, at_once, hang_seconds = 5000, 96, Settings.model_fields["hang_seconds"].default
    failures = (*FAILURES, "processes that grow", "requests miscounted in usage", "tokens miscounted in usage")
    failures += ("access lines missing or repeated",)
    router_kills = (False,)  # their memory is watched, and a killed one loses its HTTP requests' usage and lines

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self._footprints = Footprints()
        self._spared = None
        self._sample_every = 1

    async def blow(self, requests):
        self._sample_every = max(1, requests // SAMPLES)
        await super().blow(requests)
        for trend in self._footprints.trends(JUDGED_SHARE * requests):
            print(trend)
            self._counts["processes watched"] += 1
            self._counts["workers watched"] += "Worker" in trend.name
            self._counts["processes that grow"] += trend.leaks
        await asyncio.sleep(2)  # for each router's last usage and access lines
        self._check_accounts()

    def _commands(self):
        return [None, "drain"]

    def _exercised(self):
        return "streams moved", "placed split", "drains", "processes watched", "workers watched"

    async def _exposed(self, taken):
        """Spares one worker for the whole run, since a replacement starts with fresh memory."""
        workers = await self._ready(least=WORKERS)
        if workers and not self._spared:
            self._spared = next(each.id for each in workers if each.role == "decode")
        return workers and [each for each in workers if each.id != self._spared]

    async def _ask(self, case, leave_after):
        if not self._counts["requests"] % self._sample_every:
            self._footprints.sample(self._processes(), self._counts["requests"])
        await super()._ask(case, leave_after)

    def _processes(self):
        """Returns the cluster's processes, with those that have left their parents."""
        found = {psutil.Process(self._served.process.pid), *self._served.descendants()}
        cluster = self._served.settings["cluster"]
        everyone = psutil.process_iter(["environ"])
        return found | {each for each in everyone if (each.info["environ"] or {}).get("KVBATON_CLUSTER") == cluster}

    def _check_accounts(self):
        """Holds usage and access lines to the requests that were sent, and to each other."""
        done = run_kvbaton("usage", "--json", "--address", self._served.address)
        assert done.returncode == 0, done.stderr
        (usage,) = json.loads(done.stdout)["rows"]
        logs = LogSetup("").path.glob(f"{ACCESS_FILE}*")
        lines = [line for log in logs for line in log.read_text().splitlines() if " tenant=soak " in line]
        fields = (dict(word.split("=", 1) for word in line.split() if "=" in word) for line in lines)
        answered = [each for each in fields if int(each["output_tokens"])]
        counts = self._counts
        counts["access lines missing or repeated"] = abs(len(answered) - counts["requests"])
        counts["requests miscounted in usage"] = abs(usage["requests"] - counts["requests"])
        for name in ("prompt_tokens", "cached_tokens", "output_tokens"):
            counts["tokens miscounted in usage"] += abs(usage[name] - sum(int(each[name]) for each in answered))
