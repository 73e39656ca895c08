"""Diagnoses one model: first its present state, then the latest stretch of its requests, then its caches."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import islice
from statistics import median
from typing import Any

from router.insight.causes import LEAST_SAMPLES, TOLERATED_MISSES, endings, stragglers
from router.insight.facts import Facts, Finding
from router.insight.findings import explain
from router.insight.record import Record
from router.insight.state import present_state
from router.insight.stretches import Ending, stretches, total
from router.insight.tallies import Tally

WINDOW_SECONDS = 300
_TOLERATED_ERRORS = 0.01  # of the requests; a refusal or a failure is worse than a late answer
_LEAST_SHARE = 0.2  # of the misses, for a further cause to be named
_LARGE_LOST_SHARE = 0.1  # of the prompt tokens
_LONG_ANSWER = 3  # times the TTFT target
_STRETCHES_SEEN = 8
_LASTING_CALM = 2  # times as many requests as any calm between two spells of trouble


def diagnose(
    status: dict[str, Any], records: Sequence[Record], tallies: Sequence[Tally] = (), own_only: bool = False
) -> list[Finding]:
    """Returns one finding or more, the main one first. `records` are in order of arrival."""
    facts = Facts(status, records, tallies, own_only)
    state = present_state(facts)
    latest, earlier = _latest_and_earlier(facts, endings(facts))
    faults, notes = ([each for each in state if (each.grade == "note") == is_note] for is_note in (False, True))
    if any(each.grade == "fail" for each in faults):  # advice on requests is for a cluster that is whole
        return state + [replace(explain(cause, facts, latest), advice="") for cause in _main_causes(latest)]
    names = [*_main_causes(latest), *(["overdue"] if _many_are_overdue(facts, latest) else [])]
    if not (names or faults):
        names.append("no_requests" if not latest else "long_answers" if _answers_are_long(facts, latest) else "healthy")
    names += _side_findings(facts, names)
    past = [explain(cause, facts, earlier).as_past() for cause in _main_causes(earlier) if cause not in names]
    return [*faults, *(explain(name, facts, latest) for name in names), *notes, *past]


def _latest_and_earlier(facts: Facts, ended: list[Ending]) -> tuple[list[Ending], list[Ending]]:
    """Returns the requests that speak for the present, and the last spell of trouble before them."""
    found = list(islice(stretches(ended), _STRETCHES_SEEN))
    troubled = [number for number, stretch in enumerate(found) if _main_causes(stretch)]
    if not troubled:
        return [ending for stretch in reversed(found) for ending in stretch], []
    last = troubled[0]
    if last == 0:
        changed_at = datetime.fromisoformat(facts.last_change["time"]).timestamp() if facts.last_change else -math.inf
        since = [ending for ending in found[0] if ending.ended_at > changed_at]
        if not any(ending.cause for ending in since):  # so the advice may have been followed already
            return since, found[0][: len(found[0]) - len(since)]
        return found[0], found[troubled[1]] if troubled[1:] else []
    calm = [ending for stretch in reversed(found[:last]) for ending in stretch]
    earlier_calms = [total(found[number]) for number in range(last, troubled[-1]) if number not in troubled]
    if total(calm) < _LASTING_CALM * max(earlier_calms, default=0):  # trouble that comes and goes is not over
        return [ending for stretch in reversed(found[: troubled[-1] + 1]) for ending in stretch], found[last]
    return calm, found[last]


def _main_causes(ended: list[Ending]) -> list[str]:
    """Returns the causes that are worth naming, the commonest first, or none if the misses are tolerable."""
    misses, errors, requests = Counter[str](), Counter[str](), total(ended)
    for ending in ended:
        if ending.cause:
            misses[ending.cause] += ending.count
            errors[ending.cause] += ending.count * ending.got_an_error
    named = {cause for cause, count in errors.items() if count > _TOLERATED_ERRORS * requests}
    if misses.total() > TOLERATED_MISSES * requests:
        least = min(max(misses.values()), _LEAST_SHARE * misses.total())
        named |= {cause for cause, count in misses.items() if count >= least}
    return [cause for cause, _ in misses.most_common() if cause in named]


def _many_are_overdue(facts: Facts, ended: list[Ending]) -> bool:
    """Holds the open requests that are overdue against those that have ended while they waited."""
    overdue = sum(tally.overdue for tally in facts.overdue)
    since = time.time() - max((tally.longest_wait_ms for tally in facts.overdue), default=0) / 1000
    return overdue > TOLERATED_MISSES * (overdue + total(each for each in ended if each.ended_at >= since))


def _answers_are_long(facts: Facts, ended: list[Ending]) -> bool:
    decode_ms = median(each.record.phases_ms["decode"] if each.record else 0 for each in ended)
    return decode_ms > _LONG_ANSWER * facts.ttft_target_ms


def _side_findings(facts: Facts, named: list[str]) -> list[str]:
    """Returns what is worth knowing whether or not it has made a request miss a target."""
    applies = {
        "slow_worker": any(stragglers(facts)) and not {"healthy", "long_answers"}.isdisjoint(named),
        "larger_cache": "lost_cache_hits" not in named and _still_loses_hits(facts) and facts.more_room,
        "tier_failing": facts.failing_tiers,
        "tier_slow": facts.slow_tiers,
        "tenant_limit": facts.refusals["tenant_limit"],
        "load_time": any(record.timings.load_ms for record in facts.records),
    }
    return [name for name, holds in applies.items() if holds]


def _still_loses_hits(facts: Facts) -> bool:
    def reuses() -> Iterator[Ending]:
        for record in facts.records:
            if (lost := facts.lost.tokens.get(record.unique_id)) or record.timings.cache_n:
                yield Ending(record.arrived_at, record.ended_at, "lost_cache_hits" if lost else None)

    is_large = sum(map(bool, facts.lost.tokens.values())) >= LEAST_SAMPLES
    is_large &= facts.lost_prompt_share >= _LARGE_LOST_SHARE
    return is_large and any(each.cause for each in next(stretches(reuses())))
