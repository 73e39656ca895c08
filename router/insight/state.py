"""Judges the cluster as it is now, whatever its requests met with."""

import re
from collections import Counter
from collections.abc import Callable

from router.insight.caching import tier_name
from router.insight.facts import ROLES, Facts, Finding, Grade, counted, duration
from router.insight.models import has_several_models, is_unloaded

_SUPERVISOR_SILENT, _REGISTRY_LOST = "the supervisor has been silent", "the registry cannot be reached"
_CANNOT_START = re.compile("is short of a worker|change of workers failed")
_ROUTERS_MISSING = re.compile(r"has \d+ of \d+ routers")
_STUCK_STEPS = 5  # times the longest step that a worker forecasts

_Explanation = tuple[str, list[str], str]


def present_state(facts: Facts) -> list[Finding]:
    """Returns what is amiss now, the gravest first."""
    return [Finding(name, grade, *found) for name, (grade, check) in CHECKS.items() if (found := check(facts))]


def _problems(facts: Facts, words: str) -> list[str]:
    return [problem for problem in facts.status.get("problems", ()) if words in problem]


def _other_problems(facts: Facts) -> list[str]:
    """Returns the status's problems that have no finding of their own."""
    known = (_SUPERVISOR_SILENT, _REGISTRY_LOST, *map(tier_name, facts.failing_tiers))
    return [problem for problem in facts.status.get("problems", ()) if not problem.startswith(known)]


def _in_state(facts: Facts, *states: str) -> list[str]:
    return [f"{id_} is {worker['state']}" for id_, worker in facts.workers.items() if worker.get("state") in states]


def _wanted(facts: Facts) -> Counter[str]:
    """Returns the size that each pool should have. Until a supervisor says, workers and requests show it."""
    if is_unloaded(facts.status):
        return Counter()
    if pools := facts.status.get("pools"):
        return Counter(pools) - Counter(facts.scaling["loading"] if facts.scaling else ())
    staying = Counter(each["role"] for each in facts.workers.values() if each.get("state") in ("ready", "unreachable"))
    if any(record.timings.placement == "split" for record in facts.records):
        staying.update(role for role in ROLES if not staying[role])
    return staying


def _empty_pools(facts: Facts) -> list[str]:
    return [role for role, size in _wanted(facts).items() if size and not facts.ready[role]]


def _lacks_workers(facts: Facts) -> bool:
    """A worker on its way from one pool to the other is not missing, so this goes by the total."""
    return not facts.status["serving"] or bool(_empty_pools(facts)) or facts.ready.total() < _wanted(facts).total()


def _shortfall(facts: Facts, title: str) -> _Explanation:
    short = {role: size for role, size in _wanted(facts).items() if facts.ready[role] < size}
    unreported = (role for role in short if not _problems(facts, f"the {role} pool has"))
    evidence = [
        *(f"{facts.ready[role]} of {counted(short[role], f'{role} worker')} ready" for role in unreported),
        *_in_state(facts, "unreachable", "draining"),
        *_other_problems(facts),
        *(f"the last event: {event['text']}" for event in facts.status.get("events", [])[-1:]),
    ]
    if _problems(facts, _SUPERVISOR_SILENT):
        return title, evidence, "No worker will start until the supervisor is back."
    if any(map(_CANNOT_START.search, _other_problems(facts))):
        advice = "A worker cannot start, for the reason above. Mend that"
        if facts.scaling or not (facts.status["serving"] and short):
            return title, evidence, f"{advice}."
        sizes = " ".join(f"--{role} {facts.ready[role]}" for role in short)
        return title, evidence, f"{advice}, or do with fewer: `kvbaton scale {sizes}{facts.model_flag}`."
    advice = f"Wait while the supervisor starts what is missing. {facts.watch_command} shows how it gets on."
    return title, evidence, advice


def _not_serving(facts: Facts) -> _Explanation | None:
    subject = "model" if has_several_models(facts.status) else "cluster"
    return None if facts.status["serving"] else _shortfall(facts, f"The {subject} is not serving")


def _pool_down(facts: Facts) -> _Explanation | None:
    if not (facts.status["serving"] and (empty := _empty_pools(facts))):
        return None
    return _shortfall(facts, f"Degraded: the {empty[0]} pool is down, and the other does its work")


def _workers_missing(facts: Facts) -> _Explanation | None:
    if not facts.status["serving"] or _empty_pools(facts) or not _lacks_workers(facts):
        return None
    return _shortfall(facts, "Degraded: workers are missing or still loading")


def _routers_missing(facts: Facts) -> _Explanation | None:
    if _lacks_workers(facts) or not any(map(_ROUTERS_MISSING.search, _other_problems(facts))):
        return None
    return _shortfall(facts, "Degraded: routers are missing")


def _stuck_worker(facts: Facts) -> _Explanation | None:
    def is_stuck(worker_id: str, step_ms: float) -> bool:
        tokens, context = (facts.workers[worker_id][name] for name in ("step_tokens", "context_tokens"))
        longest_ms = facts.rates(worker_id).step(tokens, tokens * context, 0, 0) * 1000
        return step_ms > _STUCK_STEPS * longest_ms

    if facts.embeds:  # its workers forecast no steps
        return None
    steps_ms = {id_: worker.get("step_running_ms", 0) for id_, worker in facts.workers.items()}
    if not (stuck := [id_ for id_, ms in steps_ms.items() if ms > facts.ttft_target_ms and is_stuck(id_, ms)]):
        return None
    evidence = [f"{id_} has been in one step for {duration(steps_ms[id_])}" for id_ in stuck]
    advice = f"Move its requests and replace it, without waiting for step_timeout_seconds: `kvbaton drain {stuck[0]}`."
    return "Degraded: a worker is stuck", evidence, advice


def _supervisor_silent(facts: Facts) -> _Explanation | None:
    advice = (
        "Check Ray's head with `ray status`. While the head runs, Ray restarts the supervisor. "
        "If the head is gone, start it again, and then `kvbaton serve`."
    )
    evidence = _problems(facts, _SUPERVISOR_SILENT)
    return ("Degraded: the supervisor is silent", evidence, advice) if evidence else None


def _registry_lost(facts: Facts) -> _Explanation | None:
    if not _problems(facts, _REGISTRY_LOST):
        return None
    evidence = ["routers carry on with the workers that they know, but find no new one and can show no request"]
    advice = "If you gave a redis_url, bring that server back. The supervisor restarts a Redis of its own."
    return "Degraded: Redis is out of reach", evidence, advice


def _problem(facts: Facts) -> _Explanation | None:
    if _lacks_workers(facts) or _routers_missing(facts) or not (problems := _other_problems(facts)):
        return None
    return "The cluster reports a problem", problems, "Mend what it names. The report goes when its cause has gone."


def _draining(facts: Facts) -> _Explanation | None:
    routers = [f"{id_} is draining" for id_, router in facts.routers.items() if router["state"] == "draining"]
    if _lacks_workers(facts) or not (evidence := _in_state(facts, "draining") + routers):
        return None
    return "A process is draining", evidence, "Wait: it takes no new request, and stops when its own have ended."


def _idle(facts: Facts) -> _Explanation | None:
    is_idle = facts.status.get("state") == "idle"
    return ("The model is idle", ["it has no workers, and its next request loads it"], "") if is_idle else None


def _loading(facts: Facts) -> _Explanation | None:
    is_loading = facts.status.get("state") == "loading"
    return ("The model is loading", ["it was idle, and its requests wait for a worker"], "") if is_loading else None


CHECKS: dict[str, tuple[Grade, Callable[[Facts], _Explanation | None]]] = {
    "not_serving": ("fail", _not_serving),
    "pool_down": ("fail", _pool_down),
    "workers_missing": ("fail", _workers_missing),
    "routers_missing": ("fail", _routers_missing),
    "stuck_worker": ("fail", _stuck_worker),
    "supervisor_silent": ("fail", _supervisor_silent),
    "registry_lost": ("fail", _registry_lost),
    "problem": ("warn", _problem),
    "draining": ("note", _draining),
    "idle": ("note", _idle),
    "loading": ("note", _loading),
}
