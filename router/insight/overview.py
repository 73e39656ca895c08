"""The figures that the page and `kvbaton status --watch` both show, beside the status."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from kvbaton_core.percentile import percentile
from router.insight.diagnosis import WINDOW_SECONDS, diagnose
from router.insight.record import PHASES, Record

SHOWN_REQUESTS = 200


def overview(status: dict[str, Any], records: Sequence[Record]) -> dict[str, Any]:
    """Returns the findings, cache hit rates and latencies of the requests that ended in the last few minutes."""
    now = time.time()
    records = ended_since(records, now - WINDOW_SECONDS)
    answered = [record for record in records if record.timings.predicted_n]
    prompt_tokens, cached = Counter[str](), Counter[str]()
    for record in answered:
        prompt_tokens[record.timings.prefill_worker] += record.prompt_tokens
        cached[record.timings.prefill_worker] += record.timings.cache_n
    restored = {
        "host": sum(record.timings.restored_host_n for record in answered),
        "store": sum(record.timings.restored_store_n for record in answered),
    }
    phases = [record.phases_ms for record in answered]
    return {
        "findings": [asdict(finding) for finding in diagnose(status, records)],
        "hit_rate": cached.total() / prompt_tokens.total() if prompt_tokens else None,
        "restored_rates": {kind: tokens / max(1, prompt_tokens.total()) for kind, tokens in restored.items()},
        "hit_rates": {worker: cached[worker] / tokens for worker, tokens in prompt_tokens.items()},
        "phases_ms": {phase: percentile((each[phase] for each in phases), 50) for phase in PHASES},
        "requests": [
            {"age_seconds": now - record.arrived_at, "ttft_ms": record.timings.ttft_ms, "tpot_ms": record.tpot_ms}
            for record in answered
        ],
    }


def ended_since(records: Sequence[Record], moment: float) -> list[Record]:
    return [record for record in records if record.arrived_at + record.total_ms / 1000 >= moment]
