"""Puts a cause into words: the evidence for it, and the next thing to try."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from kvbaton_core.percentile import percentile
from kvbaton_core.rates import StepRates
from router.insight.caching import LostHits, more_room, slow_tiers, tier_name
from router.insight.record import Record


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    title: str
    evidence: list[str]
    advice: str


@dataclass
class Facts:
    """What a diagnosis rests on: the cluster's status, its recent requests, and what was derived from them."""

    status: dict[str, Any]
    records: list[Record]
    slow_workers: list[str] = field(default_factory=list)

    @property
    def ttft_target_ms(self) -> float:
        return float(self.status["targets"]["ttft_seconds"]) * 1000

    @property
    def tpot_target_ms(self) -> float:
        return float(self.status["targets"]["tpot_seconds"]) * 1000

    @cached_property
    def lost(self) -> LostHits:
        return LostHits.among(self.records)

    @cached_property
    def lost_share(self) -> float:
        """The share of the computed prompt tokens that a cache could have supplied."""
        computed = sum(record.timings.prompt_n for record in self.records if record.unique_id in self.lost.tokens)
        return sum(self.lost.tokens.values()) / max(1, computed)

    @property
    def lost_prompt_share(self) -> float:
        """The same, of all prompt tokens."""
        tokens = sum(record.prompt_tokens for record in self.records if record.unique_id in self.lost.tokens)
        return sum(self.lost.tokens.values()) / max(1, tokens)

    @cached_property
    def slow_tiers(self) -> dict[str, str]:
        return slow_tiers(self.status, self.records)

    @cached_property
    def more_room(self) -> str:
        return more_room(self.status, self.lost, self.slow_tiers)

    @property
    def failing_tiers(self) -> list[dict[str, Any]]:
        return [tier for tier in self.status.get("tiers", ()) if tier["problem"]]

    def worker_total(self, counter: str) -> int:
        return sum(worker.get(counter) or 0 for worker in self.status["workers"])

    def scale_command(self, role: str) -> str:
        workers = self.status["workers"]
        if self.status["roles_move"]:
            return f"`kvbaton scale --workers {len(workers) + 1}`"
        return f"`kvbaton scale --{role} {sum(worker['role'] == role for worker in workers) + 1}`"


_Explanation = tuple[str, list[str], str]


def explain(cause: str, facts: Facts, missed: list[Record]) -> Finding:
    title, evidence, advice = _EXPLAINERS[cause](facts, missed)
    count = [f"{len(missed)} of {len(facts.records)} requests missed a target for this reason"] if missed else []
    return Finding(cause, title, count + evidence, advice)


def duration(milliseconds: float) -> str:
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:,.1f} s"
    return f"{milliseconds:.0f} ms" if milliseconds >= 10 else f"{milliseconds:.1f} ms"


def _median(values: Iterable[float]) -> float:
    return percentile(values, 50)


def _phase(records: list[Record], phase: str) -> str:
    return duration(_median(record.phases_ms[phase] for record in records))


def _not_serving(facts: Facts, _: list[Record]) -> _Explanation:
    return "The cluster is not serving", facts.status["problems"], "See the events in `kvbaton status --watch`."


def _no_requests(facts: Facts, _: list[Record]) -> _Explanation:
    open_now = sum(router["active_requests"] for router in facts.status["routers"])
    evidence = [f"{open_now} are open now"] if open_now else []
    return "No request has ended lately", evidence, "Send some traffic, or wait for it to end."


def _against_targets(facts: Facts) -> list[str]:
    ttft = percentile((record.timings.ttft_ms for record in facts.records), 90)
    lines = [f"9 in 10 requests had a TTFT within {duration(ttft)} (target {duration(facts.ttft_target_ms)})"]
    if tpots := [tpot for record in facts.records if (tpot := record.tpot_ms) is not None]:
        most = duration(percentile(tpots, 90))
        lines.append(f"9 in 10 had a TPOT within {most} (target {duration(facts.tpot_target_ms)})")
    return lines


def _healthy(facts: Facts, _: list[Record]) -> _Explanation:
    return "Healthy: requests meet their targets", _against_targets(facts), ""


def _long_answers(facts: Facts, _: list[Record]) -> _Explanation:
    tokens = _median(record.timings.predicted_n for record in facts.records)
    length = f"the usual answer has {tokens:,.0f} tokens, and takes {_phase(facts.records, 'decode')} to decode"
    advice = "More workers will not help. Stream the answers, ask for shorter ones, or lower max_tokens."
    return "Requests meet their targets, and the answers are long", [length, *_against_targets(facts)], advice


def _refusals(missed: list[Record]) -> list[str]:
    refused = sum(record.outcome == "refused" for record in missed)
    return [f"{refused} of them were refused as the queue was too long"] if refused else []


def _prefill_queue(facts: Facts, missed: list[Record]) -> _Explanation:
    waits = f"they queued for {_phase(missed, 'queue')}, and their own prefill took {_phase(missed, 'prefill')}"
    target = f"the TTFT target is {duration(facts.ttft_target_ms)}"
    advice = f"Prompts arrive faster than they are prefilled. Add a prefill worker: {facts.scale_command('prefill')}."
    return "Prefill queue", [f"{waits}; {target}", *_refusals(missed)], advice


def _prefill_compute(facts: Facts, missed: list[Record]) -> _Explanation:
    tokens = _median(record.timings.prompt_n for record in missed)
    evidence = [
        f"prefill of {tokens:,.0f} uncached tokens took {_phase(missed, 'prefill')}, after {_phase(missed, 'queue')} "
        f"in the queue; the TTFT target is {duration(facts.ttft_target_ms)}"
    ]
    advice = (
        "One prompt takes this long, so more workers will not help. Give each prefill worker more (threads, or "
        "--prefill-gpus), shorten the prompts, or put their shared part first so that it is cached."
    )
    return "Prefill compute", evidence, advice


def _transfer(facts: Facts, missed: list[Record]) -> _Explanation:
    megabytes = _median(record.timings.transfer_bytes for record in missed) / 1e6
    evidence = [f"{megabytes:,.1f} MB of KV held up the second token by {_phase(missed, 'transfer')}"]
    if failed := facts.worker_total("transfers_failed"):
        evidence.append(f"{failed} transfers have failed and been recomputed; the decode workers' logs say why")
    remedy = "--placement auto" if facts.status["placement"] == "split" else "--placement colocated"
    advice = f"Ship less with {remedy}, or put KV on a faster network with kv_interface."
    return "KV transfer", evidence, advice


def _decode_memory(facts: Facts, missed: list[Record]) -> _Explanation:
    evidence = []
    if waited := [record.admission_ms for record in missed if record.waited_for == "decode_memory"]:
        evidence.append(f"{len(waited)} waited for KV pages, usually for {duration(_median(waited))}")
    if redone := sum(record.timings.recomputed_n for record in missed):
        preemptions = facts.worker_total("preemptions")
        evidence.append(f"{redone:,} tokens were computed again; the workers have preempted {preemptions:,} streams")
    scale = facts.scale_command("decode")
    advice = f"Raise --kv-cache, have clients set a max_tokens that they need, or add a worker: {scale}."
    return "Decode memory", evidence + _refusals(missed), advice


def _decode_step(facts: Facts, missed: list[Record]) -> _Explanation:
    tpot = _median(record.tpot_ms for record in missed if record.tpot_ms)
    evidence = [f"their TPOT was {duration(tpot)}; the target is {duration(facts.tpot_target_ms)}"] if tpot else []
    if waited := sum(record.waited_for == "decode_time" for record in missed):
        evidence.append(f"{waited} waited because the decode workers' steps were too long to take another stream")
    used = {record.timings.decode_worker for record in missed}
    decode_workers = [worker for worker in facts.status["workers"] if worker["id"] in used]
    alone = _median(StepRates(**worker["step_cost"]).decode_step(1, 0) * 1000 for worker in decode_workers)
    if alone:
        evidence.append(f"by the workers' own measure, a step with one stream takes {duration(alone)}")
    if alone > facts.tpot_target_ms:
        advice = "Even one stream misses the target. Use faster devices or a smaller model, or raise --tpot."
    elif facts.status["placement"] == "colocated":
        advice = f"Decode shares its steps with prefill. Try --placement auto, or {facts.scale_command('decode')}."
    else:
        advice = f"Spread the streams over one more worker: {facts.scale_command('decode')}."
    return "Decode step", evidence + _refusals(missed), advice


def _slow_worker(facts: Facts, _: list[Record]) -> _Explanation:
    advice = f"See what else runs on its host, or replace it: `kvbaton drain {facts.slow_workers[0].split()[0]}`."
    return "One slow worker", facts.slow_workers, advice


def _lost_evidence(facts: Facts) -> list[str]:
    lost, distance = sum(facts.lost.tokens.values()), percentile(facts.lost.reuse_distances, 90)
    shares = f"{facts.lost_prompt_share:.0%} of all and {facts.lost_share:.0%} of those computed"
    return [
        f"{lost:,} prompt tokens, {shares}, had been computed shortly before",
        f"9 in 10 of those prefixes came back within {distance:,.0f} distinct tokens",
    ]


def _lost_cache_hits(facts: Facts, _: list[Record]) -> _Explanation:
    scale = facts.scale_command("prefill")
    if facts.more_room:
        advice = f"Prefixes are evicted before they come back. {facts.more_room} Or raise --kv-cache."
    else:
        advice = f"Prefixes are evicted before they come back. Raise --kv-cache, or add a worker: {scale}."
    return "Lost cache hits", _lost_evidence(facts), advice


def _larger_cache(facts: Facts, _: list[Record]) -> _Explanation:
    return "A larger cache would help", _lost_evidence(facts), facts.more_room


def _tier_failing(facts: Facts, _: list[Record]) -> _Explanation:
    evidence = [
        f"{tier_name(tier)}: {tier['problem']}; {tier['saves_failed']:,} saves and {tier['restores_failed']:,} "
        "restores have failed"
        for tier in facts.failing_tiers
    ]
    advice = "What it lacks is computed again. See to its space, permissions or mount; workers retry within a minute."
    return "A KV tier is failing", evidence, advice


def _tier_slow(facts: Facts, _: list[Record]) -> _Explanation:
    advice = "Workers compute such prompts instead. Put --kv-store on a faster disk, or use --kv-host-cache."
    return "A KV tier is too slow to be used", list(facts.slow_tiers.values()), advice


def _failures(facts: Facts, missed: list[Record]) -> _Explanation:
    kinds = Counter(f"failed with {r.error}" if r.error else "moved to another worker" for r in missed)
    evidence = [f"{count} {kind}" for kind, count in kinds.most_common()]
    advice = f"See the events in `kvbaton status --watch`, and search the logs for {missed[-1].id}."
    return "Failures", evidence, advice


_EXPLAINERS: dict[str, Callable[[Facts, list[Record]], _Explanation]] = {
    "not_serving": _not_serving,
    "no_requests": _no_requests,
    "healthy": _healthy,
    "long_answers": _long_answers,
    "prefill_queue": _prefill_queue,
    "prefill_compute": _prefill_compute,
    "transfer": _transfer,
    "decode_memory": _decode_memory,
    "decode_step": _decode_step,
    "slow_worker": _slow_worker,
    "lost_cache_hits": _lost_cache_hits,
    "larger_cache": _larger_cache,
    "tier_failing": _tier_failing,
    "tier_slow": _tier_slow,
    "failures": _failures,
}
