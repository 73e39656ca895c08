"""What a plan was made for: the model, the devices, the traffic and the targets, with its assumptions and warnings."""

from statistics import mean
from typing import Any

from kvbaton.planner.goodput import WARM_UP
from kvbaton.planner.hardware.workers import MEASURED_DEVICES
from kvbaton.planner.layout import CELL_WORKERS
from kvbaton.planner.link import link_assumption, link_note
from kvbaton.planner.recommendation import ROUTER_TOKENS_PER_SECOND
from kvbaton.planner.report.plan import Plan
from kvbaton.planner.report.tiers import speeds_sentence
from kvbaton.reports.report import figure
from kvbaton.reports.shared import targets_text
from kvbaton.workloads.shapes import Synthetic
from kvbaton_core.sizes import size

_GROWN = 0.9


def model_json(plan: Plan) -> dict[str, Any]:
    """Returns the model's sizes, for one copy on one rank and a request of the mean length, answer included."""
    model, summary, kv_format = plan.inputs.model, plan.traffic.summary, plan.shown.layout.decode_kind.kv_format
    tokens = summary["mean_input_tokens"] + summary["mean_output_tokens"]
    profiled = kv_format.size_bytes(round(tokens)) if kv_format.page_bytes > 1 else None
    return {
        "name": plan.inputs.model_name,
        "parameters": model and model.parameters,
        "active_parameters": model and model.active_parameters,
        "precision": model and model.precision.name,
        "weight_bytes": model and round(model.weight_bytes),
        "kv_bytes_per_request": round(model.kv_bytes(tokens)) if model else profiled,
    }


def facts(plan: Plan) -> dict[str, str]:
    return {
        "Model": _model(plan),
        "Devices": _devices(plan),
        "Traffic": _traffic(plan),
        "Prefix hits": _hits(plan),
        "Targets": targets_text(plan.scenario.targets),
        "Question": _question(plan),
    }


def basis(plan: Plan) -> str:
    """Returns the sentences that say what the figures rest on, and what their error band is."""
    if plan.inputs.model:
        error = (
            "A band (±) is the error in TPOT that two in three measured GPU runs stayed within, on models that were "
            "not fitted. It stands in for the error in goodput, which has not been measured on a GPU."
        )
        if plan.inputs.model.family == "dense" and plan.leader(split=True):
            error += " No split run of a dense model has been measured, so that band is from mixtures of experts."
    else:
        error = "A band (±) is the planner's error in TPOT on a live CPU cluster, and stands in for that in goodput."
    split, advice = plan.leader(split=True), plan.tier_advice
    tiers = (advice.points[-1].result if advice and advice.points else plan.shown).layout.tiers
    link = split and link_assumption(split.layout.decode_kind)
    sentences = f"Simulated, with costs from {plan.inputs.costs}.", error, link, tiers and speeds_sentence(tiers)
    return " ".join(each for each in sentences if isinstance(each, str))


def warnings(plan: Plan) -> list[str]:
    found, kv_format = list(plan.inputs.warnings), plan.shown.layout.decode_kind.kv_format
    if (kv_format.window_tokens or kv_format.state_bytes) and plan.scenario.workload.block_tokens:
        found.append(
            "The simulated hit rate is an upper bound. This model keeps windows or states, and a cached prefix is "
            "charged only the mean context's share of them."
        )
    if (share := _simulated_prompt_share(plan)) < _GROWN:
        found.append(
            f"The run ended before conversations had grown to their full length. Its prompts were {1 - share:.0%} "
            "shorter than the workload's, so the goodput is hopeful. A trace of your own traffic has no such bias."
        )
    if unmeasured := [device.name for device in plan.inputs.devices if device.name not in MEASURED_DEVICES]:
        found.append(
            f"The error band comes from runs on {', '.join(MEASURED_DEVICES)}. On {', '.join(unmeasured)} the error "
            "may be larger; `kvbaton profile` measures yours."
        )
    if plan.best and plan.best.layout.prefill_kind.device != plan.best.layout.decode_kind.device:
        found.append(
            "Pools of different devices need a Ray cluster of both, and start only if vLLM picks the same attention "
            "back end on each. That is assumed, and has not run on a GPU."
        )
    return found


def notes(plan: Plan) -> list[str]:
    found = [*plan.traffic.notes, *plan.inputs.notes]
    if split := plan.leader(split=True):
        found.append(link_note(split.layout.decode_kind))
    if custom := [device.name for device in plan.inputs.devices if not device.ray_name]:
        found.append(f"{', '.join(custom)}: devices are taken to be joined by PCIe, and to compute only in 16 bits.")
    if reasons := dict.fromkeys(filter(None, (result.layout.unservable for result in plan.results))):
        found.append(f"Why some layouts cannot be served yet: {'; '.join(reasons)}.")
    if not all(result.long_run for result in plan.results):
        found.append("A layout with a short run was only ranked, and its goodput is rougher than a long run's.")
    if any(result.layout.cell()[1] > 1 for result in plan.results):
        found.append(f"Layouts of over {CELL_WORKERS} workers were simulated at that size, and scaled up.")
    found.append(f"Goodput has no headroom in it. The settings assume {ROUTER_TOKENS_PER_SECOND:,} tokens/s a router.")
    return found


def _simulated_prompt_share(plan: Plan) -> float:
    """Returns the mean prompt of the run that is shown over the workload's, if that is generated conversations."""
    workload, shown = plan.scenario.workload, plan.shown
    if not (isinstance(workload, Synthetic) and workload.turns > 1 and shown.goodput):
        return 1.0
    scored, rate = shown.figures["requests"], shown.goodput / shown.layout.cell()[1]
    requests = workload.requests(round(scored / (1 - WARM_UP)), rate, plan.scenario.seed)[-scored:]
    return float(mean(request.input_tokens for request in requests) / plan.traffic.summary["mean_input_tokens"])


def _model(plan: Plan) -> str:
    model, sizes = plan.inputs.model, model_json(plan)
    kv = f"{size(each)} of KV for a mean request" if (each := sizes["kv_bytes_per_request"]) else "KV of unknown size"
    if not model:
        return f"{sizes['name']}, with {kv}"
    active = f" ({figure(model.active_parameters / 1e9)}B active)" if model.experts.layers else ""
    weights = f"{size(model.weight_bytes)} of {model.precision.name} weights"
    return (
        f"{model.name}: {figure(model.parameters / 1e9)}B parameters{active}, {weights}, {kv} in {model.kv_bits} bits"
    )


def _devices(plan: Plan) -> str:
    figures = {
        device.name: f"{device.memory_gb:g} GB, {device.tflops:,g} TFLOPS, {device.memory_gb_per_second:,g} GB/s"
        for device in plan.inputs.devices
    }
    described = {
        f"{kind.name} ({figures.get(kind.device, 'profiled')}, {kind.tiers.devices_per_host} to a host"
        + (f", {kind.device_price:,.2f} an hour)" if kind.device_price else ")"): None
        for kind in plan.kinds
    }
    return ", ".join(described)


def _traffic(plan: Plan) -> str:
    summary = plan.traffic.summary
    text = f"{summary['name']}: {summary['mean_input_tokens']:,.0f} tokens in and "
    text += f"{summary['mean_output_tokens']:,.0f} out on average"
    if plan.scenario.trace_rows:
        text += f", in {summary['requests']:,} requests"
    return text + (f" at {figure(summary['rate_rps'])} a second" if summary["rate_rps"] else "")


def _hits(plan: Plan) -> str:
    if not (possible := plan.traffic.summary["prefix_hit_rate"]):
        return "none, since no two requests are known to share a prefix"
    simulated = plan.shown.figures["cache_hit_rate"] or 0
    return f"{possible:.1%} of prompt tokens with an unlimited cache, and {simulated:.1%} as simulated"


def _question(plan: Plan) -> str:
    if plan.is_named:
        return "what the named layouts serve" if plan.results[1:] else "what the named layout serves"
    if not plan.budget:
        least = "lowest price" if plan.shown.layout.price else "fewest devices"
        return f"the {least} for {figure(plan.rate or 0)} requests/s"
    devices, price = plan.budget.devices, plan.budget.price
    limits = [devices and f"{devices:,} device{'s' * (devices > 1)}", price and f"{price:,.2f} an hour"]
    return f"the most goodput from {' and '.join(each for each in limits if isinstance(each, str))}"
