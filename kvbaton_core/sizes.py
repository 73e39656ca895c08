"""Numbers of bytes, as people read them."""

import math

_UNITS = (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))


def size(count: float) -> str:
    for unit, scale in _UNITS:
        if count >= scale:
            return f"{count / scale:.1f} {unit}"
    return f"{count:.0f} B"


def size_flag(count: float) -> str:
    """Returns a size as a flag takes it, rounded up to two figures."""
    unit, scale = next((each for each in _UNITS if count >= each[1]), _UNITS[-1])
    step = 10 ** math.floor(math.log10(max(count, scale))) // 10
    return f"{math.ceil(count / step) * step / scale:g}{unit}"
