"""`auto` placement: forecasts each way to run a request, takes the cheapest, and says why."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import NamedTuple

from router.scheduling.forecast import Forecast
from router.scheduling.interface import Candidate, Placement, Reason, RequestShape
from router.scheduling.load import ClusterLoad, WorkerLoad

_SHORTLIST = 3  # of each pool, by each measure
_FEW = 4 * _SHORTLIST
_LEAST_PREFILL_SHARE = 0.3  # of a request's time; with less, no worker is worth keeping free for prefill
_MOST_COLOCATED_SHARE = 0.8  # with more, the decode pool's few streams leave it time enough for prompts
_FETCH_GAIN = 2  # a fetch uses a second worker and a link, so it must be this much quicker than computing


class _Prefill(NamedTuple):
    """The cheapest way to prefill on one worker."""

    cost: float
    worker: Forecast
    prefix_source: Candidate | None


def shortlist(candidates: list[Candidate]) -> list[Candidate]:
    """Returns the candidates that are worth a forecast, which takes ten times as long as a count of tokens."""
    if len(candidates) <= _FEW:
        return candidates
    listed = [min(candidates, key=_coldness)]
    for role in ("prefill", "decode"):
        pool = [each for each in candidates if each.role == role]
        listed += sorted(pool, key=attrgetter("compute_cost"))[:_SHORTLIST]
        decoding = [each for each in pool if each.fits_answer and (each.decode_load or role == "decode")]
        listed += sorted(decoding, key=attrgetter("decode_load"))[:_SHORTLIST]
    return list({each.id: each for each in listed}.values())


def unpaired_as_decode(candidates: list[Candidate], everyone: list[Candidate]) -> list[Candidate]:
    """Returns the candidates, with each prefill worker that can pair with no decode worker counted as a decode worker.

    A prefill worker is kept free of streams so that it can compute other workers' prompts, and these have none.
    """
    decode_pool = [each for each in everyone if each.role == "decode"]
    unchanged, unpaired = [], []
    for each in candidates:
        partners = () if each.kv_format.immovable else decode_pool
        if each.role == "decode" or any(map(each.can_send_to, partners)):
            unchanged.append(each)
        else:
            unpaired.append(replace(each, role="decode"))
    return unchanged + unpaired


def cheapest(
    cluster: ClusterLoad[WorkerLoad],
    request: RequestShape,
    candidates: list[Candidate],
    can_prefill: Callable[[Candidate], bool],
    can_decode: Callable[[Candidate], bool],
) -> Placement | None:
    """Returns the placement with the lowest forecast cost, or None if no worker has capacity.

    Each candidate must have measured its steps, and have been through `unpaired_as_decode`.
    """
    can_begin = any(can_prefill(each) and (each.role == "prefill" or can_decode(each)) for each in candidates)
    if not (can_begin and any(map(can_decode, candidates))):
        return None  # a queued request asks at every release, so it is spared the forecasts
    forecasts = [Forecast(cluster, request, candidate) for candidate in candidates]
    warmest = min(forecasts, key=lambda each: _coldness(each.candidate))
    prefills = {each: _prefill_on(each, warmest) for each in forecasts if can_prefill(each.candidate)}
    decodes = [each for each in forecasts if can_decode(each.candidate)]
    prefill_share = warmest.prefill_share(max(cluster.usual_prefill_tokens, warmest.candidate.tokens_to_compute))
    decode_pool_idles = any(each.is_nearly_idle for each in decodes if each.candidate.role == "decode")
    colocate = _is_better_colocated(candidates, prefill_share)
    if (prefill_share > _LEAST_PREFILL_SHARE or decode_pool_idles) and not colocate:
        decodes = _sparing_prefill_pool(decodes)
    prefill_pool = [each for each in prefills.values() if each.worker.candidate.role == "prefill"]
    prefill_pool.sort(key=attrgetter("cost"))

    options = [(prefills[each].cost + each.decode_cost, prefills[each], each) for each in decodes if each in prefills]
    may_split = not (colocate and options)
    for decode in filter(_is_decoding, decodes if may_split else ()):
        partners = (each for each in prefill_pool if each.worker.candidate.can_send_to(decode.candidate))
        if (prefill := next(partners, None)) and prefill.worker is not decode:
            handoff_cost = decode.handoff_cost(prefill.worker) + decode.copy_cost(warmest)
            options.append((prefill.cost + decode.decode_cost + handoff_cost, prefill, decode))
    if not options:
        return None
    _, prefill, decode = min(options, key=itemgetter(0))
    reason = _reason(len(request.prompt), prefill.worker, decode, forecasts)
    return Placement(prefill.worker.candidate, decode.candidate, reason, prefill.prefix_source)


def prefix_source(
    cluster: ClusterLoad[WorkerLoad], request: RequestShape, prefill: Candidate, candidates: list[Candidate]
) -> Candidate | None:
    """Returns the worker from which `prefill` should fetch the prefix, if that beats restoring and computing it."""
    warmest = Forecast(cluster, request, min(candidates, key=_coldness))
    return _prefill_on(Forecast(cluster, request, prefill), warmest).prefix_source


def _coldness(candidate: Candidate) -> tuple[int, int]:
    return candidate.tokens_to_compute, candidate.saved_tokens


def _is_better_colocated(candidates: list[Candidate], prefill_share: float) -> bool:
    """Returns whether the only prefill worker is busy, in traffic that has a good deal to decode too.

    Prompts then spill onto the decode pool, where all the streams together would leave them little time within the
    target. So hand-offs stop, and every worker takes its share of both. A larger pool is often all busy, but briefly.
    """
    pool = [each for each in candidates if each.role == "prefill"]
    return prefill_share < _MOST_COLOCATED_SHARE and len(pool) == 1 and pool[0].prefill_load > 0


def _sparing_prefill_pool(able: list[Forecast]) -> list[Forecast]:
    """Returns the workers that may decode: those of the tier, and any that has far more of the prompt cached."""
    tier = _decode_tier(able)
    to_compute = min((each.candidate.tokens_to_compute for each in tier), default=0)
    return tier + [each for each in able if each.candidate.is_far_warmer(to_compute)]


def _decode_tier(able: list[Forecast]) -> list[Forecast]:
    """Returns the first of these that is not crowded: the decode pool, all that decode already, or every worker.

    A stream slows every later prompt on its worker, so prefill workers start to decode one by one.
    """
    for tier in ([each for each in able if each.candidate.role == "decode"], list(filter(_is_decoding, able))):
        if not all(each.is_crowded for each in tier):
            return tier
    return able


def _is_decoding(worker: Forecast) -> bool:
    return worker.candidate.role == "decode" or worker.streams > 0


def _prefill_on(worker: Forecast, warmest: Forecast) -> _Prefill:
    source = warmest.candidate
    if source.tokens_to_compute < worker.candidate.uncached_tokens and source is not worker.candidate:
        rest, fetching = worker.work_for(source.tokens_to_compute), worker.seconds_to_fetch(warmest)
        without_fetch = worker.restore_seconds + worker.work - rest
        if _FETCH_GAIN * fetching < without_fetch and source.can_send_to(worker.candidate):
            cost = worker.prefill_cost(rest, delay=fetching) + worker.copy_cost(warmest) + warmest.restore_cost()
            return _Prefill(cost, worker, source)
    return _Prefill(worker.prefill_cost(worker.work, worker.restore_seconds) + worker.restore_cost(), worker, None)


def _reason(prompt_tokens: int, prefill: Forecast, decode: Forecast, everyone: list[Forecast]) -> Reason:
    chosen = decode.candidate
    if prefill is not decode:
        return "spares_streams" if chosen.decode_load or prefill.work >= decode.work else "sooner"
    if chosen.role == "prefill":
        return "cached" if chosen.tokens_to_compute <= prompt_tokens / 2 else "decode_busy"
    candidates = (each.candidate for each in everyone)
    partners = [each for each in candidates if each.role == "prefill" and each.can_send_to(chosen)]
    if not partners:
        return "no_pair"
    if chosen.tokens_to_compute <= prompt_tokens / 2:
        return "cached"
    if decode.transfer_seconds(chosen.uncached_tokens) > decode.work / 2:
        return "slow_link"
    has_idle_partner = any(not (each.prefill_load or each.decode_load) for each in partners)
    return "short_prompt" if has_idle_partner else "prefill_busy"
