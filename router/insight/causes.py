"""Finds the cause of each request that missed a target, was refused, failed or was given up."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from router.insight.facts import Facts
from router.insight.record import PREFIX_TOKENS, Record
from router.insight.stretches import Ending

TOLERATED_MISSES = 0.1  # of the requests
LEAST_SAMPLES = 3
_LATEST_SAMPLES = 5
_SLOW_WORKER = 2.0  # times as slow as its peers
_STEPS_IN_A_HANDOFF = 2  # a decode worker reserves pages between steps, and takes KV in between steps
_SLIGHT_WAIT = 0.25  # of a prompt's own prefill; even an idle cluster has to tokenize it and send it on
_SHORTAGES = {"decode_memory": "decode_memory", "decode_time": "decode_step"}
_WANT_OF_WORKERS = ("prefill_queue", "decode_memory", "decode_step", "lost_cache_hits", "slow_worker")


class Straggler(NamedTuple):
    worker: str
    phase: str
    ms_per_token: float
    peers_ms_per_token: float


def endings(facts: Facts) -> list[Ending]:
    """Returns how each request ended that the cluster answers for."""
    slow = {(each.phase, each.worker) for each in stragglers(facts)}
    recorded = [_ending(record, facts, slow) for record in facts.records if _is_judged(record)]
    return recorded + list(_unrecorded(facts, recorded))


def _is_judged(record: Record) -> bool:
    """A bad request is its client's fault. Background work may wait, as may any for a load, but should not break."""
    if record.error == "invalid_argument":
        return False
    return record.shows_speed or (record.outcome == "failed" and record.error != "deadline_exceeded")


def _ending(record: Record, facts: Facts, slow: set[tuple[str, str]]) -> Ending:
    cause = _root_cause(_cause(record, facts), record, facts, slow)
    if record.outcome == "cancelled" and (not record.timings.predicted_n or _had_stalled(record, facts)):
        return Ending(record.arrived_at, record.ended_at, "gave_up", record, behind=cause)
    return Ending(record.arrived_at, record.ended_at, cause, record)


def _unrecorded(facts: Facts, recorded: list[Ending]) -> Iterator[Ending]:
    """Yields the early refusals. Those of the queue have the cause of the ones that did leave a record."""
    refused = Counter(each.cause for each in recorded if each.was_refused)
    slowed = Counter(each.behind or each.cause for each in recorded if (each.behind or each.cause) in _WANT_OF_WORKERS)
    # Slow workers fill a router too, and a higher limit would then only lengthen the waits.
    workers_are_behind = slowed.total() > TOLERATED_MISSES * len(recorded)
    behind = max(slowed, key=slowed.__getitem__) if workers_are_behind else None
    causes = {
        "queue": max(refused, key=refused.__getitem__, default="prefill_queue"),
        "max_requests": behind or "router_full",
        "open_files": behind or "open_files",
        "unavailable": "outage",
        "internal": "failures",
    }
    for tally in facts.tallies:
        for kind in tally.refusals.keys() & causes.keys():
            yield Ending(tally.at, tally.at, causes[kind], count=tally.refusals[kind])


def _had_stalled(record: Record, facts: Facts) -> bool:
    """Returns whether the request ended long after its last token."""
    return record.total_ms - record.timings.ttft_ms - record.timings.predicted_ms > facts.ttft_target_ms


def _cause(record: Record, facts: Facts) -> str | None:
    timings, phases = record.timings, record.phases_ms
    if record.outcome == "failed":
        return "failures"
    if record.outcome == "refused":
        return _SHORTAGES.get(record.waited_for, "prefill_queue")
    if record.task == "embed":
        return "prefill_queue" if record.targeted_ms > facts.ttft_target_ms else None
    if timings.ttft_ms > facts.ttft_target_ms:
        return _ttft_cause(record, facts)
    if record.outcome == "cancelled" and _had_stalled(record, facts):
        return _recompute_cause(facts)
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


def _ttft_cause(record: Record, facts: Facts) -> str:
    """Returns why the first token was late. The others' part of a shared pass is a wait, like time in a queue."""
    own_ms = facts.sharing.own_prefill_ms(record)
    wait_ms = record.timings.ttft_ms - own_ms
    if record.admission_ms > max(own_ms, wait_ms / 2) and record.waited_for in _SHORTAGES:
        return _SHORTAGES[record.waited_for]
    if record.timings.migrations:
        return _recompute_cause(facts)
    would_miss_alone = own_ms > facts.ttft_target_ms
    return "prefill_compute" if wait_ms < own_ms * (1 if would_miss_alone else _SLIGHT_WAIT) else "prefill_queue"


def _recompute_cause(facts: Facts) -> str:
    """Returns the likely cause of recomputed KV. A record does not say, but the workers count the reasons."""
    short_of_pages = facts.worker_total("preemptions") + facts.worker_total("reservations_refused")
    if facts.worker_total("transfers_failed") > short_of_pages:
        return "transfer"
    return "decode_memory" if short_of_pages else "failures"


def _root_cause(cause: str | None, record: Record, facts: Facts, slow: set[tuple[str, str]]) -> str | None:
    timings = record.timings
    if cause in ("decode_step", "transfer") and ("decode", timings.decode_worker) in slow:
        return "slow_worker"
    if cause in ("prefill_queue", "prefill_compute") and ("prefill", timings.prefill_worker) in slow:
        return "slow_worker"
    if cause == "prefill_compute" and facts.lost.tokens.get(record.unique_id, 0) > timings.prompt_n / 2:
        return "lost_cache_hits"
    return "lost_cache_hits" if cause == "prefill_queue" and facts.lost_share > 0.5 else cause


def stragglers(facts: Facts) -> Iterator[Straggler]:
    """Yields the workers that are far slower than the rest of their pool, within which placement evens out load."""
    roles = {id_: worker["role"] for id_, worker in facts.workers.items()}
    for phase, sample in (("prefill", _prefill_sample), ("decode", _decode_sample)):
        times: dict[str, list[float]] = defaultdict(list)
        for worker, ms in filter(None, (sample(record, facts) for record in facts.records if record.shows_speed)):
            times[worker].append(ms)
        medians = {id_: median(own) for id_, own in times.items() if id_ in roles and len(own) >= LEAST_SAMPLES}
        for worker, own in medians.items():
            peers = [theirs for peer, theirs in medians.items() if peer != worker and roles[peer] == roles[worker]]
            sustained = min(own, median(times[worker][-_LATEST_SAMPLES:]))  # or it has recovered
            if peers and sustained > _SLOW_WORKER * median(peers) and _matters(phase, worker, own, facts):
                yield Straggler(worker, phase, own, median(peers))


def _matters(phase: str, worker: str, ms_per_token: float, facts: Facts) -> bool:
    """Returns whether the worker takes over half of its target. Far below that, a difference is noise."""
    if phase == "decode":
        return ms_per_token > facts.tpot_target_ms / 2
    own = [each.timings.ttft_ms for each in facts.records if each.shows_speed and each.timings.prefill_worker == worker]
    return median(own) > facts.ttft_target_ms / 2


def _prefill_sample(record: Record, facts: Facts) -> tuple[str, float] | None:
    """Returns the prefill worker and its ms a token, or None for a short prompt, whose time is mostly one step's."""
    timings = record.timings
    is_sample = timings.predicted_n and timings.prompt_n >= PREFIX_TOKENS
    return (timings.prefill_worker, facts.sharing.own_prefill_ms(record) / timings.prompt_n) if is_sample else None


def _decode_sample(record: Record, _: Facts) -> tuple[str, float] | None:
    is_sample = record.gaps and not record.timings.recomputed_n
    return (record.timings.decode_worker, record.phases_ms["decode"] / record.gaps) if is_sample else None
