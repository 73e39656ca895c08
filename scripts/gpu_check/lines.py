"""The lines of the report."""

import traceback
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Line:
    verdict: Literal["ok", "FAILED", "skipped", "info"]
    name: str
    text: str


def judged(passed: bool, name: str, text: str) -> Line:
    return Line("ok" if passed else "FAILED", name, text)


def failure(name: str, error: Exception) -> Line:
    traceback.print_exception(error)
    first_line = str(error).strip().partition("\n")[0]
    return Line("FAILED", name, f"{type(error).__name__}: {first_line}")
