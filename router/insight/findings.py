"""Puts a cause into words: the evidence for it, and the next thing to try. A test follows each piece of advice."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable

from kvbaton_core.percentile import percentile
from router.insight.caching import tier_name
from router.insight.causes import stragglers
from router.insight.facts import ROLES, Facts, Finding, Grade, counted, duration
from router.insight.models import has_several_models, open_and_queued
from router.insight.record import Record
from router.insight.stretches import Ending, total

_NEARLY = 0.9  # of the TPOT target; a worker with less to spare has no time for a second stream
_A_MODELS_FLAG = re.compile(r"--(placement|kv-cache|tpot|prefill-gpus)\b")

_Explanation = tuple[str, list[str], str]
_Explainer = Callable[[Facts, list[Ending]], _Explanation]


def explain(name: str, facts: Facts, ended: list[Ending]) -> Finding:
    """Returns the finding about a stretch of requests. A cause is explained from those that it was the cause for."""
    if name in _CAUSES:
        missed = [each for each in ended if each.cause == name]
        title, evidence, advice = _CAUSES[name](facts, missed)
        if has_several_models(facts.status) and _A_MODELS_FLAG.search(advice):
            advice += " A flag is for every model, so put the setting in this one's entry under `models`."
        return Finding(name, "warn", title, _share(missed, ended) + evidence + _age(missed), advice)
    grade, explainer = _OTHERS[name]
    return Finding(name, grade, *explainer(facts, ended))


def _share(missed: list[Ending], ended: list[Ending]) -> list[str]:
    share = f"{total(missed):,} of {counted(total(ended), 'request')}"
    return [f"{share} for this reason: {_fates(missed)}"] if missed else []


def _fates(missed: list[Ending]) -> str:
    fates = Counter[str]()
    for each in missed:
        if each.cause == "gave_up":
            fates["given up"] += each.count
        elif each.was_refused and each.cause != "failures":
            fates["refused"] += each.count
        else:
            fates["failed" if each.got_an_error else "over a target"] += each.count
    return ", ".join(f"{count:,} {fate}" for fate, count in fates.most_common())


def _age(ended: list[Ending]) -> list[str]:
    minutes = int(time.time() - ended[-1].ended_at) // 60 if ended else 0
    return [f"the last of them ended {minutes:,} min ago"] if minutes > 0 else []


def _records(ended: list[Ending]) -> list[Record]:
    return [each.record for each in ended if each.record]


def _answered(ended: list[Ending]) -> list[Record]:
    return [record for record in _records(ended) if record.was_answered]


def _median(values: Iterable[float]) -> float:
    return percentile(values, 50)


def _phase(records: list[Record], phase: str) -> str:
    return duration(_median(record.phases_ms[phase] for record in records))


def _not_judged(facts: Facts) -> list[str]:
    invalid = facts.refusals["invalid"] + sum(record.error == "invalid_argument" for record in facts.records)
    kinds = {"background request": sum(not record.has_targets for record in facts.records), "invalid request": invalid}
    found = [counted(count, kind) for kind, count in kinds.items() if count]
    return [f"not judged: {' and '.join(found)}"] if found else []


def _no_requests(facts: Facts, _: list[Ending]) -> _Explanation:
    open_now, _queued = open_and_queued(facts.status)
    evidence = [*([f"{counted(open_now, 'request')} open now"] if open_now else []), *_not_judged(facts)]
    if not (facts.records or facts.refusals):
        title = "No request has ended lately"
    elif facts.last_change:
        title = "No request to judge has ended since the cluster last changed"
        evidence.append(f"that change: {facts.last_change['text']}")
    else:
        title = "No request to judge has ended lately"
    return title, evidence, "Send some traffic, or wait for it to end."


def _against_targets(facts: Facts, ended: list[Ending]) -> list[str]:
    answered = _answered(ended)
    ttft = percentile((record.targeted_ms for record in answered), 90)
    first = "a worker" if facts.embeds else "a TTFT"
    lines = [f"9 in 10 requests had {first} within {duration(ttft)} (target {duration(facts.ttft_target_ms)})"]
    if tpots := [tpot for record in answered if (tpot := record.tpot_ms) is not None]:
        most = duration(percentile(tpots, 90))
        lines.append(f"9 in 10 had a TPOT within {most} (target {duration(facts.tpot_target_ms)})")
    if missed := [each for each in ended if each.cause]:
        lines.append(f"of {counted(total(ended), 'request')}: {_fates(missed)}")
    return lines + _age(ended) + _not_judged(facts)


def _healthy(facts: Facts, ended: list[Ending]) -> _Explanation:
    return "Healthy: requests meet their targets", _against_targets(facts, ended), ""


def _long_answers(facts: Facts, ended: list[Ending]) -> _Explanation:
    answered = _answered(ended)
    tokens = _median(record.timings.predicted_n for record in answered)
    length = f"the usual answer has {tokens:,.0f} tokens, and takes {_phase(answered, 'decode')} to decode"
    advice = "The time goes with their length. Ask for shorter ones, or lower max_tokens."
    return "Requests meet their targets, and the answers are long", [length, *_against_targets(facts, ended)], advice


def _overdue(facts: Facts, _: list[Ending]) -> _Explanation:
    count, longest = sum(each.overdue for each in facts.overdue), max(each.longest_wait_ms for each in facts.overdue)
    evidence = [
        f"{counted(count, 'open request')} with no token for up to {duration(longest)}; "
        f"the TTFT target is {duration(facts.ttft_target_ms)}"
    ]
    if queued := open_and_queued(facts.status)[1]:
        evidence.append(f"{queued:,} in the routers' queues")
    return (
        "Requests are waiting too long now",
        evidence,
        "Ask again once they have ended: their records name the cause.",
    )


def _prefill_queue(facts: Facts, missed: list[Ending]) -> _Explanation:
    evidence = []
    if (answered := _answered(missed)) and facts.embeds:
        wait = _median(record.targeted_ms for record in answered)
        evidence.append(f"they waited {duration(wait)} for a worker; the target is {duration(facts.ttft_target_ms)}")
    elif answered:
        own = _median(map(facts.sharing.own_prefill_ms, answered))
        wait = _median(record.timings.ttft_ms - facts.sharing.own_prefill_ms(record) for record in answered)
        evidence.append(
            f"they waited {duration(wait)} in a queue or for other work in their passes, and their own prefill took "
            f"{duration(own)}; the TTFT target is {duration(facts.ttft_target_ms)}"
        )
    advice = f"Prompts arrive faster than they are prefilled. Add a worker: {facts.scale_command('prefill')}."
    return "Prefill queue", evidence, advice


def _prefill_compute(facts: Facts, missed: list[Ending]) -> _Explanation:
    records = _records(missed)
    tokens = _median(record.timings.prompt_n for record in records)
    own = _median(map(facts.sharing.own_prefill_ms, records))
    evidence = [
        f"prefill of {tokens:,.0f} uncached tokens took {duration(own)} by itself; "
        f"the TTFT target is {duration(facts.ttft_target_ms)}"
    ]
    advice = (
        "One prompt takes this long, so more workers will not help. Give each prefill worker more (threads, or "
        "--prefill-gpus), shorten the prompts, or put their shared part first so that it is cached."
    )
    return "Prefill compute", evidence, advice


def _transfer(facts: Facts, missed: list[Ending]) -> _Explanation:
    records = _records(missed)
    megabytes = _median(record.timings.transfer_bytes for record in records) / 1e6
    evidence = [f"{megabytes:,.1f} MB of KV held up the second token by {_phase(records, 'transfer')}"]
    if failed := facts.worker_total("transfers_failed"):
        evidence.append(
            f"{failed} transfers have failed and been recomputed; `kvbaton.log` on the decode workers' hosts says why"
        )
    remedy = "`--placement auto`" if facts.status["placement"] == "split" else "`--placement colocated`"
    advice = f"Ship less with {remedy}, or put KV on a faster network with kv_interface."
    return "KV transfer", evidence, advice


def _decode_memory(facts: Facts, missed: list[Ending]) -> _Explanation:
    evidence, records = [], _records(missed)
    if waited := [record.admission_ms for record in records if record.waited_for == "decode_memory"]:
        evidence.append(f"{len(waited)} waited for KV pages, usually for {duration(_median(waited))}")
    if redone := sum(record.timings.recomputed_n for record in records):
        preemptions = facts.worker_total("preemptions")
        evidence.append(f"{redone:,} tokens were computed again; the workers have preempted {preemptions:,} streams")
    advice = f"Raise --kv-cache if the devices have memory to spare, or add a worker: {facts.scale_command('decode')}."
    return "Decode memory", evidence, advice


def _decode_step(facts: Facts, missed: list[Ending]) -> _Explanation:
    records = _records(missed)
    tpot = _median(record.tpot_ms for record in records if record.tpot_ms)
    evidence = [f"their TPOT was {duration(tpot)}; the target is {duration(facts.tpot_target_ms)}"] if tpot else []
    if waited := sum(record.waited_for == "decode_time" for record in records):
        evidence.append(f"{waited} waited because the decode workers' steps were too long to take another stream")
    alone = _median(
        facts.rates(record.timings.decode_worker).decode_step(1, record.prompt_tokens) * 1000
        for record in records
        if record.timings.decode_worker in facts.workers
    )
    if alone:
        evidence.append(f"by the workers' own measure, a step with one such stream takes {duration(alone)}")
    scale, can_split = facts.scale_command("decode"), all(facts.ready[role] for role in ROLES)
    beside_prompts = sum(map(facts.sharing.decoded_beside_prompts, records)) > len(records) / 2
    had_no_company = sum(map(facts.sharing.decoded_alone, records)) > len(records) / 2
    if had_no_company or alone > _NEARLY * facts.tpot_target_ms:
        advice = "One stream alone leaves no time to spare. Use faster devices or a smaller model, or raise --tpot."
    elif facts.status["placement"] == "colocated" and can_split and beside_prompts:
        advice = (
            "Decode shares its steps with prefill. Keep them apart with `--placement split`, which leaves fewer "
            f"workers for prompts, or add a worker: {scale}."
        )
    else:
        advice = f"Spread the streams over one more worker: {scale}."
    return "Decode step", evidence, advice


def _slow_worker(facts: Facts, _: list[Ending]) -> _Explanation:
    slow = list(stragglers(facts))
    evidence = [
        f"{each.worker} takes {each.ms_per_token:.3g} ms a token in {each.phase}, and its peers "
        f"{each.peers_ms_per_token:.3g} ms"
        for each in slow
    ]
    advice = f"See what else runs on its host, or replace it: `kvbaton drain {slow[0].worker}`."
    return "One slow worker", evidence, advice


def _lost_evidence(facts: Facts) -> list[str]:
    lost, distance = sum(facts.lost.tokens.values()), percentile(facts.lost.reuse_distances, 90)
    shares = f"{facts.lost_prompt_share:.0%} of all and {facts.lost_share:.0%} of those computed"
    return [
        f"{lost:,} prompt tokens, {shares}, had been computed shortly before",
        f"9 in 10 of those prefixes came back within {distance:,.0f} distinct tokens",
    ]


def _lost_cache_hits(facts: Facts, _: list[Ending]) -> _Explanation:
    remedy = f"{facts.more_room} Or raise --kv-cache." if facts.more_room else "Raise --kv-cache."
    return "Lost cache hits", _lost_evidence(facts), f"Prefixes are evicted before they come back. {remedy}"


def _larger_cache(facts: Facts, _: list[Ending]) -> _Explanation:
    return "A larger cache would help", _lost_evidence(facts), facts.more_room


def _tier_failing(facts: Facts, _: list[Ending]) -> _Explanation:
    evidence = [
        f"{tier_name(tier)}: {tier['problem']}; {tier['saves_failed']:,} saves and {tier['restores_failed']:,} "
        "restores have failed"
        for tier in facts.failing_tiers
    ]
    advice = "What it lacks is computed again. See to its space, permissions or mount; workers retry within a minute."
    return "A KV tier is failing", evidence, advice


def _tier_slow(facts: Facts, _: list[Ending]) -> _Explanation:
    advice = "Workers compute such prompts instead. Put --kv-store on a faster disk, or use --kv-host-cache."
    return "A KV tier is too slow to be used", list(facts.slow_tiers.values()), advice


def _failures(facts: Facts, missed: list[Ending]) -> _Explanation:
    records = _records(missed)
    kinds = Counter(f"failed with {each.error}" if each.error else "moved to another worker" for each in records)
    evidence = [f"{count} {kind}" for kind, count in kinds.most_common()]
    if kinds["failed with deadline_exceeded"] > total(missed) / 2:
        return "Failures", evidence, "They ran out of time. Raise request_timeout_seconds, or lower max_tokens."
    sought = records[-1].unique_id if records else "errors"
    advice = f"See the events in {facts.watch_command}, and search `kvbaton.log` in the log folder for {sought}."
    return "Failures", evidence, advice


def _gave_up(facts: Facts, missed: list[Ending]) -> _Explanation:
    records, target = _records(missed), duration(facts.ttft_target_ms)
    evidence = []
    if waits := [record.total_ms for record in records if not record.timings.predicted_n]:
        usual = duration(_median(waits))
        evidence.append(f"{len(waits):,} gave up before any token, usually after {usual}; the TTFT target is {target}")
    if stalled := len(records) - len(waits):
        evidence.append(f"{stalled:,} gave up on an answer that had stalled")
    ((behind, _),) = Counter(each.behind for each in missed).most_common(1)
    if behind:
        _, _, advice = _CAUSES[behind](facts, [each for each in missed if each.behind == behind])
    else:
        advice = f"They left before their answers were due. Unless they meant to, raise their timeout above {target}."
    return "Clients gave up waiting", evidence, advice


def _router_full(facts: Facts, _: list[Ending]) -> _Explanation:
    evidence = ["a router had max_requests open, or a tenant its share of them, while the workers kept up"]
    advice = "Raise max_requests."
    if has_several_models(facts.status):
        advice = "All models share max_requests. If another is overloaded, mend that. Otherwise raise it."
    return "The routers' limit on open requests", evidence, advice


def _open_files(facts: Facts, _: list[Ending]) -> _Explanation:
    evidence = ["a router had as many HTTP requests open as its limit of files allows, while the workers kept up"]
    advice = "Start the cluster with a higher hard limit of open files: `ulimit -Hn`, or LimitNOFILE under systemd."
    return "The routers' limit on open files", evidence, advice


def _outage(facts: Facts, _: list[Ending]) -> _Explanation:
    evidence = ["a worker is ready now"] if facts.status["serving"] else []
    advice = f"Send them again. The events in {facts.watch_command} say what became of the workers."
    return "Requests came while no worker was ready", evidence, advice


def _tenant_limit(facts: Facts, _: list[Ending]) -> _Explanation:
    evidence = [f"{counted(facts.refusals['tenant_limit'], 'request')} refused for that, which is no overload"]
    advice = "Have the client slow down, or raise the limit that its error names in tenant_file."
    return "A tenant has reached a limit of its own", evidence, advice


def _load_time(facts: Facts, _: list[Ending]) -> _Explanation:
    waits = [record.timings.load_ms for record in facts.records if record.timings.load_ms]
    evidence = [f"{counted(len(waits), 'request')} waited for up to {duration(max(waits))}, which is no overload"]
    return "Requests waited for the model to load", evidence, "To keep it loaded, raise its idle_seconds or remove it."


_CAUSES: dict[str, _Explainer] = {
    "prefill_queue": _prefill_queue,
    "prefill_compute": _prefill_compute,
    "transfer": _transfer,
    "decode_memory": _decode_memory,
    "decode_step": _decode_step,
    "slow_worker": _slow_worker,
    "lost_cache_hits": _lost_cache_hits,
    "failures": _failures,
    "gave_up": _gave_up,
    "router_full": _router_full,
    "open_files": _open_files,
    "outage": _outage,
}
_OTHERS: dict[str, tuple[Grade, _Explainer]] = {
    "no_requests": ("note", _no_requests),
    "healthy": ("ok", _healthy),
    "long_answers": ("ok", _long_answers),
    "overdue": ("warn", _overdue),
    "larger_cache": ("note", _larger_cache),
    "tier_failing": ("warn", _tier_failing),
    "tier_slow": ("note", _tier_slow),
    "tenant_limit": ("note", _tenant_limit),
    "load_time": ("note", _load_time),
}
NAMES = (*_CAUSES, *_OTHERS)
