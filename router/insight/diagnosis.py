"""Names a cluster's bottleneck: it finds a cause for each recent request that missed a target, and counts them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from router.insight.findings import Facts, Finding, explain
from router.insight.record import PREFIX_TOKENS, Record

WINDOW_SECONDS = 300
_TOLERATED_MISSES = 0.1  # of the requests
_LEAST_SHARE = 0.2  # of the misses, for a further cause to be named
_LARGE_LOST_SHARE = 0.1  # of the prompt tokens
_SLOW_WORKER = 2.0  # times as slow as its peers
_LEAST_SAMPLES = 3
_LONG_ANSWER = 3  # times the TTFT target
_STEPS_IN_A_HANDOFF = 2  # a decode worker reserves pages between steps, and takes KV in between steps
_PREFILL_CAUSES = ("prefill_queue", "prefill_compute")


@dataclass(frozen=True, slots=True)
class _Straggler:
    worker: str
    phase: str
    ms_per_token: float
    peers_ms_per_token: float


def diagnose(status: dict[str, Any], records: Sequence[Record]) -> list[Finding]:
    """Returns one finding or more, the main one first. `records` are in order of arrival."""
    facts = Facts(status, [record for record in records if record.error != "invalid_argument"])
    if not status["serving"] and not facts.records:
        return [explain("not_serving", facts, [])]
    if not facts.records:
        return [explain(name, facts, []) for name in ("no_requests", *_cache_findings(facts, []))]
    findings = _bottlenecks(facts)
    return findings + [explain(name, facts, []) for name in _cache_findings(facts, findings)]


def _cache_findings(facts: Facts, named: list[Finding]) -> Iterator[str]:
    """Yields what is wrong with the caches, whether or not it has made a request miss a target."""
    lost = [tokens for tokens in facts.lost.tokens.values() if tokens]
    is_large = len(lost) >= _LEAST_SAMPLES and facts.lost_prompt_share >= _LARGE_LOST_SHARE
    if is_large and facts.more_room and all(finding.name != "lost_cache_hits" for finding in named):
        yield "larger_cache"
    if facts.failing_tiers:
        yield "tier_failing"
    if facts.slow_tiers:
        yield "tier_slow"


def _bottlenecks(facts: Facts) -> list[Finding]:
    stragglers = list(_stragglers(facts))
    by_cause: dict[str, list[Record]] = defaultdict(list)
    for record in facts.records:
        if cause := _cause(record, facts):
            by_cause[_root_cause(cause, record, facts, stragglers)].append(record)
    facts.slow_workers.extend(
        f"{each.worker} takes {each.ms_per_token:.3g} ms a token in {each.phase}, and its peers "
        f"{each.peers_ms_per_token:.3g} ms"
        for each in stragglers
    )
    misses = sum(map(len, by_cause.values()))
    if misses <= _TOLERATED_MISSES * len(facts.records):
        verdict = explain("long_answers" if _answers_are_long(facts) else "healthy", facts, [])
        return [verdict, *([explain("slow_worker", facts, by_cause["slow_worker"])] if stragglers else [])]
    main, *others = sorted(by_cause, key=lambda cause: -len(by_cause[cause]))
    named = [main, *(cause for cause in others if len(by_cause[cause]) >= _LEAST_SHARE * misses)]
    return [explain(cause, facts, by_cause[cause]) for cause in named]


def _cause(record: Record, facts: Facts) -> str | None:
    timings, phases = record.timings, record.phases_ms
    if record.outcome == "failed":
        return "failures"
    if record.outcome == "refused" or timings.ttft_ms > facts.ttft_target_ms:
        if record.outcome != "refused" and phases["prefill"] > phases["queue"]:
            return "prefill_compute"
        if record.outcome == "refused" or record.admission_ms > phases["queue"] / 2:
            if record.waited_for == "decode_memory":
                return "decode_memory"
            if record.waited_for == "decode_time":
                return "decode_step"
        return _recompute_cause(facts) if timings.migrations else "prefill_queue"
    step_ms = phases["decode"] / record.gaps if record.gaps else 0
    link_ms = phases["transfer"] - _STEPS_IN_A_HANDOFF * step_ms
    # A long answer's TPOT would hide a stall after its first token.
    if timings.ttft_ms + link_ms > facts.ttft_target_ms and link_ms > timings.ttft_ms:
        return "transfer"
    if not record.gaps or (excess := timings.predicted_ms - record.gaps * facts.tpot_target_ms) <= 0:
        return None
    if link_ms > excess / 2:
        return "transfer"
    return _recompute_cause(facts) if timings.recomputed_n else "decode_step"


def _recompute_cause(facts: Facts) -> str:
    """Returns the likely cause of recomputed KV. A record does not say, but the workers count the reasons."""
    short_of_pages = facts.worker_total("preemptions") + facts.worker_total("reservations_refused")
    if facts.worker_total("transfers_failed") > short_of_pages:
        return "transfer"
    return "decode_memory" if short_of_pages else "failures"


def _root_cause(cause: str, record: Record, facts: Facts, stragglers: list[_Straggler]) -> str:
    timings = record.timings
    slow = {(each.phase, each.worker) for each in stragglers}
    if cause in ("decode_step", "transfer") and ("decode", timings.decode_worker) in slow:
        return "slow_worker"
    if cause in _PREFILL_CAUSES and ("prefill", timings.prefill_worker) in slow:
        return "slow_worker"
    if cause == "prefill_compute" and facts.lost.tokens.get(record.unique_id, 0) > timings.prompt_n / 2:
        return "lost_cache_hits"
    return "lost_cache_hits" if cause == "prefill_queue" and facts.lost_share > 0.5 else cause


def _stragglers(facts: Facts) -> Iterator[_Straggler]:
    """Yields the workers that are far slower than the rest of their pool, within which placement evens out load."""
    roles = {worker["id"]: worker["role"] for worker in facts.status["workers"]}
    for phase, sample in (("prefill", _prefill_sample), ("decode", _decode_sample)):
        times: dict[str, list[float]] = defaultdict(list)
        for worker, milliseconds in filter(None, map(sample, facts.records)):
            times[worker].append(milliseconds)
        medians = {
            worker: median(own) for worker, own in times.items() if worker in roles and len(own) >= _LEAST_SAMPLES
        }
        for worker, own in medians.items():
            peers = [theirs for peer, theirs in medians.items() if peer != worker and roles[peer] == roles[worker]]
            if peers and own > _SLOW_WORKER * median(peers) and _matters(phase, worker, own, facts):
                yield _Straggler(worker, phase, own, median(peers))


def _matters(phase: str, worker: str, ms_per_token: float, facts: Facts) -> bool:
    """Returns whether the worker takes over half of its target. Far below that, a difference is noise."""
    if phase == "decode":
        return ms_per_token > facts.tpot_target_ms / 2
    own = [record.timings.ttft_ms for record in facts.records if record.timings.prefill_worker == worker]
    return median(own) > facts.ttft_target_ms / 2


def _prefill_sample(record: Record) -> tuple[str, float] | None:
    """Returns the prefill worker and its ms a token, or None for a short prompt, whose time is mostly one step's."""
    timings = record.timings
    is_sample = timings.predicted_n and timings.prompt_n >= PREFIX_TOKENS
    return (timings.prefill_worker, timings.prompt_ms / timings.prompt_n) if is_sample else None


def _decode_sample(record: Record) -> tuple[str, float] | None:
    is_sample = record.gaps and not record.timings.recomputed_n
    return (record.timings.decode_worker, record.phases_ms["decode"] / record.gaps) if is_sample else None


def _answers_are_long(facts: Facts) -> bool:
    return median(record.phases_ms["decode"] for record in facts.records) > _LONG_ANSWER * facts.ttft_target_ms
