"""One system in a process of its own, which takes one measurement each time it is asked to."""

import ctypes
import json
import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.engine.systems import SYSTEMS
from benchmarks.engine.workload import WORKLOADS, time_decode, time_prefill

_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_POPULATE_WRITE = 23  # Linux's MADV_POPULATE_WRITE


class SystemProcess:
    """It inherits this process's core."""

    def __init__(self, name: str, python: Path, model: Path, log: Path) -> None:
        self.about: dict[str, Any] = {}
        """The system's versions, settings and peak memory, as of the last measurement."""
        self._name, self._log = name, log
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, "-m", __name__, name, model],
                env=os.environ | _ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )
        try:
            self._receive()  # the first message says that the system has loaded
        except BaseException:
            self.close()
            raise

    def measure(self, workload: str, repeat: int, decode_steps: int) -> Any:
        print(workload, repeat, decode_steps, file=self._process.stdin, flush=True)
        reply = self._receive()
        self.about = reply["about"]
        return reply

    def close(self) -> None:
        self._process.terminate()
        self._process.wait()

    def _receive(self) -> Any:
        assert self._process.stdout
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"{self._name} stopped; its output is in {self._log}")
        return json.loads(line)


def _serve(name: str, model: Path) -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the peers print their logs to standard output
    system = SYSTEMS[name].load(model)
    print(json.dumps("loaded"), file=replies, flush=True)
    for workload, repeat, steps in map(str.split, sys.stdin):
        streams = WORKLOADS[workload]
        rate, tokens = time_decode(system, streams, int(steps)) if streams else time_prefill(system, int(repeat))
        if SYSTEMS[name].is_peer:
            _fault_in_memory()
        about = system.describe() | {"peak_rss_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024}
        print(json.dumps({"rate": rate, "tokens": tokens, "about": about}), file=replies, flush=True)


def _fault_in_memory() -> None:
    """Has the system back all that a peer has allocated, so that no later turn waits for a first write to its KV cache.

    kvbaton does that for itself between requests, and a peer that had run for a while would be past it.
    """
    advise = ctypes.CDLL(None).madvise
    for addresses, access, *_, inode_or_path in map(str.split, Path("/proc/self/maps").read_text().splitlines()):
        if access == "rw-p" and inode_or_path == "0":  # private, and of no file
            start, end = (int(each, 16) for each in addresses.split("-"))
            advise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), _POPULATE_WRITE)


if __name__ == "__main__":
    _serve(sys.argv[1], Path(sys.argv[2]))
