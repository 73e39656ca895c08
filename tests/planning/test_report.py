"""What a plan says of its results: the choice among them, the model's sizes, and the questions that follow."""

import json
from dataclasses import replace

import pytest

from kvbaton.cli.traffic import Traffic
from kvbaton.planner.bottleneck import Bottleneck
from kvbaton.planner.cost import LinkCost
from kvbaton.planner.goodput import Result, Scenario, measure
from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import PRESETS
from kvbaton.planner.hardware.workers import parallelisms, worker_kind
from kvbaton.planner.layout import ErrorBand, Layout
from kvbaton.planner.notation import NamedLayout, describe
from kvbaton.planner.report.facts import warnings
from kvbaton.planner.report.host_loss import host_loss_section
from kvbaton.planner.report.layouts import failures_section, layouts_json
from kvbaton.planner.report.plan import Inputs, Plan
from kvbaton.planner.report.projection import project
from kvbaton.planner.report.verdict import verdict
from kvbaton.planner.space import Budget
from kvbaton.planner.trials import Trials
from kvbaton.workloads.shapes import SHAPES, Lengths, Synthetic
from kvbaton.workloads.workload import Targets, summary
from kvbaton_core.errors import SetupError
from tests.planning.hardware import FORMAT, kind

KIND = kind(error_band=ErrorBand(colocated=0.1, split=0.2))
SCENARIO = Scenario(Synthetic("short", Lengths(100), Lengths(20)), Targets(2, 0.05))
SUMMARY = {"requests": 10, "mean_input_tokens": 100, "mean_output_tokens": 20}
H100 = ("--model", "llama-3.1-8b", "--gpu", "h100")


def result(prefill, decode, goodput, prefill_kind=KIND, decode_kind=KIND, attainment=((1, 1),)):
    layout = Layout(prefill, decode, prefill_kind, decode_kind) if prefill else Layout.colocated(decode, decode_kind)
    figures = dict.fromkeys(("ttft_ms", "tpot_ms", "cache_hit_rate", "restored_rate")) | {"phases_ms": {}}
    return Result(layout, goodput, True, Bottleneck("compute", "it is full", "decode"), attainment, figures, 1, 1)


def planned(*results, **question):
    traffic = Traffic(SCENARIO.workload, SCENARIO.targets, SUMMARY, [], 0)
    return Plan(SCENARIO, traffic, Inputs("toy"), [KIND], list(results), **question or {"budget": Budget(8)})


@pytest.mark.parametrize(
    ("results", "question", "placement", "sentence"),
    [
        ([(4, 4, 119), (0, 8, 100)], {}, "colocated", "cannot be told apart, inside an error band of 20%"),
        ([(4, 4, 121), (0, 8, 100)], {}, "split", "Splitting wins by 21%"),
        ([(0, 8, 115), (4, 4, 100)], {}, "colocated", "cannot be told apart"),
        ([(0, 8, 130), (4, 4, 100)], {}, "colocated", "Colocated wins by 30%"),
        ([(7, 7, 101), (0, 16, 103)], {"rate": 100}, "colocated", "cannot be told apart"),
        ([(6, 6, 101), (0, 16, 103)], {"rate": 100}, "split", "with 16 devices, against 12 devices"),
        ([(1, 1, 150), (0, 2, 103)], {"rate": 100}, "split", "Splitting wins"),
        ([(7, 7, 101), (0, 14, 99)], {"rate": 100}, "split", "no colocated layout meets the targets at this rate"),
        ([(1, 1, 30), (0, 8, 110)], {"is_named": True}, "colocated", "cannot be told apart for the cost"),
        ([(2, 2, 43), (0, 1, 10)], {"is_named": True, "rate": 15}, "split", "Splitting wins: "),
    ],
)
def test_a_lead_inside_the_error_band_is_no_win(results, question, placement, sentence):
    plan = planned(*(result(*each) for each in results), **question)
    first, second = layouts_json(plan)
    assert first["placement"] == plan.best.layout.placement == placement
    assert (first["standing"], second["standing"]) == ("recommended", "tie" if "apart" in sentence else "")
    assert first["goodput_band_rps"][1] == pytest.approx(plan.best.goodput * (1.2 if placement == "split" else 1.1))
    assert f"(±{first['error']:.0%})" in verdict(plan)[0]
    assert sentence in " ".join(verdict(plan))


@pytest.mark.parametrize(("goodput", "is_warned"), [(2, False), (200, True)])
def test_a_run_that_is_too_short_for_its_conversations_is_called_hopeful(goodput, is_warned):
    agents, found = SHAPES["agents"], result(0, 8, goodput)
    plan = planned(replace(found, figures=found.figures | {"requests": 3600}))
    traffic = replace(plan.traffic, summary=summary(agents.requests(4000, 1), agents.block_tokens))
    plan = replace(plan, scenario=replace(SCENARIO, workload=agents), traffic=traffic)
    assert ("the goodput is hopeful" in " ".join(warnings(plan))) == is_warned


def test_a_margin_inside_the_error_band_is_pointed_out():
    assert "inside the error band. 11 devices would cover" in verdict(planned(result(0, 10, 105), rate=100))[1]
    assert "error band" not in verdict(planned(result(0, 10, 115), rate=100))[1]


def test_a_better_layout_that_cannot_be_served_is_shown_with_its_reason_and_not_chosen():
    plan = planned(result(0, 8, 200, decode_kind=replace(KIND, unservable="it is too wide")), result(0, 8, 100))
    assert [(each["goodput_rps"], each["unservable"]) for each in layouts_json(plan)] == [
        (100, None),
        (200, "it is too wide"),
    ]
    assert "is better, with 200 requests/s (±10%) from 8 devices, but kvbaton cannot serve it yet: it is too wide" in (
        " ".join(verdict(plan))
    )


def test_the_plots_show_where_each_layout_fails_and_at_what_load():
    missing = result(0, 8, 100, attainment=[(50, 1), (100, 0.92), (110, 0.6)])
    saturated = result(4, 4, 90, attainment=[(45, 1), (90, 1)])
    bars, attainment = failures_section(planned(missing, saturated)).plots
    assert [(bar.value, bar.margin, bar.remark) for bar in bars.bars] == [(100, 10, "compute"), (90, 18, "compute")]
    assert [series.points[-1][0] for series in attainment.series if series.points[-1][1] < 90] == [110, 90]
    assert [plot.title for plot in failures_section(planned(saturated)).plots] == [bars.title]  # and no flat lines


@pytest.mark.parametrize(
    "text",
    [
        "8 colocated h100 TP2, step 512",
        "1 colocated h200 DP8 EP8, paced, step 4096",
        "2P + 6D h100",
        "2P TP1 + 1D h100 TP8 EP8, auto",
        "2P h100 TP4 + 1D h200 TP1, step 8192",
        "2P h200 + 1D h100 TP2 EP2, paced",
    ],
)
def test_a_layout_is_read_as_it_is_written(text):
    model = find_model("qwen3-30b-a3b")
    spreads = list(parallelisms(model, (1, 2, 4, 8)))
    kinds = [worker_kind(model, PRESETS[name], each, LinkCost(1e10)) for name in ("h100", "h200") for each in spreads]
    for spelling in (text, text.upper().replace(" + ", "+")):
        assert describe(NamedLayout.parse(spelling).resolve(kinds)) == text


@pytest.mark.parametrize(("model", "kv_gb"), [("gemma-4-26b-a4b", 0.55), ("qwen3.5-27b", 1.24), ("gpt-oss-120b", 0.61)])
def test_a_hybrid_model_keeps_only_its_windows_and_states(plan_json, model, kv_gb):
    traffic = ("--shared-prefix", 15_000, "--input", 1000, "--output", 500)
    found = plan_json("--model", model, "--layout", "1 colocated h200", *traffic, "--ttft", "1ms")
    assert found["model"]["kv_bytes_per_request"] == pytest.approx(kv_gb * 1e9, rel=0.02)
    assert "hit rate is an upper bound" in found["warnings"][0]


def test_weights_are_counted_by_the_kind_of_each_layer_and_an_unknown_architecture_is_refused(plan_json, tmp_path):
    layers = {"hybrid_override_pattern": "M-" * 54 + "*" * 10, "hidden_size": 8192, "intermediate_size": 32_768}
    attention = {"num_attention_heads": 64, "num_key_value_heads": 8, "attention_head_dim": 128}
    mamba = {"mamba_num_heads": 256, "mamba_head_dim": 64, "ssm_state_size": 256, "n_groups": 8, "conv_kernel": 4}
    config = {"model_type": "nemotron_h", "vocab_size": 131_072} | layers | attention | mamba
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = ("--model", tmp_path, "--layout", "1 colocated h200", "--output", 2)
    assert plan_json(*flags)["model"]["weight_bytes"] == pytest.approx(112e9, rel=0.01)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "novel"}))
    with pytest.raises(SetupError, match="does not understand the architecture 'novel'"):
        plan_json(*flags)


def write_trace(path, rows):
    names = ("timestamp_ms", "input_tokens", "output_tokens")
    path.write_text("\n".join(",".join(map(str, row)) for row in (names, *rows)))
    return path


def test_the_verdict_counts_the_requests_that_exceed_the_context(plan_json, tmp_path):
    trace = write_trace(tmp_path / "t.csv", [(n, 40_959 if n % 25 == 0 else 100, 2) for n in range(100)])
    found = plan_json("--model", "qwen3-32b", "--layout", "1 colocated h200", "--trace", trace)
    assert found["too_long"] == {"context_tokens": 40_960, "requests": 4}
    assert "4 of 100 requests (4.0%) exceed the model's context of 40,960 tokens" in " ".join(found["verdict"])


@pytest.mark.parametrize(
    ("minutes", "window", "advice"), [(10, 60, "covers 10 minutes"), (1440, 3600, "would average")]
)
def test_peaks_come_from_the_traces_own_windows(plan_json, tmp_path, minutes, window, advice):
    windows = minutes * 60 // window
    counts = [480 if number == 2 else 120 for number in range(windows)]
    times = [1000 * window * (number + n / count) for number, count in enumerate(counts) for n in range(count)]
    trace = write_trace(tmp_path / "t.csv", [(round(at), 2000, 2) for at in times])
    found = plan_json(*H100, "--layout", "1 colocated", "--trace", trace, "--rate", 100)
    peaks, goodput = found["peaks"], found["best"]["goodput_rps"]
    assert peaks["window_seconds"] == window
    assert peaks["peak"]["rate_rps"] == pytest.approx(100 * 480 * windows / sum(counts), rel=0.01)
    for load in (peaks["mean"], peaks["peak"]):
        assert (load["gpus"] - 1) * goodput < load["rate_rps"] <= load["gpus"] * goodput
    assert advice in peaks["answer"]


def test_generated_traffic_is_given_no_peak_of_its_own(plan_json):
    found = plan_json(*H100, "--layout", "1 colocated", "--output", 2)
    assert found["peaks"]["peak"] is None
    assert "give your busiest hour's rate as --rate" in found["peaks"]["answer"]


def ranks(count, device="toy"):
    return replace(KIND, device=device, kv_format=replace(FORMAT, ranks=count, direct=True))


@pytest.mark.parametrize(
    ("pools", "rate", "left", "lost", "survivor"),
    [
        ((0, 4, ranks(1), ranks(1)), None, (1, 0), ["decode"], (8, 2)),
        ((0, 16, ranks(1), ranks(1)), None, (2, 50), [], (24, 3)),
        ((0, 16, ranks(1), ranks(1)), 50, (2, 50), [], (16, 2)),
        ((10, 6, ranks(1), ranks(1)), None, (2, 50), [], (24, 3)),
        ((4, 1, ranks(2), ranks(8)), None, (2, None), ["prefill", "decode"], (32, 4)),
        ((2, 4, ranks(1, "other"), ranks(4)), 50, (3, None), ["prefill"], (18, 4)),
    ],
)
def test_the_worst_loss_of_a_host_and_the_layout_that_survives_it(pools, rate, left, lost, survivor):
    best = result(*pools[:2], 100, *pools[2:])
    found = host_loss_section(planned(best, budget=Budget(64), rate=rate), best).data
    assert ((found["hosts"], found["goodput_rps"]), found["pools_lost"]) == (left, lost)
    assert (found["to_survive"]["gpus"], found["to_survive"]["hosts"]) == survivor


def test_a_projection_is_near_what_a_simulation_finds_at_another_target_or_link(monkeypatch):
    monkeypatch.setattr("kvbaton.planner.goodput._SHORT_RUN", (300, 300))
    results = [measure(SCENARIO, layout, 0, False) for layout in (Layout.colocated(2, KIND), Layout(3, 1, KIND, KIND))]
    with Trials(SCENARIO, processes=1) as trials:
        projections = project(planned(*results, is_named=True), trials)
    faster = replace(SCENARIO, targets=Targets(2, 0.025))
    for each in results:
        at_target, at_half, too_fast = projections[each.layout.placement].by_tpot([0.05, 0.025, 0.01])
        assert at_target.goodput == pytest.approx(each.goodput, rel=0.03)
        assert at_half.goodput == pytest.approx(measure(faster, each.layout, 0, False).goodput, rel=0.2)
        assert too_fast is None  # one stream's step takes 11 ms
    slow = replace(KIND, link=LinkCost(1e6))
    simulated = measure(SCENARIO, Layout(3, 1, slow, slow), 0, False).goodput
    assert simulated < results[1].goodput / 2
    assert projections["split"].by_link([1e6])[0].goodput == pytest.approx(simulated, rel=0.2)


def test_a_plan_gives_the_cost_of_speed_and_the_link_at_which_splitting_pays(plan_json):
    flags = (*H100, "--layout", "2 colocated", "--layout", "1P + 1D", "--input", 8000, "--output", 100, "--price", 2)
    found = plan_json(*flags, "--tpot", "10ms")
    split = [point for point in found["frontier"]["points"] if point["placement"] == "split"]
    costs = [point["cost_per_million_output_tokens"] for point in split]
    assert costs == sorted(costs) and costs[0] < costs[-1]
    at_target = next(point for point in split if point["tpot_ms"] == pytest.approx(10))
    assert at_target["cost_per_million_output_tokens"] == pytest.approx(
        found["best"]["cost_per_million_output_tokens"], rel=0.03
    )
    link = found["link_speed"]
    assert link["level_gb_per_second"] <= link["wins_gb_per_second"] < 12.5
    for factor, placement in ((0.6, "colocated"), (1.5, "split")):
        speed = f"{factor * link['wins_gb_per_second']:.3f}GB/s"
        assert plan_json(*flags, "--tpot", "10ms", "--link", speed)["best"]["placement"] == placement
