"""Spans of time as people write them, in flags and settings."""

import re

_SECONDS = {"ms": 1e-3, "s": 1.0, "sec": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0}


def parse_seconds(text: str, default_unit: str = "") -> float | None:
    """Returns the seconds in a text such as 50ms, or None if it is no time. A bare number needs a `default_unit`."""
    found = re.fullmatch(r"(\d*\.?\d+(?:e-?\d+)?) ?([a-z]*)", text.strip().lower())
    if not found or (unit := found[2] or default_unit) not in _SECONDS:
        return None
    return float(found[1]) * _SECONDS[unit]
