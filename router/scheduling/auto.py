"""`auto` placement: forecasts each way to run a request, takes the cheapest, and says why."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

from router.scheduling.forecast import Forecast
from router.scheduling.least_loaded import Candidate, Reason
from router.scheduling.load import Load, Loads, Shape

_SHORTLIST = 3  # of each pool, by each measure
_FEW = 4 * _SHORTLIST
_CROWDED = 0.7  # of the target for the token gap
_FETCH_GAIN = 2  # a fetch uses a second worker and a link, so it must be this much quicker than computing


class Choice(NamedTuple):
    reader: Candidate
    writer: Candidate
    reason: Reason
    holder: Candidate | None = None
    """The worker from which the reader is to fetch its cached prefix first."""


class _Reading(NamedTuple):
    cost: float
    forecast: Forecast
    holder: Candidate | None


def shortlist(candidates: Sequence[Candidate]) -> Sequence[Candidate]:
    """A forecast takes ten times as long as a count of tokens, which is enough to rule most workers out."""
    if len(candidates) <= _FEW:
        return candidates
    listed = [min(candidates, key=attrgetter("uncached_tokens"))]
    for role in ("prefill", "decode"):
        pool = [each for each in candidates if each.role == role]
        listed += sorted(pool, key=attrgetter("compute_cost"))[:_SHORTLIST]
        writing = [each for each in pool if each.fits_answer and (each.decode_load or role == "decode")]
        listed += sorted(writing, key=attrgetter("decode_load"))[:_SHORTLIST]
    return list({each.id: each for each in listed}.values())


def unpaired_as_decode(candidates: Sequence[Candidate], everyone: Sequence[Candidate]) -> list[Candidate]:
    """Returns the candidates, with each prefill worker that can pair with no decode worker counted as a decode worker.

    A prefill worker is kept free of streams so that it can compute other workers' prompts, and these have none.
    """
    decoders = [each for each in everyone if each.role == "decode"]
    unchanged, unpaired = [], []
    for each in candidates:
        partners = () if each.kv_format.immovable else decoders
        if each.role == "decode" or any(_can_pair(each, decoder) for decoder in partners):
            unchanged.append(each)
        else:
            unpaired.append(replace(each, role="decode"))
    return unchanged + unpaired


def choose(
    view: Loads[Load],
    request: Shape,
    candidates: Sequence[Candidate],
    can_read: Callable[[Candidate], bool],
    can_write: Callable[[Candidate], bool],
) -> Choice | None:
    """Returns the placement with the lowest forecast cost, or None if no worker has room.

    Each candidate must have measured its steps, and have been through `unpaired_as_decode`.
    """
    forecasts = [Forecast(view, request, candidate) for candidate in candidates]
    warmest = min(forecasts, key=attrgetter("candidate.uncached_tokens"))
    readings = {each: _reading(each, warmest) for each in forecasts if can_read(each.candidate)}
    writers = _writers([each for each in forecasts if can_write(each.candidate)])
    prefillers = sorted(
        (it for each, it in readings.items() if each.candidate.role == "prefill"), key=attrgetter("cost")
    )

    options = [(readings[each].cost + each.write_cost, readings[each], each) for each in writers if each in readings]
    for writer in writers:
        partners = (each for each in prefillers if _can_pair(each.forecast.candidate, writer.candidate))
        if (reading := next(partners, None)) and reading.forecast is not writer and _is_writing(writer):
            cost = reading.cost + writer.write_cost + writer.cost_of_taking_over(reading.forecast)
            options.append((cost, reading, writer))
    if not options:
        return None
    _, reading, writer = min(options, key=lambda option: option[0])
    reason = _reason(len(request.prompt), reading.forecast, writer, forecasts)
    return Choice(reading.forecast.candidate, writer.candidate, reason, reading.holder)


def _writers(able: list[Forecast]) -> list[Forecast]:
    """A stream slows every later prompt on its worker, so prefill workers write one by one, as the others fill up."""
    for tier in ([each for each in able if each.candidate.role == "decode"], list(filter(_is_writing, able))):
        if any(each.crowding < _CROWDED for each in tier):
            return tier
    return able


def _is_writing(worker: Forecast) -> bool:
    return worker.candidate.role == "decode" or worker.streams > 0


def _can_pair(source: Candidate, target: Candidate) -> bool:
    return source.kv_format.mismatch(target.kv_format) is None


def _reading(forecast: Forecast, warmest: Forecast) -> _Reading:
    holder = warmest.candidate
    if holder.uncached_tokens < forecast.candidate.uncached_tokens:
        rest, fetching = forecast.work_for(holder.uncached_tokens), forecast.seconds_to_fetch(warmest)
        if _FETCH_GAIN * fetching < forecast.work - rest and _can_pair(holder, forecast.candidate):
            return _Reading(forecast.cost_of_reading(rest, delay=fetching), forecast, holder)
    return _Reading(forecast.read_cost, forecast, None)


def _reason(prompt_tokens: int, reader: Forecast, writer: Forecast, everyone: list[Forecast]) -> Reason:
    own = writer.candidate
    if reader is not writer:
        return "spares_streams" if own.decode_load or reader.work >= writer.work else "sooner"
    if own.role == "prefill":
        return "decode_busy"
    partners = [each for each in everyone if each.candidate.role == "prefill" and _can_pair(each.candidate, own)]
    if not partners:
        return "no_pair"
    if own.uncached_tokens <= prompt_tokens / 2:
        return "cached"
    if writer.shipping_seconds(own.uncached_tokens) > writer.work / 2:
        return "slow_link"
    is_free = any(not (each.candidate.prefill_load or each.candidate.decode_load) for each in partners)
    return "short_prompt" if is_free else "prefill_busy"
