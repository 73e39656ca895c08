"""The flags of `kvbaton plan` for the model and the hardware, and the kinds of worker that they describe."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvbaton.cli.flags import choice, read_speed, within
from kvbaton.cli.planning.tiers import check_tiers, read_tiers
from kvbaton.cli.traffic import Traffic
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.estimate import MeanRequest
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import Device, find_device
from kvbaton.planner.hardware.models import BF16, FP8, PRECISIONS, ModelSpec
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.hardware.workers import parallelisms, worker_kind
from kvbaton.planner.layout import Parallelism, Tiers, WorkerKind
from kvbaton.planner.notation import NamedLayout, NamedPool
from kvbaton.planner.profile import Profile
from kvbaton.planner.recommendation import USUAL_STORE
from kvbaton.planner.report.plan import Inputs
from kvbaton.planner.speculation import speculating
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import MOST_DRAFT_TOKENS

_USUAL_LINK = "100Gb/s"
_LINK_LATENCY = 1e-3
_USUAL_SIZES, _LARGE_SIZES = (1, 2, 4, 8), (16, 32)
_MOST_PER_HOST = 32_768
_SAMPLE = 20_000  # the most requests from which the mean lengths are taken


@dataclass(frozen=True, slots=True)
class Hardware:
    inputs: Inputs
    kinds: Callable[[Traffic | None], list[WorkerKind]]
    """Returns the kinds of worker, with costs for the traffic's lengths, or else for usual ones."""


def read_hardware(flags: dict[str, Any], named: list[NamedLayout]) -> Hardware:
    """Returns the hardware that the command's parameters describe. `flags` has them by name."""
    tiers = read_tiers(flags)
    if flags["gpus_per_host"] is not None:
        per_host = int(within(flags["gpus_per_host"], 1, _MOST_PER_HOST, "--gpus-per-host"))
        tiers = replace(tiers, devices_per_host=per_host)
    pools = [pool for layout in named for pool in layout.pools]
    plain = _from_profiles(flags, tiers) if flags["profile"] else _from_figures(flags, tiers, pools)
    usual_kinds, notes = plain.kinds(None), list(plain.inputs.notes)
    draft_tokens = _draft_tokens(usual_kinds, flags["draft_tokens"], flags["acceptance"], notes)
    check_tiers(tiers, usual_kinds)
    if tiers.store_bytes and not flags["kv_store"]:
        notes.append(f"The settings put the store in {USUAL_STORE}. Several hosts need a shared --kv-store.")
    prices = _prices([kind.device for kind in usual_kinds], flags["price"])

    def kinds(traffic: Traffic | None) -> list[WorkerKind]:
        priced = (replace(kind, device_price=prices.get(kind.device)) for kind in plain.kinds(traffic))
        return [speculating(kind, draft_tokens, flags["acceptance"]) for kind in priced]

    return Hardware(replace(plain.inputs, notes=notes), kinds)


def _from_figures(flags: dict[str, Any], tiers: Tiers, pools: list[NamedPool]) -> Hardware:
    device_names = flags["gpu"] or [pool.device for pool in pools if pool.device]
    if not (flags["model"] and device_names):
        raise SetupError("give --model and --gpu, such as --model llama-3.1-8b --gpu h100, or else a --profile")
    if pools and flags["tensor_parallel"]:
        raise SetupError("--tensor-parallel cannot go with --layout, which has its own, such as '4 colocated TP2'")
    distinct = {device.name: device for device in map(find_device, device_names)}.values()
    devices = [device.on_hosts_of(flags["gpus_per_host"] or device.per_host) for device in distinct]
    link = _link(flags["link"] or _USUAL_LINK)
    given_sizes = sorted({int(within(each, 1, 64, "--tensor-parallel")) for each in flags["tensor_parallel"] or ()})
    model, inputs = _read_model(flags)
    if model.kv_bits == 8:
        devices = [device.with_8_bit_kv() for device in devices]

    def kinds_on(device: Device, spreads: Iterable[Parallelism], lengths: MeanLengths) -> list[WorkerKind]:
        found = (worker_kind(model, device, each, link, lengths) for each in dict.fromkeys(spreads))
        return [replace(kind, tiers=replace(tiers, devices_per_host=device.per_host)) for kind in found if kind]

    def sizes_on(device: Device) -> Sequence[int]:
        usual = kinds_on(device, parallelisms(model, _USUAL_SIZES), MeanLengths())
        needs_large = model.experts.layers or all(kind.devices > device.per_host for kind in usual)
        return given_sizes or (_USUAL_SIZES + _LARGE_SIZES if needs_large else _USUAL_SIZES)

    named = [pool.parallelism for pool in pools if pool.parallelism]
    spreads = {device: [*parallelisms(model, sizes_on(device)), *named] for device in devices}

    def kinds(traffic: Traffic | None) -> list[WorkerKind]:
        lengths = _mean_lengths(traffic, model) if traffic else MeanLengths()
        return [kind for device in devices for kind in kinds_on(device, spreads[device], lengths)]

    if not (fitting := {kind.device for kind in kinds(None)}):
        raise SetupError(
            f"{model.name} does not fit: a worker of {' or '.join(map(str, sizes_on(devices[0])))} devices must hold "
            f"its {model.weight_bytes / 1e9:,.0f} GB of weights and a KV cache, in {devices[0].memory_gb:g} GB each, "
            f"and share its {model.attention[0].heads} heads evenly"
        )
    warnings = [f"The model does not fit on {device.name}." for device in devices if device.name not in fitting]
    return Hardware(replace(inputs, devices=devices, warnings=inputs.warnings + warnings), kinds)


def _read_model(flags: dict[str, Any]) -> tuple[ModelSpec, Inputs]:
    """Returns the model in the precisions that it is to run in, and what the report and the settings need of it."""
    if flags["kv_bits"] not in (None, 8, 16):
        raise SetupError(f"--kv-bits should be 8 or 16 (got {flags['kv_bits']})")
    given = None if flags["weights"] is None else PRECISIONS[choice(flags["weights"], PRECISIONS, "--weights")]
    found, warnings = find_model(flags["model"], given), []
    stored = given or found.precision
    if not (has_checkpoint := stored == found.precision):
        warnings.append(
            f"No settings are written, since {found.name} has {found.precision.name} weights. For those, give --model "
            f"a checkpoint in {stored.name}" + ", or use --fp8" * (stored == FP8 and found.precision == BF16) + "."
        )
    quantizes = flags["fp8"] and stored == BF16  # vLLM refuses to quantize a checkpoint again
    if flags["fp8"] and not quantizes:
        warnings.append(f"--fp8 changes nothing, since the weights are already in {stored.name}.")
    model = replace(found, precision=FP8 if quantizes else stored, kv_bits=flags["kv_bits"] or found.kv_bits)
    return model, Inputs(model.name, model, quantizes=quantizes, has_checkpoint=has_checkpoint, warnings=warnings)


def _mean_lengths(traffic: Traffic, model: ModelSpec) -> MeanLengths:
    """Returns the mean lengths of the requests that fit the model's context."""
    workload, context = traffic.workload, model.max_context
    sample = workload.requests(min(traffic.summary["requests"], _SAMPLE), 1, traffic.seed)
    fitting = [request for request in sample if request.input_tokens + request.output_tokens <= context]
    return MeanRequest.of(fitting, workload.block_tokens, context).lengths if fitting else MeanLengths()


def _from_profiles(flags: dict[str, Any], tiers: Tiers) -> Hardware:
    for name in ("model", "gpu", "tensor_parallel", "fp8", "weights", "kv_bits"):
        if flags[name]:
            raise SetupError(
                f"--{name.replace('_', '-')} cannot go with --profile, which fixes the model and the device"
            )
    profiles = [Profile.load(Path(path).expanduser()) for path in flags["profile"]]
    if len(models := {profile.model for profile in profiles}) > 1:
        raise SetupError(f"the profiles are of different models: {' and '.join(sorted(models))}")
    if len({(profile.device, profile.kv_format.ranks, profile.weight_bits) for profile in profiles}) < len(profiles):
        raise SetupError("two profiles are of the same device; tell them apart with `kvbaton profile --device`")
    link = _link(flags["link"]) if flags["link"] else None
    tiers = replace(tiers, devices_per_host=max(tiers.devices_per_host, *(each.kv_format.ranks for each in profiles)))
    kinds = [replace(profile.worker_kind(link), tiers=tiers) for profile in profiles]
    notes = [
        f"The profile of {kind.name} goes up to {max(point.tokens for point in profile.prefill):,} prompt tokens "
        f"and {max(point.streams for point in profile.decode)} streams. Beyond that its trend is carried on."
        for profile, kind in zip(profiles, kinds, strict=True)
    ]
    warnings = [f"Workers cannot be split: {kind.kv_format.immovable}." for kind in kinds if kind.kv_format.immovable]
    return Hardware(Inputs(profiles[0].model, notes=notes, warnings=warnings), lambda _: kinds)


def _draft_tokens(kinds: list[WorkerKind], given: int | None, acceptance: float | None, notes: list[str]) -> int:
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
    return most


def _link(text: str) -> LinkCost:
    return LinkCost(read_speed(text, "--link"), _LINK_LATENCY)


def _prices(devices: list[str], given: list[str] | None) -> dict[str, float]:
    """Returns each device's price for an hour, or none if none is given."""
    prices = {}
    for text in given or ():
        if not (found := re.fullmatch(r"(?:(.+)=)?\$?(\d*\.?\d+)", text.strip())) or not 0 < float(found[2]) < 1e9:
            raise SetupError(f"--price should be above 0, such as 2.5 or h100=2.5 (got {text[:40]!r})")
        prices[(found[1] or "").lower()] = float(found[2])
    if "" in prices and len({device.lower() for device in devices}) == 1:
        prices.setdefault(devices[0].lower(), prices[""])
    if prices and (unpriced := [device.lower() for device in devices if device.lower() not in prices]):
        raise SetupError(f"{unpriced[0]} has no price; add --price {unpriced[0]}=PRICE")
    return {device: prices[device.lower()] for device in devices if prices}
