"""What placement is worth on H100s, in simulation: Llama 3.1 8B, one GPU for each worker, and 100 Gb/s links."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvbaton.planner import devices, models
from kvbaton.planner.layout import Layout
from kvbaton.planner.roofline import worker_kind
from kvbaton.planner.simulator.cluster import Options, simulate
from kvbaton.workloads.outcome import attainment
from kvbaton.workloads.shapes import SHAPES
from kvbaton.workloads.trace_files import read_trace
from kvbaton.workloads.workload import Request, Targets
from kvbaton_core.cost import LinkCost

_KIND = worker_kind(models.PRESETS["llama-3.1-8b"], devices.PRESETS["h100"], 1, LinkCost(12.5e9, 1e-3))
assert _KIND
_PACED = replace(_KIND, gap_growth=2)
_STEP_TOKENS = (256, 512, 1024, 2048, 8192)
_RESOLUTION = 1.02
_WARM_UP = 0.1
_PHASE_SECONDS = 120


@dataclass(frozen=True)
class _Traffic:
    name: str
    requests: Callable[[float], list[Request]]
    """At a mean rate."""
    options: Options
    guess: float
    """Of the goodput, where searches start."""

    def meets_targets(self, layout: Layout, rate: float, round_robin: bool) -> bool:
        outcomes = simulate(layout, self.requests(rate), replace(self.options, round_robin=round_robin)).outcomes
        targets = self.options.targets
        return attainment(outcomes[int(len(outcomes) * _WARM_UP) :], targets) >= targets.attainment

    def goodput(self, layout: Layout, round_robin: bool = False, to_beat: float = 0) -> float:
        """0 if it does not reach `to_beat`."""
        good, bad, rate, stride = 0.0, math.inf, to_beat * _RESOLUTION or self.guess, 1.08 if to_beat else 1.2
        while bad > good * _RESOLUTION * 1.001 and rate > self.guess / 100:
            good, bad = (rate, bad) if self.meets_targets(layout, rate, round_robin) else (good, rate)
            if to_beat and not good:
                break
            rate = bad / stride if not good else good * stride if bad == math.inf else math.sqrt(good * bad)
        return good

    def best(self, layouts: Iterable[Layout], start: Layout) -> tuple[float, Layout]:
        """Walks both ways from `start` for as long as goodput rises."""
        ordered, leader, most = list(layouts), start, self.goodput(start)
        for onward in (ordered[ordered.index(start) + 1 :], ordered[: ordered.index(start)][::-1]):
            for layout in onward:
                if not (rate := self.goodput(layout, to_beat=most)):
                    break
                leader, most = layout, rate
        return most, leader

    def best_split(self, gpus: int, placement: str = "split") -> tuple[float, Layout]:
        kind, step = _PACED if placement == "auto" else _KIND, gpus // 16
        layouts = [Layout(size, gpus - size, kind, kind, placement) for size in range(step, gpus, step)]
        return self.best(layouts, layouts[7])


def _shifting(rate: float) -> list[Request]:
    """Documents, writing, documents and writing. Each phase is as heavy as the other for a cluster that suits it."""
    requests = []
    for phase, (name, weight) in enumerate([("documents", 0.8), ("writing", 1.2)] * 2):
        shape = SHAPES[name].requests(round(rate * weight * _PHASE_SECONDS), rate * weight, seed=phase)
        requests += [request._replace(at=request.at + phase * _PHASE_SECONDS) for request in shape]
    return requests


def _show(traffic: _Traffic, gpus: int, what: str, rate: float, baseline: float = 0) -> None:
    ratio = f"{rate / baseline:.2f}x" if baseline else ""
    print(f"{traffic.name:28} {gpus:3} GPUs  {what:44} {rate:7.1f} req/s  {ratio}", flush=True)


def _compare_modes(traffic: _Traffic, gpus: int) -> None:
    chunked = [Layout.colocated(gpus, replace(_KIND, step_tokens=size)) for size in _STEP_TOKENS]
    colocated, tuned = traffic.best(chunked, chunked[3])
    _show(traffic, gpus, f"colocated, best step ({tuned.decode_kind.step_tokens})", colocated)
    split, ratio = traffic.best_split(gpus)
    _show(traffic, gpus, f"split, best ratio ({ratio.prefill}P + {ratio.decode}D)", split, colocated)
    untuned = Layout(gpus // 2, gpus // 2, _PACED, _PACED, "auto", moves_roles=True)
    _show(traffic, gpus, "auto, moving roles", traffic.goodput(untuned), colocated)
    if traffic.options.block_tokens:
        for name, layout, aware in (("colocated", tuned, colocated), ("split", ratio, split)):
            _show(traffic, gpus, f"{name}, round-robin", traffic.goodput(layout, round_robin=True), aware)


def _compare_ratios(gpus: int) -> None:
    traffic = _Traffic("documents and writing", _shifting, Options(targets=Targets(2, 0.05)), 15.0 * gpus)
    for placement in ("split", "auto"):
        fixed, ratio = traffic.best_split(gpus, placement)
        _show(traffic, gpus, f"{placement}, best fixed ratio ({ratio.prefill}P + {ratio.decode}D)", fixed)
        moving = replace(ratio.resized(gpus // 2, gpus // 2), moves_roles=True)
        _show(traffic, gpus, f"{placement}, moving roles", traffic.goodput(moving), fixed)


def main(
    trace: Annotated[
        list[Path] | None, typer.Option(help="Such as Azure's and Mooncake's conversation traces.")
    ] = None,
    shifting: Annotated[bool, typer.Option(help="Traffic that shifts between documents and writing.")] = False,
    gpus: Annotated[list[int] | None, typer.Option(help="A multiple of 16.")] = None,
    ttft: float = 2,
    tpot: float = 0.05,
    requests: Annotated[int, typer.Option(help="In a run, for each GPU.")] = 400,
) -> None:
    for count in gpus or [16]:
        for path in trace or []:
            rows = read_trace(path)
            options = Options(rows.block_tokens, targets=Targets(ttft, tpot))
            guess = count * 20_000 * len(rows.rows) / sum(row.input_tokens for row in rows.rows)
            _compare_modes(_Traffic(path.stem, partial(rows.requests, requests * count), options, guess), count)
        if shifting:
            _compare_ratios(count)


if __name__ == "__main__":
    typer.run(main)
