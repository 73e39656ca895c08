"""The figures that the page and `kvbaton status --watch` both show, beside the status."""

import time
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kvbaton_core.percentile import percentile
from router.insight.diagnosis import WINDOW_SECONDS, diagnose
from router.insight.facts import Finding
from router.insight.history import KEPT, KEPT_FOR_A_TENANT
from router.insight.record import PHASES, Record
from router.insight.tallies import Tally

SHOWN_REQUESTS = 200


@dataclass(frozen=True, slots=True)
class Recent:
    """What the registry keeps of the latest requests."""

    records: list[Record] = field(default_factory=list)
    tallies: list[Tally] = field(default_factory=list)
    own_only: bool = False
    """Whether they are only the calling tenant's."""
    most: int = KEPT
    """How many records were asked for."""

    def of_the_last(self, seconds: float) -> "Recent":
        """Returns that span, or as much of it as the records cover: refusals are held against the same requests."""
        start = time.time() - seconds
        if len(self.records) >= min(self.most, KEPT_FOR_A_TENANT if self.own_only else KEPT):
            start = max(start, min(record.ended_at for record in self.records))
        records = [record for record in self.records if record.ended_at >= start]
        tallies = [tally if tally.at >= start else replace(tally, refusals={}) for tally in self.tallies]
        return replace(self, records=records, tallies=tallies)

    def of_model(self, status: dict[str, Any]) -> "Recent":
        """Returns those of the status's model. An only model's list also has those of any that went before it."""
        return replace(self, records=[record for record in self.records if record.model in ("", status.get("model"))])

    def findings(self, status: dict[str, Any]) -> list[Finding]:
        return diagnose(status, self.records, self.tallies, self.own_only)


def overview(status: dict[str, Any], recent: Recent) -> dict[str, Any]:
    """Returns the findings, cache hit rates and latencies of the requests that ended in the last few minutes."""
    now, recent = time.time(), recent.of_the_last(WINDOW_SECONDS).of_model(status)
    answered = [record for record in recent.records if record.was_answered]
    timed = [record for record in answered if record.shows_speed]
    prompt_tokens, cached = Counter[str](), Counter[str]()
    for record in answered:
        prompt_tokens[record.timings.prefill_worker] += record.prompt_tokens
        cached[record.timings.prefill_worker] += record.timings.cache_n
    restored = {
        "host": sum(record.timings.restored_host_n for record in answered),
        "store": sum(record.timings.restored_store_n for record in answered),
    }
    phases = [record.phases_ms for record in timed]
    return {
        "findings": [asdict(finding) for finding in recent.findings(status)],
        "hit_rate": cached.total() / prompt_tokens.total() if prompt_tokens else None,
        "restored_rates": {kind: tokens / max(1, prompt_tokens.total()) for kind, tokens in restored.items()},
        "hit_rates": {worker: cached[worker] / tokens for worker, tokens in prompt_tokens.items()},
        "phases_ms": {phase: percentile((each[phase] for each in phases), 50) for phase in PHASES},
        "requests": [
            {"age_seconds": now - record.arrived_at, "ttft_ms": record.targeted_ms, "tpot_ms": record.tpot_ms}
            for record in timed
        ],
    }
