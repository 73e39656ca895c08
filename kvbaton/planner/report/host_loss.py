"""What losing one host costs, and what it takes to survive that."""

import heapq
from collections import Counter
from typing import NamedTuple

from kvbaton.planner.goodput import Result
from kvbaton.planner.layout import Layout, WorkerKind
from kvbaton.planner.notation import describe
from kvbaton.planner.report.plan import Plan, cost_text, scaled_to
from kvbaton.reports.report import Section, figure
from kvbaton_core.registry.interface import Role

Sizes = dict[Role, int]
_METHOD = (
    "Not simulated. Workers are spread over the fewest hosts as `kvbaton serve` spreads them, and goodput falls in "
    "proportion to the pool that loses the largest share. The lost host is not the head, without which "
    "nothing is replaced."
)


class _Spread(NamedTuple):
    sizes: Sizes
    hosts: int
    left: Sizes
    """The fewest workers of each pool that the loss of one host leaves."""


def host_loss_section(plan: Plan, best: Result) -> Section:
    layout, rate = best.layout, plan.served_rate(best)
    kinds: dict[Role, WorkerKind] = {"prefill": layout.prefill_kind, "decode": layout.decode_kind}
    sizes = _sizes(layout)
    # Pools of different devices share no host.
    devices = dict.fromkeys(kind.device for kind in kinds.values())
    groups = [{role: size for role, size in sizes.items() if kinds[role].device == device} for device in devices]
    now = _joined([_smallest(group, kinds, needed={}) for group in groups])
    safe = _joined([_smallest(group, kinds, _sizes(scaled_to(best, rate))) for group in groups])
    goodput = best.goodput * min(now.left[role] / size for role, size in sizes.items())
    gone = [role for role in sizes if not now.left[role]]
    if now.hosts == 1:
        answer = "Every worker is on one host, so losing it stops the service."
    elif gone:
        answer = f"Losing one of {now.hosts:,} hosts can take the whole {' or '.join(gone)} pool"
        answer += ". Requests then run colocated on the other, which was not sized for that."
    else:
        answer = f"Losing one of {now.hosts:,} hosts leaves at worst {figure(goodput)} requests/s"
        answer += f" ({goodput / best.goodput:.0%} of the goodput)."
    survivor = layout.resized(safe.sizes.get("prefill", 0), safe.sizes["decode"])
    if safe == now:
        answer += f" That still covers {figure(rate)}."
    else:
        size = f"{cost_text(survivor)}, on {safe.hosts:,} hosts"
        answer += f" To keep {figure(rate)} requests/s, run {describe(survivor)} ({size})."
    data = {
        "hosts": now.hosts,
        "goodput_rps": None if gone and now.hosts > 1 else goodput,
        "pools_lost": gone,
        "to_survive": {
            "rate_rps": rate,
            "layout": describe(survivor),
            "gpus": survivor.devices,
            "hosts": safe.hosts,
            "price_per_hour": survivor.price,
        },
    }
    return Section("Losing a host", answer, _METHOD, data=data)


def _sizes(layout: Layout) -> Sizes:
    return {"prefill": layout.prefill, "decode": layout.decode} if layout.is_split else {"decode": layout.decode}


def _smallest(sizes: Sizes, kinds: dict[Role, WorkerKind], needed: Sizes) -> _Spread:
    """Returns the fewest hosts, and then the fewest added workers, with which a loss leaves the `needed` workers."""
    per_host = kinds[next(iter(sizes))].tiers.devices_per_host
    hosts, grown = max(1, sum(size * kinds[role].devices for role, size in sizes.items()) // per_host), dict(sizes)
    while True:
        if not (left := _left_after_loss(grown, kinds, hosts, per_host)):
            hosts, grown = hosts + 1, dict(sizes)
        elif short := [role for role in grown if left[role] < needed.get(role, 0)]:
            grown[short[0]] += 1
        else:
            return _Spread(grown, hosts, left)


def _left_after_loss(sizes: Sizes, kinds: dict[Role, WorkerKind], hosts: int, per_host: int) -> Sizes | None:
    """Spreads the workers, largest first and each to the host with the fewest. Returns None if they do not fit."""
    placed: Counter[tuple[int, Role]] = Counter()
    workers, free = [0] * hosts, [per_host] * hosts
    for role in sorted(sizes, key=lambda role: -kinds[role].devices):
        devices = kinds[role].devices
        choices = sorted((workers[host], host) for host in range(hosts) if free[host] >= devices)
        for _ in range(sizes[role]):
            if not choices:
                return None
            _, host = heapq.heappop(choices)
            workers[host], free[host] = workers[host] + 1, free[host] - devices
            placed[host, role] += 1
            if free[host] >= devices:
                heapq.heappush(choices, (workers[host], host))
    return {role: size - max(placed[host, role] for host in range(hosts)) for role, size in sizes.items()}


def _joined(spreads: list[_Spread]) -> _Spread:
    first, last = spreads[0], spreads[-1]
    return _Spread(first.sizes | last.sizes, sum(each.hosts for each in spreads), first.left | last.left)
