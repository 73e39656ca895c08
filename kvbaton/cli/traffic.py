"""The flags for traffic and targets, which `bench`, `plan` and `sweep` all take."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from kvbaton.cli.flags import choice, flag, read_seconds, within
from kvbaton.workloads.shapes import BURSTINESS, SHAPES, USUAL_TARGETS, Lengths
from kvbaton.workloads.workload import MOST_TOKENS, Targets, Workload, summary
from kvbaton_core.errors import SetupError

if TYPE_CHECKING:
    from kvbaton.workloads.trace import Trace

_TRACE_TARGETS = Targets(2, 0.05)
_SAMPLE = 4000  # requests from which a made-up workload's means are taken
_SHAPE_FLAGS = ("workload", "input_lengths", "output_lengths", "shared_prefix", "arrivals")
_TRACE_FLAGS = ("input_scale", "output_scale", "time_unit", "date_order", "trace_block")


def _traffic(metavar: str, text: str, *names: str) -> Any:
    return flag(metavar, text, *names, panel="Traffic")


def _target(metavar: str, text: str) -> Any:
    return flag(metavar, text, panel="Targets")


def _flags(
    *,
    workload: Annotated[str | None, _traffic("NAME", f"{', '.join(SHAPES)}. Default: chat.")] = None,
    input_lengths: Annotated[
        str | None, _traffic("TOKENS", "256, 100-400, exponential:MEAN or lognormal:MEAN:SIGMA.", "--input")
    ] = None,
    output_lengths: Annotated[str | None, _traffic("TOKENS", "The same, for answers.", "--output")] = None,
    shared_prefix: Annotated[int | None, _traffic("TOKENS", "A system prompt in front of every request.")] = None,
    arrivals: Annotated[str | None, _traffic("KIND", "poisson, bursty or even. Default: poisson.")] = None,
    trace: Annotated[
        Path | None, _traffic("FILE", "Azure, Mooncake, BurstGPT, Bailian, or plainly named columns.")
    ] = None,
    input_scale: Annotated[float | None, _traffic("X", "Multiplies a trace's prompt lengths.")] = None,
    output_scale: Annotated[float | None, _traffic("X", "Multiplies a trace's answer lengths.")] = None,
    time_unit: Annotated[str | None, _traffic("UNIT", "Of a trace's times: s, ms, us, ns, min, h or days.")] = None,
    date_order: Annotated[str | None, _traffic("ORDER", "Of a trace's dates: dmy or mdy.")] = None,
    trace_block: Annotated[int | None, _traffic("TOKENS", "How many each of a trace's hash ids stands for.")] = None,
    seed: Annotated[int, _traffic("N", "Fixes arrivals and lengths. Default: 0.")] = 0,
    ttft: Annotated[str | None, _target("TIME", "Time to first token, such as 2s. Default: the workload's.")] = None,
    tpot: Annotated[str | None, _target("TIME", "Per output token, such as 50ms. Default: the workload's.")] = None,
    attainment: Annotated[str, _target("SHARE", "Of requests that must meet both. Default: 90%.")] = "90%",
) -> None:
    """Declares the flags. Only its signature is used."""


USUAL_FLAGS = {name: each.default for name, each in inspect.signature(_flags).parameters.items()}


def with_traffic_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the traffic flags to the signature that Typer reads. The command finds their values in its context."""
    own, added = inspect.signature(command), inspect.signature(_flags).parameters

    @functools.wraps(command)
    def extended(**flags: Any) -> None:
        command(**{name: flags[name] for name in own.parameters})

    extended.__dict__["__signature__"] = own.replace(parameters=[*own.parameters.values(), *added.values()])
    extended.__annotations__ = command.__annotations__ | _flags.__annotations__
    return extended


@dataclass(frozen=True, slots=True)
class Traffic:
    workload: Workload
    targets: Targets
    summary: dict[str, Any]
    notes: list[str]
    seed: int
    trace: "Trace | None" = None
    """The workload, if it was recorded. A generated one has no request count or rate of its own."""

    @property
    def rows(self) -> int | None:
        return len(self.trace) if self.trace else None

    @property
    def rate(self) -> float | None:
        return self.trace.rate if self.trace else None

    def count_longer_than(self, tokens: int) -> int:
        """Returns how many of the requests in the summary have a prompt and an answer of over `tokens` together."""
        if self.trace:
            return self.trace.count_longer_than(tokens)
        requests = self.workload.requests(self.summary["requests"], 1, self.seed)
        return sum(request.input_tokens + request.output_tokens > tokens for request in requests)

    def rates(self, window_seconds: float) -> list[float]:
        """Returns a trace's recorded requests/s in each whole window. It is empty if no times were recorded."""
        return self.trace.rates(window_seconds) if self.trace else []


def read_traffic(flags: dict[str, Any]) -> Traffic:
    """Returns the workload and targets that a command's parameters describe. `flags` has them by name."""
    for name in _SHAPE_FLAGS if flags["trace"] else _TRACE_FLAGS:
        if flags[name] is not None:
            given = "--" + name.removesuffix("_lengths").replace("_", "-")
            raise SetupError(f"{given} {'cannot go with' if flags['trace'] else 'needs'} --trace")
    return _from_trace(flags) if flags["trace"] else _from_shape(flags)


def _from_shape(flags: dict[str, Any]) -> Traffic:
    name = choice(flags["workload"] or "chat", SHAPES, "--workload")
    arrivals = choice(flags["arrivals"] or "poisson", BURSTINESS, "--arrivals")
    shape = replace(SHAPES[name], burstiness=BURSTINESS[arrivals])
    if flags["input_lengths"] is not None:
        shape = replace(shape, input=Lengths.parse(flags["input_lengths"], "--input"))
    if flags["output_lengths"] is not None:
        shape = replace(shape, output=Lengths.parse(flags["output_lengths"], "--output"))
    if flags["shared_prefix"] is not None:
        shape = replace(shape, shared_tokens=int(within(flags["shared_prefix"], 0, MOST_TOKENS, "--shared-prefix")))
    if shape != SHAPES[name]:
        shape = replace(shape, name=f"{name}, adjusted")
    figures = summary(shape.requests(_SAMPLE, 1, flags["seed"]), shape.block_tokens)
    about = {"name": shape.name, **figures, "rate_rps": None}
    return Traffic(shape, _targets(flags, USUAL_TARGETS[name]), about, [], flags["seed"])


def _from_trace(flags: dict[str, Any]) -> Traffic:
    from kvbaton.workloads.cells import TIME_UNITS
    from kvbaton.workloads.trace_files import Hints, read_trace

    targets = _targets(flags, _TRACE_TARGETS)
    scales = [
        1.0 if flags[f"{side}_scale"] is None else within(flags[f"{side}_scale"], 1e-4, 1e4, f"--{side}-scale")
        for side in ("input", "output")
    ]
    block = flags["trace_block"]
    hints = Hints(
        time_unit=flags["time_unit"] and choice(flags["time_unit"], TIME_UNITS, "--time-unit"),
        day_first=flags["date_order"] and choice(flags["date_order"], ("dmy", "mdy"), "--date-order") == "dmy",
        block_tokens=None if block is None else int(within(block, 1, 2**20, "--trace-block")),
    )
    trace = read_trace(Path(flags["trace"]).expanduser(), hints).scaled(*scales)
    figures = {"name": trace.name, **trace.summary(), "rate_rps": trace.rate}
    return Traffic(trace, targets, figures, list(trace.notes), flags["seed"], trace)


def _targets(flags: dict[str, Any], usual: Targets) -> Targets:
    found = re.fullmatch(r"(\d*\.?\d+) ?(%?)", flags["attainment"].strip())
    share = float(found[1]) / (100 if found[2] or float(found[1]) > 1 else 1) if found else 0
    if not 0 < share <= 1:
        raise SetupError(f"--attainment should be a share up to 100%, such as 90% (got {flags['attainment'][:40]!r})")
    ttft = usual.ttft if flags["ttft"] is None else read_seconds(flags["ttft"], "--ttft")
    return Targets(ttft, usual.tpot if flags["tpot"] is None else read_seconds(flags["tpot"], "--tpot"), share)
