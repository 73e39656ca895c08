"""Runs of the benchmarks that need only the simulator, on small files in the formats of their public data."""

import csv
import json
import re

import pytest

from tests.benchmarks.running import run_benchmark, run_smoke, table_rows

pytestmark = pytest.mark.bench
TWO_WORKERS = ("--model", "llama-3.1-8b", "--gpus", 2)


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def goodputs(output):
    return [float(rate) for rate in re.findall(r"([\d.]+) req/s", output)]


def biases(output):
    return [float(percent) / 100 for percent in re.findall(r"bias +([-+][\d.]+)%", output)]


def test_placement_compares_fixed_and_moving_roles_and_then_the_modes():
    rates = goodputs(output := run_smoke("placement", *TWO_WORKERS))
    assert len(rates) == 4
    assert min(rates) > 0
    assert float(re.findall(r"The least is ([\d.]+)x", output)[0]) > 0


def test_placement_compares_modes_on_a_trace_with_prefixes(tmp_path):
    rows = [
        {
            "timestamp": 100 * row,
            "input_length": 4096,
            "output_length": 8,
            "hash_ids": [row % 3, *range(8 * row + 3, 8 * row + 10)],
        }
        for row in range(100)
    ]
    output = run_smoke("placement", *TWO_WORKERS, "--trace", write_lines(tmp_path / "trace.jsonl", rows))
    assert len(goodputs(output)) == 5
    assert min(goodputs(output)) > 0
    assert "split, round-robin" in output


def test_retention_keeps_a_reused_prompt_that_lru_loses_to_one_offs(tmp_path):
    ids = [name for turn in range(32) for name in (0, 0, *range(4 * turn + 1, 4 * turn + 5))]
    rows = [
        {"timestamp": 1000 * row, "input_length": 512, "output_length": 8, "hash_ids": [name]}
        for row, name in enumerate(ids)
    ]
    output = run_benchmark("retention", write_lines(tmp_path / "trace.jsonl", rows), "--seconds", 30)
    sizes, lru, ours = table_rows(output)[:3]
    assert [row[3] for row in (sizes, lru, ours)] == ["4", f"{32 / 192:.1%}", f"{63 / 192:.1%}"]
    assert lru[-1] == ours[-1]
    assert output.count("Synthetic") == 4


def test_splitwise_finds_no_error_in_steps_that_cost_the_same(tmp_path):
    rows = [
        {"hardware": "h100", "tensor_parallel": 8, "prompt_size": prompt, "batch_size": batch, "token_size": 128}
        | {"prompt_time": 80, "token_time": 30}
        for prompt in (128, 512)
        for batch in (1, 2, 4, 8)
    ]
    output = run_benchmark("planner", "splitwise", write_csv(tmp_path / "steps.csv", rows))
    assert output.count("8 points") == 4
    assert biases(output) == [0] * 4


def serving_runs(tmp_path, *changes):
    """Writes runs of two small models, and returns the arguments that name them."""
    sizes = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32, "intermediate_size": 8192}
    configs = {"dense": sizes, "experts": sizes | {"num_local_experts": 8, "num_experts_per_tok": 2}}
    for name, config in (configs | {"new": sizes | {"model_type": "novel"}}).items():
        (tmp_path / f"us--{name}").mkdir(exist_ok=True)
        (tmp_path / f"us--{name}" / "config.json").write_text(json.dumps(config | {"vocab_size": 32000}))
    run = {"backend": "vllm", "model_path": "us/dense", "system": "h200_sxm", "precision": "fp8", "mode": "agg"}
    run |= {
        "gemm_quant_mode": "",
        "moe_quant_mode": "",
        "isl": 1024,
        "osl": 128,
        "concurrency": 16,
        "silicon_ttft_ms": "",
        "silicon_tpot_ms": "",
    }
    run |= dict.fromkeys(
        ("tp_size", "moe_tp_size", "moe_ep_size", "decode_attention_dp_size", "decode_moe_ep_size"), ""
    )
    rows = [run | {"id": f"run{number}"} | change for number, change in enumerate(changes)]
    return write_csv(tmp_path / "runs.csv", rows), "--configs", tmp_path


def test_runs_are_predicted_without_their_measurements_and_as_the_simulator_would(tmp_path):
    experts = {"model_path": "us/experts", "tp_size": 4, "moe_ep_size": 4}
    arguments = serving_runs(
        tmp_path,
        {},
        experts,
        experts | {"tp_size": 16, "moe_tp_size": 4},
        experts | {"mode": "disagg", "decode_attention_dp_size": 4, "decode_moe_ep_size": 4},
        {"model_path": "us/new"},
        {"tp_size": 12},
    )
    output = run_benchmark("planner", "runs", *arguments, "--predictions", tmp_path / "out.json", "--simulate-every", 1)
    times = json.loads((tmp_path / "out.json").read_text())
    assert (times["run4"], times["run5"]) == (None, None)
    assert "the architecture 'novel'" in output
    assert times["run1"] == times["run2"]
    assert all(times[f"run{number}"]["ttft_ms"] > times[f"run{number}"]["tpot_ms"] > 1 for number in range(4))
    assert biases(output) == pytest.approx([0] * 3, abs=0.05)


def test_a_model_that_is_left_out_has_no_say_in_its_own_prediction(tmp_path):
    def held_out_bias(experts_ms):
        experts = {"model_path": "us/experts", "silicon_tpot_ms": experts_ms}
        output = run_benchmark("planner", "fit", *serving_runs(tmp_path, {"silicon_tpot_ms": 5}, experts))
        return biases(output[output.index("TPOT, experts") :])[0]

    assert 1 + held_out_bias(10) == pytest.approx(2 * (1 + held_out_bias(20)), rel=0.01)
    assert held_out_bias(1000) < -0.9


def test_a_recording_of_vllm_is_replayed(tmp_path):
    (tmp_path / "meta.json").write_text(
        json.dumps({"engine_kwargs": {"max_num_batched_tokens": 2048, "max_num_seqs": 8}})
    )
    rows = [
        {"queued_ts": at, "first_token_ts": at + 0.25, "last_token_ts": at + 0.45, "input_toks": 100, "output_toks": 11}
        for at in range(5)
    ]
    write_lines(tmp_path / "requests.jsonl", rows)
    output = run_benchmark("planner", "vllm-run", tmp_path, "rtx4090:165:24:1008")
    assert "TTFT, mean: measured 250.0 ms" in output
    simulated = re.search(r"TPOT, mean: measured 20.0 ms, simulated ([\d.]+) ms", output)[1]
    assert 15 < float(simulated) < 30  # a step reads 15 GB of weights at 1 TB/s


def test_the_simulator_and_a_search_are_timed(tmp_path):
    rows = [{"timestamp_ms": 100 * row, "input_tokens": 1000, "output_tokens": 2} for row in range(50)]
    # Mostly new tokens, since a trace that can be served at hundreds of requests a second gets the longest runs.
    turn = {"input_length": 2048, "output_length": 2}
    turns = [turn | {"timestamp": 100 * n, "hash_ids": [0, *range(3 * n + 1, 3 * n + 4)]} for n in range(50)]
    (mooncake := tmp_path / "turns.jsonl").write_text("\n".join(map(json.dumps, turns)))
    output = run_smoke("planner", "speed", write_csv(tmp_path / "trace.csv", rows), "--mooncake", mooncake)
    assert len(re.findall(r"50 requests at [\d.]+ req/s on .*: [\d.]+ s", output)) == 4
    assert "ten times as many" in output
    assert re.findall(r"(\w+), llama-3.1-8b on 1 x h100: \d+ layouts in \d+ s", output) == ["Azure", "Mooncake"]
    assert output.count("Use 1 colocated worker") == 2


def test_scaling_follows_a_day_with_fewer_device_hours_than_the_peak_needs(tmp_path):
    rows = [{"timestamp_ms": 100 * row, "input_tokens": 6000, "output_tokens": 8} for row in range(200)]
    output = run_smoke("planner", "scaling", write_csv(tmp_path / "trace.csv", rows))
    assert output.count("at the peak") == 3
    assert "at 2.4 to 12 req/s" in output
    fixed, scaled = map(float, re.findall(r"([\d.]+) device-hours", output))
    met, saving = map(float, re.findall(r"([-\d.]+)% (?:of requests|fewer device-hours)", output))
    assert saving == pytest.approx(100 * (1 - scaled / fixed), abs=3)
    assert saving > 0
    assert met > 50
