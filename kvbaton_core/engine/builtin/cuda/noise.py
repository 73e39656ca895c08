"""The host sampler's noise, made on the device, so that a seed draws the same tokens on a GPU as on any other worker.

That noise is NumPy's float32 exponential: a ziggurat that reads 32-bit words from PCG64. Both look sequential, and
neither is. PCG64 can jump to any word. The ziggurat takes a second word for about 2% of its tries and then rejects
some, so two running sums tell which words begin a try, and which token each result belongs to.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from kvbaton_core.engine.builtin.cuda.batch import upload

_MULTIPLIER = 0x2360ED051FC65DA44385DF649FCCF645  # of PCG64's 128-bit state
_LANES = 1024  # each takes one 64-bit output, which is two words
_LAYERS = 256
_TAIL_START = tl.constexpr(7.69711747013104972)
_LAYER_AREA = 0.0039496598225815571993


class DeviceNoise:
    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._jumps = upload(_jumps(), device)
        self._layers = upload(_ziggurat(), device)

    def __call__(self, keys: list[list[int]]) -> Tensor:
        """Returns a row for each key, as `Generator(PCG64(key)).standard_exponential(size, float32)` does."""
        states = [np.random.PCG64(key).state["state"] for key in keys]
        seeds = upload(_halves([[state["state"], state["inc"]] for state in states]), self._jumps.device)
        noise = self._layers.new_empty((len(keys), self._size))
        # A fused multiply-add would round otherwise than NumPy, and one different rejection shifts the rest of a row.
        _exponentials[(len(keys),)](
            seeds, self._jumps, self._layers, noise, self._size, _LANES, _LAYERS, num_warps=16, enable_fp_fusion=False
        )
        return noise


def _jumps() -> NDArray[np.int64]:
    """Returns, for 0 to `_LANES` + 1 steps, the (a, c) for which they take a state to a * state + c * increment."""
    jumps = [[1, 0]]
    for _ in range(_LANES + 1):
        a, c = jumps[-1]
        jumps.append([a * _MULTIPLIER % 2**128, (c * _MULTIPLIER + 1) % 2**128])
    return _halves(jumps)


def _halves(rows: list[list[int]]) -> NDArray[np.int64]:
    """Returns each 128-bit number as its high and its low 64 bits."""
    return np.array([[divmod(number, 2**64) for number in row] for row in rows], np.uint64).view(np.int64)


def _ziggurat() -> NDArray[np.float32]:
    """Returns each layer's width for a step of a 23-bit draw, the draws that need no test, and its height."""
    edges = [_TAIL_START.value]
    while len(edges) < _LAYERS - 1:
        edges.append(-math.log(_LAYER_AREA / edges[-1] + math.exp(-edges[-1])))
    edges = [0, *reversed(edges)]
    widths = np.array([_LAYER_AREA * math.exp(edges[-1]), *edges[1:]])  # the base layer includes the tail
    table = [widths / 2**23, np.round(np.roll(edges, 1) / widths * 2**23), np.exp(-np.array(edges))]
    return np.array([[float(f"{entry:.9g}") for entry in row] for row in table], np.float32)  # NumPy's have 9 digits


@triton.jit
def _load_wide(at: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(at).to(tl.uint64), tl.load(at + 1).to(tl.uint64)


@triton.jit
def _multiply_add(
    factor: tl.tensor, high: tl.tensor, low: tl.tensor, plus_high: tl.tensor, plus_low: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the number at `factor` times one number plus another, all in 128 bits."""
    factor_high, factor_low = _load_wide(factor)
    new_low = factor_low * low + plus_low
    carry = (new_low < plus_low).to(tl.uint64)
    return tl.umulhi(factor_low, low) + factor_high * low + factor_low * high + plus_high + carry, new_low


@triton.jit
def _jump(jump: tl.tensor, high: tl.tensor, low: tl.tensor, increment: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    zero = tl.zeros(jump.shape, tl.uint64)
    increment_high, increment_low = _load_wide(increment)
    added_high, added_low = _multiply_add(jump + 2, increment_high + zero, increment_low + zero, zero, zero)
    return _multiply_add(jump, high + zero, low + zero, added_high, added_low)


@triton.jit
def _words(high: tl.tensor, low: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns the two words of a state's output, in the order in which NumPy uses them."""
    folded, turn = high ^ low, high >> 58
    output = (folded >> turn) | (folded << ((64 - turn) & 63))
    return output.to(tl.uint32), (output >> 32).to(tl.uint32)


@triton.jit
def _try(
    word: tl.tensor, next_word: tl.tensor, layers: tl.tensor, LAYERS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the result of a try that begins at `word`, whether it is accepted, and whether it takes the next word."""
    layer, draw = ((word >> 1) & (LAYERS - 1)).to(tl.int32), (word >> 9).to(tl.float32)
    result = draw * tl.load(layers + layer)
    is_tested = draw >= tl.load(layers + LAYERS + layer)
    uniform = (next_word >> 8).to(tl.float32) * (1.0 / (1 << 24))
    bottom, top = tl.load(layers + 2 * LAYERS + layer), tl.load(layers + 2 * LAYERS + layer - 1)
    density = tl.exp(-result.to(tl.float64)).to(tl.float32)  # float32's own is only approximate on a GPU
    accepted = ~is_tested | (layer == 0) | ((top - bottom) * uniform + bottom < density)
    return tl.where(is_tested & (layer == 0), _TAIL_START - tl.log(1.0 - uniform), result), accepted, is_tested


@triton.jit
def _exponentials(
    seeds: tl.tensor,
    jumps: tl.tensor,
    layers: tl.tensor,
    noise: tl.tensor,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
    LAYERS: tl.constexpr,
) -> None:
    """Fills one row. In each round a lane has two words, and sees the one after them."""
    seed, lane = seeds + 4 * tl.program_id(0), tl.arange(0, LANES)
    noise += tl.program_id(0).to(tl.int64) * SIZE
    high, low = _load_wide(seed)
    high, low = _jump(jumps + 4 * (lane + 1), high, low, seed + 2)
    filled, carried = 0, 0
    while filled < SIZE:
        first, second = _words(high, low)
        next_high, next_low = _jump(jumps + 4 + 0 * lane, high, low, seed + 2)
        third, _ = _words(next_high, next_low)
        first_result, first_accepted, first_is_tested = _try(first, second, layers, LAYERS)
        second_result, second_accepted, second_is_tested = _try(second, third, layers, LAYERS)

        # Whether a lane takes the next lane's first word is settled by the last lane whose words are not both tested.
        settled = tl.where(first_is_tested & second_is_tested, carried, 2 * (lane + 1) + second_is_tested.to(tl.int32))
        takes_next = tl.associative_scan(settled, 0, _larger) & 1
        is_taken = tl.where(lane == 0, carried, tl.gather(takes_next, tl.maximum(lane - 1, 0), 0)) == 1
        has_first = (~is_taken & first_accepted).to(tl.int32)
        has_second = ((is_taken | ~first_is_tested) & second_accepted).to(tl.int32)

        end = filled + tl.cumsum(has_first + has_second, 0)
        tl.store(noise + end - has_second - 1, first_result, (has_first == 1) & (end - has_second <= SIZE))
        tl.store(noise + end - 1, second_result, (has_second == 1) & (end <= SIZE))
        filled, carried = tl.max(end, 0), tl.max(settled, 0) & 1
        high, low = _jump(jumps + 4 * LANES + 0 * lane, high, low, seed + 2)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)
