"""Reads AIConfigurator's serving runs, each as the workers and the clients that it had."""

import csv
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from kvbaton.planner.hardware.catalog import find_model
from kvbaton.planner.hardware.devices import Device, find_device
from kvbaton.planner.hardware.models import BF16, INT4, NVFP4, PRECISIONS, ModelSpec
from kvbaton.planner.hardware.shard import MeanLengths
from kvbaton.planner.hardware.workers import divides
from kvbaton.planner.layout import Parallelism
from kvbaton_core.errors import SetupError

Row = dict[str, str]
_PRECISIONS = PRECISIONS | {"fp4": NVFP4, "int4_wo": INT4} | dict.fromkeys(("fp16", "float16", "bfloat16"), BF16)


@dataclass(frozen=True, slots=True)
class Pool:
    workers: int
    parallelism: Parallelism


@dataclass(frozen=True, slots=True)
class ServingRun:
    id: str
    engine: str
    model: ModelSpec
    device: Device
    prompt: int
    answer: int
    clients: int
    prefill: Pool | None
    """None if the run is colocated."""
    decode: Pool
    ttft_ms: float | None
    tpot_ms: float | None

    @property
    def family(self) -> str:
        return "split" if self.prefill else self.model.family

    @property
    def architecture(self) -> str:
        """A name that checkpoints of one shape share, such as DeepSeek V3 and R1, which are left out together."""
        return f"{self.model.parameters / 1e9:.0f}B"

    @property
    def lengths(self) -> MeanLengths:
        return MeanLengths(self.prompt, self.prompt / 2, self.prompt + self.answer / 2)


def read_runs(file: Path, configs: Path) -> tuple[list[ServingRun], dict[str, tuple[Row, str]]]:
    """Returns the runs that the planner can express, and by id the other rows, each with the reason."""
    runs, refused = [], {}
    with file.open(newline="", encoding="utf-8-sig") as lines:
        for row in csv.DictReader(lines):
            try:
                runs.append(_run(row, configs))
            except (SetupError, ValueError) as error:
                refused[row["id"]] = row, str(error)
    return runs, refused


def _run(row: Row, configs: Path) -> ServingRun:
    precision = "fp8-block" if row["moe_quant_mode"] == "fp8_block" else row["precision"] or row["gemm_quant_mode"]
    model, is_split = _model(configs, row["model_path"], precision.lower()), row["mode"] == "disagg"
    prefill, decode = (_pool(row, "prefill_"), _pool(row, "decode_")) if is_split else (None, _pool(row, ""))
    if not all(divides(model, pool.parallelism) for pool in (prefill, decode) if pool):
        raise SetupError("its devices cannot share the model's heads or experts evenly")
    batch = _count(row, "decode_batch_size" if is_split else "batch_size")
    return ServingRun(
        id=row["id"],
        engine=row["backend"],
        model=model,
        device=find_device(row["system"]),
        prompt=int(float(row["isl"])),
        answer=int(float(row["osl"])),
        clients=_count(row, "concurrency", default=batch * decode.parallelism.data * decode.workers),
        prefill=prefill,
        decode=decode,
        ttft_ms=float(row["silicon_ttft_ms"] or 0) or None,
        tpot_ms=float(row["silicon_tpot_ms"] or 0) or None,
    )


@cache
def _model(configs: Path, name: str, precision_name: str) -> ModelSpec:
    """Returns the model in a run's precision. KV's is not given, and is taken as 8 bits beside narrow floats."""
    model = replace(find_model(str(configs.absolute() / name.replace("/", "--"))), name=name)
    if not (precision := _PRECISIONS.get(precision_name or model.precision.name)):
        raise SetupError(f"its precision, {precision_name}, is unknown")
    is_as_wide = round(2 * precision.bytes) == round(2 * model.precision.bytes)
    precision = model.precision if is_as_wide else precision  # of two with as many bits, the config's is more exact
    return replace(model, precision=precision, kv_bits=16 if precision.arithmetic == "bf16" else 8)


def _pool(row: Row, prefix: str) -> Pool:
    tensor, data, pipeline, sliced, expert = (
        _count(row, f"{prefix}{name}_size") for name in ("tp", "attention_dp", "pp", "moe_tp", "moe_ep")
    )
    if pipeline > 1:
        raise SetupError("the planner has no pipeline parallelism")
    # Some rows multiply two sizes that count the same devices. One run stands in the file both as DP8 EP8 and as DP64
    # with experts of TP8 EP8, with the same measurements.
    if 1 < sliced == expert and tensor * data == expert**2:
        tensor, data = min(tensor, expert), min(data, expert)
    elif 1 < tensor == data and expert == tensor**2:
        data, expert = 1, tensor
    return Pool(_count(row, f"{prefix}num_workers"), Parallelism(tensor, data, expert))


def _count(row: Row, column: str, default: int = 1) -> int:
    return int(float(row.get(column) or 0)) or default
