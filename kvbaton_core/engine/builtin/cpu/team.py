"""Shares a pass among threads without returning to Python.

A pass is a list of stages, each cut into as many shares as there are threads. Threads take numbered tickets, one for
each share. They wait for work to be finished, never for each other to arrive, so the others cover for a late thread.
"""

from typing import NamedTuple

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from kvbaton_core.engine.builtin.cpu.jit import Call, kernel, primitive
from kvbaton_core.engine.builtin.cpu.vector import INT32, INT64, Value, emit_element_pointer

_TAKEN, _FINISHED = 0, 16  # far enough apart to have a cache line each
_SPINS_BEFORE_YIELDING = 2000


class Team(NamedTuple):
    size: int
    counters: NDArray[np.int64]


class Share(NamedTuple):
    number: int
    of: int


def new_team(size: int) -> Team:
    """Returns a team with fresh counters, good for one pass."""
    return Team(size, np.zeros(_FINISHED + 1, np.int64))


@kernel
def take_share(team: Team) -> tuple[int, Share]:
    """Claims the next stage and share that no thread has taken."""
    ticket = _increment(team.counters, _TAKEN)
    return ticket // team.size, Share(ticket % team.size, team.size)


@kernel
def wait_for_stages_before(team: Team, stage: int) -> None:
    spins = 0
    while _read(team.counters, _FINISHED) < stage * team.size:
        spins += 1
        if spins > _SPINS_BEFORE_YIELDING:  # the thread that we wait for may need this core
            _yield_core()


@kernel
def finish_share(team: Team) -> None:
    _increment(team.counters, _FINISHED)


@kernel
def portion(count: int, share: Share) -> tuple[int, int]:
    """Returns the start and end of this share's part of `count` items."""
    return count * share.number // share.of, count * (share.number + 1) // share.of


@primitive(types.int64)
def _increment(call: Call, counters: Value, *index: Value) -> Value:
    return call.builder.atomic_rmw("add", emit_element_pointer(call, counters, index, INT64), INT64(1), "acq_rel")


@primitive(types.int64)
def _read(call: Call, counters: Value, *index: Value) -> Value:
    return call.builder.load_atomic(emit_element_pointer(call, counters, index, INT64), "acquire", align=8)


@primitive(types.void)
def _yield_core(call: Call) -> None:
    call.llvm("sched_yield", INT32)
