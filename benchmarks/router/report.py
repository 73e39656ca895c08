"""Each cell's figures beside its target."""

from collections.abc import Iterator
from typing import Any

from benchmarks.router.rig import Sizes
from benchmarks.router.streams import TARGET_RATES, kept_up

_TTFT_MS = 10
_PLACEMENT_MS = 1
_FLAT_GROWTH = 0.02


def render(cell: str, figures: Any, sizes: Sizes) -> Iterator[str]:
    match cell:
        case "first-token":
            for api, waits in figures.items():
                target = _verdict(f"{_TTFT_MS} ms", waits["median_ms"] <= _TTFT_MS)
                yield f"TTFT over {api}: {_spread(waits)}; {target}"
        case "http" | "grpc":
            best = max((rung["offered"] for rung in figures if kept_up(rung)), default=0)
            target = _verdict(f"{TARGET_RATES[cell]:,}", best >= TARGET_RATES[cell])
            yield f"{sizes.streams:,} streams over {cell}: keeps up with {best:,.0f} tokens/s; {target}"
            yield from map(_rung, figures)
        case "scale-out":
            yield f"{sizes.streams:,} streams over http, shared among more routers:"
            yield from map(_rung, figures)
        case "memory":
            first, *_, last = resident = figures["resident_mb"]
            target = _verdict(f"of under {_FLAT_GROWTH:.0%} growth", last < first * (1 + _FLAT_GROWTH))
            readings = " ".join(f"{size:.1f}" for size in resident)
            yield f"Memory over {sizes.memory_requests:,} requests: {readings} MB; {target}"
            rate, cost = figures["requests_per_second"], figures["router_ms_per_request"]
            yield f"  {rate:.0f} requests/s, at {cost:.2f} ms of the router's CPU each"
        case "placement":
            shape = "{prompt_tokens:,} tokens among {workers} workers and {blocks:,} blocks".format_map(figures)
            target = _verdict(f"{_PLACEMENT_MS} ms", figures["median_ms"] < _PLACEMENT_MS)
            yield f"Placing {shape}: {_spread(figures)}, in a router of {figures['resident_mb']:.0f} MB; {target}"


def _rung(rung: dict[str, Any]) -> str:
    rates = "{delivered:6,.0f} of {offered:6,.0f} tokens/s, p99 ITL {p99_gap_ms:4.0f} ms".format_map(rung)
    routers = " + ".join(f"{share:.0%}" for share in rung["routers_busy"])
    cost = f"{rung['router_us_per_token']:.0f} us of router CPU a token"
    return f"  {rates}, {cost}; busy: router {routers}, clients {rung['clients_busy']:.0%}"


def _spread(times: dict[str, float]) -> str:
    return "median {median_ms:.2f} ms, p99 {p99_ms:.2f} ms".format_map(times)


def _verdict(target: str, met: bool) -> str:
    return f"target {target} {'met' if met else 'missed'}"
