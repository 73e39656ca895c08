"""Tunes the Python interpreter for a server. The effects are global, so the server must own the process."""

import ctypes
import gc
import os
import platform
import sys
import threading
import time
from types import ModuleType
from typing import cast

_YOUNG_OBJECTS = 10_000  # more than the tokens of a step take, so that those are gone before any collection
_TRIM_SECONDS = 10


def hide_torch() -> None:
    """Keeps `transformers` from importing torch, which costs seconds and 250 MB that a tokenizer has no use for."""
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    sys.modules.setdefault("torch", cast(ModuleType, None))


def calm_collector() -> None:
    """Makes full garbage collections short and rare, since each stops every stream. It also makes imports quicker."""
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def keep_heap_trimmed() -> None:
    """Returns the heap's free pages to the system now and then. glibc would keep those of the largest burst."""

    def trim() -> None:
        libc = ctypes.CDLL(None)
        while True:
            time.sleep(_TRIM_SECONDS)
            libc.malloc_trim(0)

    if platform.libc_ver()[0] == "glibc":
        threading.Thread(target=trim, name="trim", daemon=True).start()
