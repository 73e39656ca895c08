"""Refuses a grammar that compile_one.py cannot compile within its limits, and caches the verdict."""

import asyncio
import hashlib
import logging
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from grpc import StatusCode

from kvbaton_core.errors import KvbatonError, invalid
from router.processing.grammars.builder import Grammar

logger = logging.getLogger(__name__)
_MEMORY_MIB = 256
_CPU_SECONDS = 5
_WALL_SECONDS = 30
_SUBPROCESSES_AT_ONCE = 4
_CACHED_VERDICTS = 4096
_PROGRAM = Path(__file__).with_name("compile_one.py")
_ERROR_LOCATION = re.compile(r"at (\d+)\(\d+\): (?:failed to compile JSON schema: )?")


class GrammarChecker:
    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_SUBPROCESSES_AT_ONCE, thread_name_prefix="grammar-checks")
        self._faults: dict[bytes, str] = {}  # least recently used first

    async def check(self, grammar: Grammar) -> None:
        key = hashlib.sha256(grammar.portable.encode()).digest()
        fault = self._faults.get(key)
        if fault is None:
            fault = await asyncio.get_running_loop().run_in_executor(self._threads, self._find_fault, key, grammar)
        self._faults.pop(key, None)
        self._faults[key] = fault
        if len(self._faults) > _CACHED_VERDICTS:
            del self._faults[next(iter(self._faults))]
        if fault:
            raise invalid(fault)

    def _find_fault(self, key: bytes, grammar: Grammar) -> str:
        if (known := self._faults.get(key)) is not None:  # another request brought the same one a moment earlier
            return known
        # Not asyncio's subprocess: uvloop would fork a process that has gRPC's threads in it.
        command = [sys.executable, "-P", str(_PROGRAM), str(_MEMORY_MIB << 20), str(_CPU_SECONDS)]
        try:
            done = subprocess.run(command, input=grammar.portable.encode(), capture_output=True, timeout=_WALL_SECONDS)
        except (OSError, subprocess.TimeoutExpired) as error:
            logger.warning("a grammar could not be checked: %s", error)
            raise KvbatonError(StatusCode.UNAVAILABLE, "the router is too busy to compile the schema") from None
        if done.returncode > 0:
            logger.error("the grammar subprocess failed: %s", done.stderr.decode(errors="replace"))
            raise KvbatonError(StatusCode.INTERNAL, "the router cannot compile schemas; its log has the details")
        if done.returncode < 0:
            return f"the schema is too complex to compile within {_MEMORY_MIB} MiB and {_CPU_SECONDS} s"
        return _explain(done.stdout.decode(), grammar.sources)


def _explain(report: str, sources: list[str]) -> str:
    """Returns llguidance's error for the client, without the lines that quote a grammar that it has never seen."""
    first, *rest = report.split("\n")
    further = (line.removeprefix("error: ")[:200] for line in rest if line.startswith("error: "))
    error = " ".join([first[:500], *further])
    location = _ERROR_LOCATION.match(error)
    if location and int(location[1]) <= len(sources):
        return f"{sources[int(location[1]) - 1]} cannot be enforced: {error[location.end() :]}"
    if error.startswith("NoExtension"):
        error = "no JSON value matches it"
    return error and f"the schema cannot be enforced: {error}"
