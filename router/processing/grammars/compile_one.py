"""A program that compiles the grammar on its standard input, and prints the error if there is one.

A schema of fifty bytes can make llguidance take all of a machine's memory, or overflow its stack. Neither can be caught
inside a process, so each new grammar is tried in this one before any worker sees it.
"""

import contextlib
import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

_STACK_BYTES = 2 << 20  # well under what the workers' threads have


def _compile(grammar: str) -> None:
    matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    matcher.compute_bitmask()
    sys.stdout.buffer.write(matcher.get_error().encode())


def main(memory_bytes: int, cpu_seconds: int) -> None:
    limits = {resource.RLIMIT_CORE: 0, resource.RLIMIT_DATA: memory_bytes, resource.RLIMIT_CPU: cpu_seconds}
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError, OSError):  # a lower one is in force, or the system has no such limit
            resource.setrlimit(kind, (limit, limit))
    threading.stack_size(_STACK_BYTES)
    threading.excepthook = lambda failure: print(f"llguidance failed: {failure.exc_value}")
    thread = threading.Thread(target=_compile, args=(sys.stdin.buffer.read().decode(),))
    thread.start()
    thread.join()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
