"""Settings of the Python process that suit a router, and that only a process of its own may have."""

import gc
import os
import sys
from types import ModuleType
from typing import cast

_YOUNG_OBJECTS = 10_000  # more than the tokens of a step take, so that those are gone before any collection


def hide_torch() -> None:
    """`transformers` imports torch if it can, which costs seconds and 250 MB that a tokenizer has no use for."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", cast(ModuleType, None))


def calm_collector() -> None:
    """Call it once everything is imported. A full collection stops every stream, so they must be short and rare."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
