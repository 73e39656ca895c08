"""`kvbaton plan` and its flags."""

from pathlib import Path
from typing import Annotated, Any

import typer

from kvbaton.cli.flags import AsJson, Out, flag
from kvbaton.cli.traffic import with_traffic_flags


def _hardware(metavar: str, text: str, *names: str) -> Any:
    return flag(metavar, text, *names, panel="Model and hardware")


def _tier(metavar: str, text: str) -> Any:
    return flag(metavar, text, panel="KV tiers")


def _scaling(metavar: str, text: str) -> Any:
    return flag(metavar, text, panel="Scaling")


@with_traffic_flags
def plan(
    context: typer.Context,
    gpus: Annotated[int | None, flag("N", "Find the best goodput from this many devices.")] = None,
    budget: Annotated[float | None, flag("PRICE", "The same, for this much an hour. It needs --price.")] = None,
    rate: Annotated[float | None, flag("N", "Find the cheapest layout for N requests/s. Default: a trace's.")] = None,
    layout: Annotated[
        list[str] | None, flag("LAYOUT", "Evaluate only this, such as '2P TP4 + 1D TP8' or '8 colocated'. Repeatable.")
    ] = None,
    model: Annotated[
        str | None, _hardware("NAME", "A preset such as llama-3.1-8b, a hub name or a config.json.")
    ] = None,
    gpu: Annotated[list[str] | None, _hardware("NAME", "Such as h100, or NAME:TFLOPS:GB:GB/S. Repeatable.")] = None,
    profile: Annotated[
        list[Path] | None, _hardware("FILE", "From `kvbaton profile`, in place of those two. Repeatable.")
    ] = None,
    price: Annotated[
        list[str] | None, _hardware("PRICE", "Of a device for an hour: 2.5, or h100=2.5. Repeatable.")
    ] = None,
    link: Annotated[
        str | None, _hardware("SPEED", "Assume this for each device's KV. Default: 100Gb/s, or as profiled.")
    ] = None,
    tensor_parallel: Annotated[
        list[int] | None, _hardware("N", "Devices in a worker. Default: 1, 2, 4, 8, and if need be 16, 32.")
    ] = None,
    gpus_per_host: Annotated[
        int | None, _hardware("N", "Devices on a host. Default: 8, or 4 of gb200 or gb300.")
    ] = None,
    fp8: Annotated[bool, _hardware("", "Quantize the weights to 8 bits.", "--fp8")] = False,
    weights: Annotated[
        str | None,
        _hardware(
            "TYPE", "The checkpoint's, if its config does not say: bf16, fp8, fp8-block, int8, nvfp4, mxfp4, int4."
        ),
    ] = None,
    kv_bits: Annotated[int | None, _hardware("N", "Of each value of KV: 8 or 16. Default: 16.")] = None,
    draft_tokens: Annotated[
        int | None, _hardware("N", "Speculate with so many guesses. Default: none, or as profiled.")
    ] = None,
    acceptance: Annotated[
        float | None, _hardware("SHARE", "How often a guess is right in this traffic, such as 0.7.")
    ] = None,
    kv_host_cache: Annotated[
        str | None, _tier("SIZE", "Plan with this much of each host's memory, such as 1TB.")
    ] = None,
    kv_store: Annotated[str | None, _tier("DIR", "Plan with a store, and name this folder in the settings.")] = None,
    kv_store_size: Annotated[str | None, _tier("SIZE", "Plan with a store of this size. Default: 100GB.")] = None,
    kv_host_speed: Annotated[str | None, _tier("SPEED", "From host memory to each device. Default: 4GB/s.")] = None,
    kv_store_speed: Annotated[str | None, _tier("SPEED", "Of the store, for all workers. Default: 10GB/s.")] = None,
    min_workers: Annotated[int | None, _scaling("N", "The fewest workers to scale to. Default: 1.")] = None,
    max_workers: Annotated[
        int | None, _scaling("N", "Scale up to so many on the whole trace, beside a fixed cluster.")
    ] = None,
    start_time: Annotated[str | None, _scaling("TIME", "Of a new worker, its host included. Default: 3min.")] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Simulate layouts, and say how many prefill and decode devices the traffic needs. It needs no GPU."""
    from kvbaton.cli.planning.run import run_plan

    run_plan(context.params)
