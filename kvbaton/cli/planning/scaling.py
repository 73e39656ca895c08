"""The flags of `kvbaton plan` that have it run the scaling policy."""

from typing import Any

from kvbaton.cli.flags import read_seconds, within
from kvbaton.cli.traffic import Traffic
from kvbaton.planner.autoscaling import Bounds
from kvbaton_core.errors import SetupError
from kvbaton_core.scaling import USUAL_START_SECONDS
from kvbaton_core.settings import MOST_WORKERS

_MOST_REQUESTS = 10_000_000  # each takes some 500 bytes, and a quarter of a millisecond
_MOST_DAYS = 31


def read_bounds(flags: dict[str, Any]) -> Bounds | None:
    """Returns what the command's parameters ask of scaling, or None if they ask for none."""
    if flags["max_workers"] is None:
        if given := next((name for name in ("min_workers", "start_time") if flags[name] is not None), None):
            raise SetupError(f"--{given.replace('_', '-')} is for scaling, so it needs --max-workers")
        return None
    if not flags["trace"]:
        raise SetupError("--max-workers needs a --trace, since a generated workload has no peaks to follow")
    most = int(within(flags["max_workers"], 1, MOST_WORKERS, "--max-workers"))
    least = 1 if flags["min_workers"] is None else int(within(flags["min_workers"], 1, MOST_WORKERS, "--min-workers"))
    if least > most:
        raise SetupError(f"--min-workers ({least}) is more than --max-workers ({most})")
    start = USUAL_START_SECONDS if flags["start_time"] is None else read_seconds(flags["start_time"], "--start-time")
    return Bounds(least, most, start)


def check_replayable(traffic: Traffic, rate: float | None) -> None:
    """Raises if the whole trace cannot be simulated, at `rate` or else at its own."""
    if not (traffic.rows and traffic.rate):
        raise SetupError("--max-workers needs a trace with times, and this one has none that differ")
    if traffic.rows > _MOST_REQUESTS:
        limit = f"which may have up to {_MOST_REQUESTS:,} requests (it has {traffic.rows:,})"
        raise SetupError(f"--max-workers simulates the whole trace, {limit}; give a part of it, such as a day")
    if (days := traffic.rows / (rate or traffic.rate) / 86_400) > _MOST_DAYS:
        limit = f"which may last up to {_MOST_DAYS} days (it lasts {days:,.0f})"
        raise SetupError(f"--max-workers simulates the whole trace, {limit}; give a part of it, or a higher --rate")
