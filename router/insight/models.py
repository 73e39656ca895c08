"""Reads what a status says of the cluster's models. That of an earlier release lists none, and has one."""

from collections.abc import Iterable
from typing import Any

_TIER_COUNTS = ("tokens_saved", "tokens_restored", "saves_failed", "restores_failed")


def every_model(status: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns the models that the router has, and then those that it lacks, which have only a name and a state."""
    return [*status.get("models", ()), *status.get("missing_models", ())]


def has_several_models(status: dict[str, Any]) -> bool:
    return len(every_model(status)) > 1


def is_one_plain_model(status: dict[str, Any]) -> bool:
    """Returns whether the cluster has one model, which generates, has no adapters and is never idle."""
    is_special = (each["task"] == "embed" or each["adapters"] or each["on_demand"] for each in status.get("models", ()))
    return not (has_several_models(status) or any(is_special))


def is_unloaded(status: dict[str, Any]) -> bool:
    """Returns whether the model lacks workers only because it is idle, or was until a request came."""
    return status.get("state") in ("idle", "loading")


def other_models(status: dict[str, Any]) -> list[str]:
    """Returns the names of the models that the status only lists."""
    return [each["name"] for each in status.get("models", ()) if each["name"] != status["model"]]


def open_and_queued(status: dict[str, Any]) -> tuple[int, int]:
    """Returns the model's requests that are open on all routers, and those of them that are queued."""
    own = [each for each in status.get("models", ()) if each["name"] == status["model"]]
    counted = own or status.get("routers", ())
    active, queued = (sum(each.get(name, 0) for each in counted) for name in ("active_requests", "queued_requests"))
    return active, queued


def distinct_tiers(statuses: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Returns the tiers in the statuses of several models, each once, however many models use it."""
    found: dict[tuple[str, ...], dict[str, Any]] = {}
    for tier in (tier for status in statuses for tier in status.get("tiers", ())):
        key = tier["kind"], tier["id"] or tier["hosts"][0]  # one that cannot be opened has no id
        found[key] = _joined(found[key], tier) if key in found else tier
    return list(found.values())


def _joined(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    sums = {name: ours[name] + theirs[name] for name in (*_TIER_COUNTS, "workers")}
    hosts, problem = sorted({*ours["hosts"], *theirs["hosts"]}), ours["problem"] or theirs["problem"]
    speed = max(ours["read_bytes_per_second"], theirs["read_bytes_per_second"])
    return ours | sums | {"hosts": hosts, "problem": problem, "read_bytes_per_second": speed}
