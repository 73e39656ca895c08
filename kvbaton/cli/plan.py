"""`kvbaton plan`."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kvbaton.cli.flags import AsJson, Out, flag, within
from kvbaton.cli.presenting import output_folder, present
from kvbaton.cli.progress import progress
from kvbaton.cli.traffic import read_traffic, with_traffic_flags
from kvbaton.reports.files import write_text
from kvbaton.reports.report import figure
from kvbaton_core.errors import SetupError

if TYPE_CHECKING:
    from kvbaton.planner.cost import LinkCost
    from kvbaton.planner.layout import Tiers, WorkerKind
    from kvbaton_core.registry.interface import TierKind

_USUAL_LINK = "100Gb/s"
_LINK_LATENCY = 1e-3
_RANKS = (1, 2, 4, 8)
_MOST_DEVICES = 32_768
_LEAST_TIER_BYTES, _MOST_TIER_BYTES = 10**6, 10**17


def _hardware(metavar: str, text: str, *names: str) -> Any:
    return flag(metavar, text, *names, panel="Model and hardware")


def _tier(metavar: str, text: str) -> Any:
    return flag(metavar, text, panel="KV tiers")


@with_traffic_flags
def plan(
    context: typer.Context,
    gpus: Annotated[int | None, flag("N", "Find the best goodput from this many devices.")] = None,
    budget: Annotated[float | None, flag("PRICE", "The same, for this much an hour. It needs --price.")] = None,
    rate: Annotated[float | None, flag("N", "Find the cheapest layout for N requests/s. Default: a trace's.")] = None,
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
        str | None, _hardware("SPEED", f"Assume this for each device's KV. Default: {_USUAL_LINK}, or as profiled.")
    ] = None,
    tensor_parallel: Annotated[
        list[int] | None, _hardware("N", "Devices in a worker. Default: each of 1, 2, 4, 8.")
    ] = None,
    fp8: Annotated[bool, _hardware("", "Quantize the weights to 8 bits.", "--fp8")] = False,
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
    gpus_per_host: Annotated[int | None, _tier("N", "The devices that share a host's memory. Default: 8.")] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Simulate layouts, and say how many prefill and decode devices the traffic needs. It needs no GPU."""
    from kvbaton.planner.goodput import Result, Scenario
    from kvbaton.planner.recommendation import USUAL_STORE, settings_text
    from kvbaton.planner.report import Plan, describe, plan_report
    from kvbaton.planner.search import best_for_budget
    from kvbaton.planner.sizing import cheapest_for_rate
    from kvbaton.planner.space import Budget
    from kvbaton.planner.tier_report import tiers_text
    from kvbaton.planner.tier_sizing import advise
    from kvbaton.planner.trials import Trials

    limits = {"--gpus": (gpus, 1, _MOST_DEVICES), "--budget": (budget, 1e-3, 1e9), "--rate": (rate, 1e-4, 1e7)}
    for name, (value, least, most) in limits.items():
        if value is not None:
            within(value, least, most, name)
    if budget and not price:
        raise SetupError("--budget is a price for an hour, so it needs --price; for a number of devices, use --gpus")
    tiers = _tiers(context.params)
    name, costs, kinds, notes = _from_profiles(context.params) if profile else _from_figures(context.params)
    kinds = [replace(kind, tiers=tiers) for kind in _with_drafts(kinds, draft_tokens, acceptance, notes)]
    can_save = all(kind.can_save for kind in kinds)
    if tiers and not can_save:
        raise SetupError("this model's KV cannot be kept in a tier, so leave out --kv-host-cache and the store")
    if tiers.store_bytes and not kv_store:
        notes.append(f"The settings put the store in {USUAL_STORE}. Several hosts need a shared --kv-store.")
    kinds, spending = _priced(kinds, price or []), Budget(gpus, budget)
    if not any(map(spending.workers, kinds)):
        smallest = min(kinds, key=lambda kind: kind.devices * (kind.device_price or 1))
        raise SetupError(f"the budget is too small for one worker, which takes {smallest.devices} x {smallest.device}")

    with progress() as show:
        traffic, has_budget = read_traffic(context.params), bool(gpus or budget)
        if not has_budget and not (rate := rate or traffic.rate):
            raise SetupError("give --gpus to find the best goodput, or --rate to find the fewest devices")
        folder = None if as_json and not out else output_folder(out, "plan")
        scenario = Scenario(traffic.workload, traffic.targets, traffic.seed, traffic.rows)

        def on_result(result: Result) -> None:
            beside = f" with {tiers_text(result.layout.tiers)}" if result.layout.tiers else ""
            show(f"Simulating: {describe(result.layout)}{beside} serves {figure(result.goodput)} requests/s")

        show("Simulating")
        with Trials(scenario) as trials:
            if has_budget:
                results = best_for_budget(trials, kinds, spending, on_result)
            else:
                results = cheapest_for_rate(trials, kinds, rate or 0, on_result)
            found = Plan(scenario, results, name, costs, traffic.summary, rate, has_budget, traffic.notes + notes)
            # A tier may bring the targets within reach of a budget whose every layout misses them.
            if can_save and (found.best or has_budget):
                advice = advise(trials, found.best or results[0], _varied_tier(context.params), on_result)
                found = replace(found, tier_advice=advice)

    settings = None
    if folder and (best := found.best):
        text = settings_text(best, scenario, name, "fp8" if fp8 else None, found.served_rate(best), kv_store)
        settings = write_text(folder / "settings.yaml", text)
    elif folder:
        _remove_old_settings(folder / "settings.yaml")
    present(plan_report(found), folder, as_json, settings)


def _from_figures(flags: dict[str, Any]) -> tuple[str, str, list["WorkerKind"], list[str]]:
    from kvbaton.planner.hardware.catalog import find_model
    from kvbaton.planner.hardware.devices import find_device
    from kvbaton.planner.hardware.models import FP8
    from kvbaton.planner.hardware.workers import worker_kind
    from kvbaton.planner.layout import Parallelism

    if not (flags["model"] and flags["gpu"]):
        raise SetupError("give --model and --gpu, such as --model llama-3.1-8b --gpu h100, or else a --profile")
    devices = list({device.name: device for device in map(find_device, flags["gpu"])}.values())
    link = _link(flags["link"] or _USUAL_LINK)
    ranks = sorted({int(within(each, 1, 64, "--tensor-parallel")) for each in flags["tensor_parallel"] or _RANKS})
    model = find_model(flags["model"])
    model = model.rounded(FP8) if flags["fp8"] else model
    kinds = [
        kind for device in devices for count in ranks if (kind := worker_kind(model, device, Parallelism(count), link))
    ]
    if not kinds:
        raise SetupError(
            f"{model.name} does not fit: a worker of {' or '.join(map(str, ranks))} devices must hold its "
            f"{model.weight_bytes / 1e9:,.0f} GB of weights and a KV cache, in {devices[0].memory_gb:g} GB each, "
            f"and share its {model.attention[0].heads} heads evenly"
        )
    fitting = {kind.device for kind in kinds}
    notes = [f"The model does not fit on {device.name}." for device in devices if device.name not in fitting]
    return model.name, "device and model figures", kinds, notes


def _from_profiles(flags: dict[str, Any]) -> tuple[str, str, list["WorkerKind"], list[str]]:
    from kvbaton.planner.profile import Profile

    for name in ("model", "gpu", "tensor_parallel", "fp8"):
        if flags[name]:
            raise SetupError(
                f"--{name.replace('_', '-')} cannot go with --profile, which fixes the model and the device"
            )
    profiles = [Profile.load(Path(path).expanduser()) for path in flags["profile"]]
    if len(models := {profile.model for profile in profiles}) > 1:
        raise SetupError(f"the profiles are of different models: {' and '.join(sorted(models))}")
    if len({(profile.device, profile.kv_format.ranks, profile.weight_bits) for profile in profiles}) < len(profiles):
        raise SetupError("two profiles are of the same device; tell them apart with `kvbaton profile --device`")
    kinds = [profile.worker_kind(_link(flags["link"]) if flags["link"] else None) for profile in profiles]
    notes = [
        f"The profile of {kind.name} goes up to {max(point.tokens for point in profile.prefill):,} prompt tokens "
        f"and {max(point.streams for point in profile.decode)} streams. Beyond that its trend is carried on."
        for profile, kind in zip(profiles, kinds, strict=True)
    ]
    notes += [f"Workers cannot be split: {kind.kv_format.immovable}." for kind in kinds if kind.kv_format.immovable]
    return profiles[0].model, "a profile measured on the hardware", kinds, notes


def _with_drafts(
    kinds: list["WorkerKind"], given: int | None, acceptance: float | None, notes: list[str]
) -> list["WorkerKind"]:
    from kvbaton.planner.speculation import speculating
    from kvbaton_core.settings import MOST_DRAFT_TOKENS

    most = max(kind.speedups.draft_tokens for kind in kinds) if given is None else given
    within(most, 0, MOST_DRAFT_TOKENS, "--draft-tokens")
    if acceptance is not None:
        within(acceptance, 0, 1, "--acceptance")
        if not most:
            raise SetupError("--acceptance is for speculative decoding, so it needs --draft-tokens")
        notes.append(
            f"Streams draft up to {most} tokens, and each guess is taken to be right {acceptance:.0%} of the time."
        )
    elif given:
        raise SetupError("what --draft-tokens gains depends on the traffic, so it needs --acceptance, such as 0.7")
    elif most:
        notes.append("The profiled cluster speculates. That is taken to gain nothing, unless you give --acceptance.")
    return [speculating(kind, most, acceptance) for kind in kinds]


def _link(text: str) -> "LinkCost":
    from kvbaton.planner.cost import LinkCost

    return LinkCost(_speed(text, "--link"), _LINK_LATENCY)


def _speed(text: str, name: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+) ?([MGT])(B/s|b/s|bps|bit/s|bit)", text.strip())
    if not found or not 0 < float(found[1]) < 1e9:
        raise SetupError(f"{name} should be a speed in bits or bytes, such as 100Gb/s or 1.5GB/s (got {text[:40]!r})")
    multiplier, units_per_byte = 1000 ** (2 + "MGT".index(found[2])), 1 if found[3] == "B/s" else 8
    return float(float(found[1]) * multiplier / units_per_byte)


def _tiers(flags: dict[str, Any]) -> "Tiers":
    from kvbaton.planner.layout import Tiers
    from kvbaton_core.settings import USUAL_STORE_BYTES

    if flags["kv_store"] is not None and not flags["kv_store"].strip():
        raise SetupError("--kv-store should name a folder, and is empty")
    readers: dict[str, tuple[str, Callable[[Any, str], Any]]] = {
        "kv_host_cache": ("host_bytes", _size),
        "kv_store_size": ("store_bytes", _size),
        "kv_host_speed": ("host_bytes_per_second", _speed),
        "kv_store_speed": ("store_bytes_per_second", _speed),
        "gpus_per_host": ("devices_per_host", lambda count, name: within(count, 1, _MOST_DEVICES, name)),
    }
    given = {
        field: read(flags[name], "--" + name.replace("_", "-"))
        for name, (field, read) in readers.items()
        if flags[name] is not None
    }
    return replace(Tiers(store_bytes=USUAL_STORE_BYTES if flags["kv_store"] else 0), **given)


def _varied_tier(flags: dict[str, Any]) -> "TierKind | None":
    """Returns the tier whose size the user asks about, if the flags show one."""
    if flags["kv_store"] or flags["kv_store_size"]:
        return "store"
    return "host" if flags["kv_host_cache"] else None


def _size(text: str, name: str) -> int:
    from pydantic import TypeAdapter

    from kvbaton_core.settings import Size

    with suppress(ValueError, OverflowError):
        if _LEAST_TIER_BYTES <= (size := int(TypeAdapter(Size).validate_python(text))) <= _MOST_TIER_BYTES:
            return size
    raise SetupError(f"{name} should be a size from 1MB to 100PB, such as 500GB (got {text[:40]!r})")


def _priced(kinds: list["WorkerKind"], given: list[str]) -> list["WorkerKind"]:
    if not given:
        return kinds
    prices = {}
    for text in given:
        if not (found := re.fullmatch(r"(?:(.+)=)?\$?(\d*\.?\d+)", text.strip())) or not 0 < float(found[2]) < 1e9:
            raise SetupError(f"--price should be above 0, such as 2.5 or h100=2.5 (got {text[:40]!r})")
        prices[(found[1] or "").lower()] = float(found[2])
    devices = dict.fromkeys(kind.device.lower() for kind in kinds)
    if unpriced := [device for device in devices if device not in prices and ("" not in prices or len(devices) > 1)]:
        raise SetupError(f"{unpriced[0]} has no price; add --price {unpriced[0]}=PRICE")
    return [replace(kind, device_price=prices.get(kind.device.lower(), prices.get(""))) for kind in kinds]


def _remove_old_settings(path: Path) -> None:
    """Deletes an earlier plan's settings file, which would pass for this one's."""
    if path.is_file() and path.read_bytes().startswith(b"# From `kvbaton plan`"):
        path.unlink()
