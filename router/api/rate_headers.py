"""A tenant's limits in the headers that OpenAI's and Anthropic's clients know."""

import math
import time

from router.lifecycle.call import Call

_OPENAI = "x-ratelimit-{part}-{unit}"
_ANTHROPIC = "anthropic-ratelimit-{unit}-{part}"
RATE_HEADERS = [
    name.format(part=part, unit=unit)
    for name in (_OPENAI, _ANTHROPIC)
    for unit in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
]


def rate_headers(call: Call) -> dict[str, str]:
    """Returns the limits as they stood when the call was let in or refused."""
    headers, is_anthropic = {}, call.api == "anthropic"
    for unit, limit, remaining, full_at in call.allowance.quotas if call.allowance else ():
        reset = _timestamp(full_at) if is_anthropic else _duration(full_at - time.time())
        for part, value in (("limit", limit), ("remaining", remaining), ("reset", reset)):
            headers[(_ANTHROPIC if is_anthropic else _OPENAI).format(part=part, unit=unit)] = str(value)
    return headers


def _timestamp(at: float) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(math.ceil(at)))


def _duration(seconds: float) -> str:
    """Returns the time as Go writes it, such as 6m0s or 1.5s."""
    minutes, milliseconds = divmod(max(0, math.ceil(seconds * 1000)), 60_000)
    return f"{minutes}m" * bool(minutes) + f"{milliseconds / 1000:g}s"
