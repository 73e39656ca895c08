import csv
import html
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from kvbaton.cluster.sizing.vllm import check_vllm_settings
from kvbaton_core.errors import SetupError
from kvbaton_core.settings_loader import load_settings

H100 = ("--model", "llama-3.1-8b", "--gpu", "h100")
HOSTILE = "=$x^$<img src=x>[bold].jsonl"


def test_a_plan_is_written_in_every_form_and_its_settings_are_accepted(plan, tmp_path):
    rows = [
        {"timestamp": 500 * n, "input_length": 2048, "output_length": 30, "hash_ids": [0, n + 1, 0, 0]}
        for n in range(20)
    ]
    (tmp_path / HOSTILE).write_text("\n".join(map(json.dumps, rows)))
    shown = plan("--trace", HOSTILE, "--model", "llama-3.1-70b", "--gpu", "h100", "--gpus", 8, "--price", 2.5)
    folder = tmp_path / "kvbaton-results" / "plan"
    found, page = json.loads((folder / "plan.json").read_text()), (folder / "plan.html").read_text()
    best = found["best"]
    assert found["trace"] == {
        "name": HOSTILE,
        "requests": 20,
        "mean_input_tokens": 2048,
        "mean_output_tokens": 30,
        "prefix_hit_rate": 19 / 80,
        "rate_rps": 2,
    }
    assert best == found["layouts"][0]
    leader = max(found["layouts"], key=lambda each: each["goodput_rps"])
    assert best == leader or (best["placement"], leader["standing"]) == ("colocated", "tie")
    assert 0 < leader["goodput_rps"] <= 1.2 * best["goodput_rps"]
    assert {layout["placement"] for layout in found["layouts"]} == {"split", "auto", "colocated"}
    assert all(each["gpus"] == 8 for each in found["layouts"])
    assert best["cost_per_million_output_tokens"] == pytest.approx(20 / 3600 / best["goodput_rps"] / 30 * 1e6)
    assert found["verdict"][0] in shown
    assert HOSTILE in shown
    assert f"<h1>{found['verdict'][0]}</h1>" in page
    assert "Simulated, with costs from device and model figures" in page
    assert page.count("<img") == page.count('src="data:image/svg+xml') == 3
    assert 'alt="Goodput, and what limits it"' in page and 'alt="Cost by speed"' in page
    model = "meta-llama/Llama-3.1-70B-Instruct: 70.6B parameters, 141.1 GB of bf16 weights, 680.9 MB of KV"
    for text in (shown, page):  # each stands alone
        facts = model, "h100 (80 GB", "2,048 tokens in and 30 out", "23.8% of prompt tokens", "TTFT 2 s and TPOT 50 ms"
        assert [fact for fact in facts if fact not in text] == []
        assert all(found[key]["answer"] in html.unescape(text) for key in ("frontier", "link_speed", "host_loss"))
    with (folder / "plan.csv").open(newline="") as file:
        assert [row["layout"] for row in csv.DictReader(file)] == [layout["layout"] for layout in found["layouts"]]
    settings = load_settings(folder / "settings.yaml")
    check_vllm_settings(settings)
    assert (settings.prefill, settings.decode, settings.placement) == (
        best["prefill"],
        best["decode"],
        best["placement"],
    )
    assert (settings.model, settings.decode_gpus) == ("meta-llama/Llama-3.1-70B-Instruct", best["tensor_parallel"])
    deployed = tmp_path / "deployed.yaml"
    deployed.write_text(re.sub(r"# (\w+: )", r"\1", (folder / "settings.yaml").read_text()))
    ours, usual = load_settings(deployed), load_settings(Path(__file__).parents[2] / "deploy" / "settings.yaml")
    assert (ours.decode, ours.host, ours.api_key_file) == (best["decode"], usual.host, usual.api_key_file)

    shown = plan("--workload", "retrieval", *H100, "--gpus", 1, "--ttft", "10ms")
    assert "No layout meets the targets" in shown
    assert "even with no queue" in shown
    assert json.loads((folder / "plan.json").read_text())["best"] is None
    assert not (folder / "settings.yaml").exists()


@pytest.fixture
def plan_returns(plan, tmp_path):
    """Plans for 20 documents that are asked about in turn, and that take four times the device's KV memory."""
    rows = [
        {"timestamp": 1000 * n, "input_length": 2050, "output_length": 2}
        | {"hash_ids": [*range(4 * (n % 20), 4 * (n % 20) + 4), 1000 + n]}
        for n in range(100)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def run(*flags, memory=20.7):
        device = ("--model", "llama-3.1-8b", "--gpu", f"small:100:{memory}:1000", "--gpus", 1)
        shown = plan("--trace", "trace.jsonl", *device, *flags, "--json")
        return json.loads(shown)

    return run


def test_a_plan_recommends_the_smallest_tier_that_holds_what_returns(plan_returns, tmp_path):
    found = plan_returns("--out", tmp_path)
    tiers, needed = found["tiers"], 20 * 2048 * 2**17
    none, chosen = tiers["curve"][0], tiers["recommended"]
    assert needed <= chosen["host_cache_bytes"] < 2 * needed
    assert none["cache_hit_rate"] == 0
    assert chosen["cache_hit_rate"] == pytest.approx(tiers["possible_hit_rate"], abs=0.01)
    assert chosen["goodput_rps"] > 1.1 * none["goodput_rps"]  # the cold start bounds so short a run
    assert "use --kv-host-cache 8GB" in found["verdict"][-1]
    assert "times its speed, which shortens the time between turns" in " ".join(found["notes"])
    assert 'alt="Goodput by tier size"' in (tmp_path / "plan.html").read_text()
    assert not load_settings(tmp_path / "settings.yaml").has_tiers


def test_a_plan_finds_the_tier_without_which_no_layout_meets_the_targets(plan, tmp_path):
    rows = [
        {"timestamp": n, "input_length": 2050, "output_length": 2, "hash_ids": [*range(n % 8 * 5, n % 8 * 5 + 5)]}
        for n in range(400)
    ]
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    device = ("--model", "llama-3.1-8b", "--gpu", "small:100:20.7:1000", "--gpus", 1)
    found = json.loads(plan("--trace", "trace.jsonl", *device, "--ttft", "200ms", "--json"))
    assert (found["best"], found["tiers"]["curve"][0]["goodput_rps"]) == (None, 0)
    assert found["tiers"]["recommended"]["goodput_rps"] > 0


def test_a_plan_says_why_it_recommends_no_tier(plan, plan_returns):
    assert plan_returns(memory=80)["tiers"]["reason"] == "caches_suffice"
    slow = plan_returns("--kv-host-speed", "10MB/s")
    assert (slow["tiers"]["reason"], slow["tiers"]["recommended"]) == ("too_slow", None)
    assert "takes longer than computing" in slow["verdict"][-1]
    assert "No KV tier is recommended: requests share next to nothing" in plan(*H100, "--gpus", 1, "--json")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("--kv-host-cache", "1.5GiB", "--kv-store", "/mnt/kv"), (3 << 29, "/mnt/kv", 10**11)),
        (("--kv-store-size", "1234567891"), (None, "~/.kvbaton/kv-store", 1234567891)),
    ],
)
def test_the_settings_have_the_tiers_that_were_planned_with(plan_returns, tmp_path, monkeypatch, flags, expected):
    monkeypatch.setattr("kvbaton.reports.files._as_html", lambda report: "")  # the plots take a second
    found = plan_returns(*flags, "--out", tmp_path)
    settings = load_settings(tmp_path / "settings.yaml")
    assert (settings.kv_host_cache, settings.kv_store, settings.kv_store_size) == expected
    assert (found["best"]["restored_rate"] > 0.8) == (settings.kv_store_size > 6e9)
    assert found["tiers"]["recommended"]["store_bytes"] == 8 * 10**9


@pytest.mark.parametrize(
    ("flags", "speed", "path"), [((), 12.5, "device_to_device"), (("--link", "1GB/s"), 1, "host_memory")]
)
def test_every_form_of_a_plan_says_that_its_link_is_an_assumption(plan, tmp_path, flags, speed, path):
    shown = plan(*H100, "--gpus", 4, "--tensor-parallel", 2, "--input", 4000, "--output", 4, *flags, "--out", tmp_path)
    found = json.loads((tmp_path / "plan.json").read_text())
    for each in found["layouts"]:
        link = {"gb_per_second": speed, "measured": False, "path": path}
        assert each["link"] == (None if each["placement"] == "colocated" else link)
    for text in (shown, (tmp_path / "plan.html").read_text(), json.dumps(found)):
        assert f"{speed} GB/s for each device, is an assumption that nothing here has measured on a GPU" in text
        assert "only about 1 GB/s for each rank, on two cores" in text
    assert found["version"] == 1


def test_a_rate_gets_the_cheapest_devices_and_json_alone_writes_no_file(plan, tmp_path):
    flags = ("--gpu", "mine:100:24:1000", "--price", "h100=9", "--price", "mine=0.5", "--tensor-parallel", 1)
    found = json.loads(plan(*H100, *flags, "--rate", 3, "--json"))
    assert [found["best"][key] for key in ("decode_gpu", "gpus", "placement")] == ["mine", 1, "colocated"]
    assert "Colocated wins" in " ".join(found["verdict"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--gpus", 2), "give --model and --gpu"),
        (H100, "give --gpus to find the best goodput, or --rate"),
        ((*H100, "--gpus", 0), "--gpus should be from 1 to 32,768"),
        ((*H100, "--rate", "nan"), "--rate should be from"),
        ((*H100, "--gpus", 2, "--tpot", 50), "--tpot should be a time above 0 with its unit"),
        ((*H100, "--gpus", 2, "--link", "10gb"), "--link should be a speed in bits or bytes"),
        ((*H100, "--gpus", 2, "--attainment", "120%"), "--attainment should be a share"),
        ((*H100, "--gpus", 2, "--workload", "caht"), "did you mean chat"),
        ((*H100, "--gpus", 2, "--input-scale", 2), "--input-scale needs --trace"),
        ((*H100, "--gpus", 2, "--trace", "absent.csv"), "cannot read absent.csv"),
        ((*H100, "--gpus", 2, "--out", "/dev/null/plan"), "cannot write in /dev/null/plan"),
        *(
            ((*H100, "--gpus", 2, name, size), f"{name} should be a size from 1MB to 100PB")
            for name in ("--kv-host-cache", "--kv-store-size")
            for size in ("0", "-1GB", "lots", "", "5", "2 parsecs", "9" * 400 + "TB")
        ),
        ((*H100, "--gpus", 2, "--kv-store", ""), "--kv-store should name a folder"),
        ((*H100, "--gpus", 2, "--kv-store-speed", "0GB/s"), "--kv-store-speed should be a speed"),
        ((*H100, "--gpus", 2, "--kv-host-speed", "fast"), "--kv-host-speed should be a speed"),
        ((*H100, "--gpus", 2, "--gpus-per-host", 0), "--gpus-per-host should be from 1"),
        ((*H100, "--gpus", 2, "--kv-host-cache", "1MB"), "should hold at least one page, of 2.1 MB"),
        ((*H100, "--gpus", 2, "--kv-bits", 4), "--kv-bits should be 8 or 16"),
        ((*H100, "--gpus", 2, "--weights", "nvpf4"), "did you mean nvfp4"),
        ((*H100, "--layout", "2P"), "--layout should be written as in the table"),
        ((*H100, "--layout", "0 colocated"), "a pool should have from 1 to 4,096 workers"),
        ((*H100, "--layout", "2 colocated TP0"), "TP should have from 1 to 64 devices"),
        ((*H100, "--layout", "2 colocated, auto"), "can have paced or step N"),
        ((*H100, "--layout", "2 colocated, step 1"), "a step should have from 8"),
        ((*H100, "--layout", "2 colocated TP3", "--trace", "absent.csv"), "h100 TP3, which .* try TP1, TP2, TP4, TP8"),
        ((*H100, "--layout", "2 colocated h200"), "should name its devices from among h100"),
        ((*H100, "--gpu", "l4", "--layout", "2 colocated"), "should name its devices from among h100, l4"),
        ((*H100, "--layout", "1P TP1 + 1D TP2", "--link", "1GB/s"), "cannot pass KV to each other"),
        (("--model", "llama-3.1-8b", "--layout", "1P h100 + 1D a100", "--kv-bits", 8), "layout differs"),
        ((*H100, "--layout", "3P + 2D", "--gpus", 4), "takes 5 devices, which is over the budget"),
        ((*H100, "--layout", "2 colocated", "--tensor-parallel", 2), "--tensor-parallel cannot go with --layout"),
        ((*H100, "--budget", 5), "it needs --price"),
        ((*H100, "--gpu", "l4", "--gpus", 2, "--price", 2), "h100 has no price"),
        (("--model", "llama-3.1-8", "--gpu", "h100"), "did you mean llama-3.1-8b"),
        (("--model", "llama-3.1-8b", "--gpu", "h1000"), "did you mean h100"),
        (("--model", "llama-3.1-70b", "--gpu", "h100", "--gpus", 1), "too small for one worker"),
        (("--model", "llama-3.1-70b", "--gpu", "l4", "--tensor-parallel", 2), "141 GB of weights"),
        (("--profile", "newer.json", "--gpus", 2), "not a profile of version 1 or 2: its version is 3"),
    ],
)
def test_a_bad_question_is_refused_with_its_cause(plan, tmp_path, flags, message):
    (tmp_path / "newer.json").write_text('{"version": 3, "prefill": []}')
    with pytest.raises(SetupError, match=message):
        plan(*flags)


def test_the_command_runs_where_torch_and_ray_cannot_be_imported(tmp_path):
    for name in ("torch", "ray"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('imported')")  # the working folder comes first
    flags = ["--gpus", "1", "--input", "999999", "--json"]
    done = subprocess.run([sys.executable, "-m", "kvbaton", "plan", *H100, *flags], cwd=tmp_path, capture_output=True)
    assert json.loads(done.stdout)["layouts"][0]["bottleneck"] == "context", done.stderr
