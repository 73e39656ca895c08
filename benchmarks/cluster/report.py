"""The results so far, as Markdown tables and a plot."""

import math
from pathlib import Path
from statistics import median

from benchmarks.cluster.gap import PROMPT_TOKENS, STREAMS
from benchmarks.cluster.ladder import Goodput, best_run, goodput, share_interval
from benchmarks.cluster.neighbours import noise_remarks
from benchmarks.cluster.plot import draw
from benchmarks.cluster.results import PEER, SYSTEMS, WORKLOADS, Cell, Results, Run, Setup
from benchmarks.engine.report import table
from benchmarks.options import SMOKE_NOTICE
from benchmarks.processor import describe_cpu
from kvbaton.reports.files import write_text

_OVER_VLLM = {"chat": 3.0, "documents": 3.0}
_OF_THE_BETTER = 0.97
_GAP_GROWTH = 2.0


def write_report(results: Results, folder: Path) -> str:
    setup, cells = results.setup, [each for name in WORKLOADS for each in _cells(results, name)]
    sections = {
        "Targets. A ratio's interval divides each end of one interval by the far end of the other:": (
            ["Measure", "Measured", "Simulated", "Target", "Result"],
            [row for name in WORKLOADS for row in _ratio_rows(results, name) + _ttft_rows(results, name)]
            + _gap_verdict(results),
        ),
        "Goodput in requests/s, between the rate that met the targets and the one that missed:": (
            ["Workload", "System", "Step", "Requests", "Seed", "Measured", "Simulated", "Simulated, 1,000 requests"],
            [_goodput_row(*each) for each in cells],
        ),
        f"ITL of {STREAMS} streams when a {PROMPT_TOKENS:,}-token prompt comes, as median (range):": (
            ["System", "Usual, ms", "Worst, ms", "Over usual", "Its p99", "Before it came", "TTFT, s", ""],
            [_gap_row(results, system) for system in SYSTEMS if results.gaps.get(system)],
        ),
        "Every run, with the 95% interval of its share:": (
            ["Workload", "System", "Req/s", "Within targets", "TTFT p90, ms", "TPOT p90, ms", "Split", ""],
            [[name, system, *_run_row(run)] for name, system, cell in cells for run in cell.runs]
            + [[name, "auto, at vLLM's rate", *_run_row(run)] for name, run in results.at_peer_rate.items()],
        ),
    }
    parts = [SMOKE_NOTICE] * setup.smoke + [_describe(setup)]
    parts += [f"{title}\n\n{table(header, rows)}" for title, (header, rows) in sections.items() if rows]
    write_text(folder / "results.md", text := "\n\n".join(parts) + "\n")
    write_text(folder / "results.svg", draw(results))
    return text


def _describe(setup: Setup) -> str:
    return (
        f"{setup.model} on {setup.cores} cores of {describe_cpu(setup.cpu, setup.instructions)}. "
        f"vLLM runs in {setup.vllm_dtype}, {'compiled' if setup.vllm_compiled else 'eager'}, "
        f"with the cores shared among {setup.vllm_replicas} replica{'s' * (setup.vllm_replicas > 1)}."
    )


def _cells(results: Results, workload: str) -> list[tuple[str, str, Cell]]:
    cells = results.cells.get(workload, {})
    return [(workload, system, cells[system]) for system in SYSTEMS if system in cells]


def _ratio_rows(results: Results, workload: str) -> list[list[str]]:
    cells, rows = {system: cell for _, system, cell in _cells(results, workload) if cell.runs}, []
    for rivals, target in (
        ([PEER], _OVER_VLLM.get(workload)),
        (["colocated", "split"], _OF_THE_BETTER),
    ):
        if cells.keys() >= {"auto", *rivals}:
            ratio = _ratio(goodput(cells["auto"]), [goodput(cells[name]) for name in rivals])
            planned = _over(cells["auto"].plan.goodput, max(cells[name].plan.goodput for name in rivals))
            name = f"{workload}: auto over {'the better of ' * (len(rivals) > 1)}{' and '.join(rivals)}"
            verdict = [f"{target:g}x", _verdict(ratio, target)] if target else ["", ""]
            rows.append([name, _interval(ratio, ".2f"), f"{planned:.2f}", *verdict])
    return rows


def _ttft_rows(results: Results, workload: str) -> list[list[str]]:
    ours, cell = results.at_peer_rate.get(workload), results.cells.get(workload, {}).get(PEER)
    if not (ours and cell and (theirs := best_run(cell)) and theirs.rate == ours.rate):
        return []
    one, other = (run.figures["ttft_ms"]["p90"] for run in (ours, theirs))
    name = f"{workload}: auto's p90 TTFT over vllm's, at {ours.rate:g} req/s"
    # Only served requests have a TTFT, so failing the slow ones must not pass for speed.
    verdict = "met" if one < other and ours.figures["failed"] <= theirs.figures["failed"] else "missed"
    return [[name, f"{one / other:.2f} ({one:,.0f} and {other:,.0f} ms)", "", "under 1x", verdict]]


def _ratio(ours: Goodput, rivals: list[Goodput]) -> Goodput:
    least, most = max(each.met for each in rivals), max(each.missed for each in rivals)
    best = max(each.between or 0 for each in rivals)
    is_known = ours.between and all(each.between or each.missed <= best for each in rivals)
    return Goodput(ours.met / most, _over(ours.missed, least), (ours.between or 0) / best if is_known else None)


def _over(first: float, second: float) -> float:
    return first / second if second else math.inf


def _verdict(ratio: Goodput, target: float) -> str:
    if ratio.met >= target or ratio.missed < target:
        return "met" if ratio.met >= target else "missed"
    if ratio.between is None:
        return "not settled"
    return f"{'met' if ratio.between >= target else 'missed'}, but the target is inside the interval"


def _interval(found: Goodput, style: str) -> str:
    low, high = format(found.met, style), format(found.missed, style)
    if found.between:
        return f"{found.between:{style}} ({low}-{high})"
    if math.isfinite(found.missed):
        return f"{low}-{high}" if found.met else f"under {high}"
    return f"{low} or more" if found.met else "-"


def _goodput_row(workload: str, system: str, cell: Cell) -> list[str]:
    step = f"{'paced, ' * cell.plan.paced}{cell.plan.step_tokens}"
    simulated = [f"{rate:.3g}" for rate in (cell.predicted, cell.plan.goodput)]
    return [workload, system, step, str(cell.requests), str(cell.seed), _interval(goodput(cell), ".3g"), *simulated]


def _run_row(run: Run) -> list[str]:
    figures = run.figures
    low, high = share_interval(figures["attainment"], figures["requests"])
    remarks = [f"{figures['failed']} failed"] * bool(figures["failed"])
    remarks += ["the load generator ran late"] * bool(run.generator["saturated"])
    remarks += noise_remarks(run.others_cores)
    return [
        f"{run.rate:g}",
        f"{figures['attainment']:.0%} ({low:.0%}-{high:.0%})",
        *(f"{figures[name]['p90']:,.0f}" for name in ("ttft_ms", "tpot_ms")),
        f"{figures['split_share']:.0%}",
        "; ".join(remarks),
    ]


def _gap_row(results: Results, system: str) -> list[str]:
    gaps = results.gaps[system]
    return [
        f"{system}, step {gaps[0].step_tokens}" if system == PEER else system,
        _spread([1000 * gap.usual for gap in gaps], ",.0f"),
        _spread([1000 * gap.worst for gap in gaps], ",.0f"),
        _spread([gap.worst / gap.usual for gap in gaps], ".2f"),
        _spread([gap.p99 / gap.usual for gap in gaps], ".2f"),
        _spread([gap.worst_before / gap.usual for gap in gaps], ".2f"),
        _spread([gap.first_token for gap in gaps], ".1f"),
        "".join(noise_remarks(max(gap.others_cores for gap in gaps))),
    ]


def _gap_verdict(results: Results) -> list[list[str]]:
    if not (ratios := [gap.worst / gap.usual for gap in results.gaps.get("auto", [])]):
        return []
    verdict = "met" if median(ratios) <= _GAP_GROWTH else "missed"
    return [["ITL: auto's worst over its usual", _spread(ratios, ".2f"), "", f"{_GAP_GROWTH:g}x at most", verdict]]


def _spread(values: list[float], style: str) -> str:
    return f"{median(values):{style}} ({min(values):{style}}-{max(values):{style}})"
