"""What has been measured so far. It is saved after every run, so that the benchmark can stop anywhere."""

from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from kvbaton.planner.profile import Profile
from kvbaton.reports.files import write_text
from kvbaton_core.errors import SetupError

OURS = ("auto", "colocated", "split")
PEER = "vllm"
SYSTEMS = (*OURS, PEER)
WORKLOADS = ("chat", "documents", "writing", "turns")


class Setup(BaseModel):
    model: str
    cpu: str
    cores: int
    seed: int | None
    vllm_replicas: int
    vllm_compiled: bool
    vllm_dtype: str = "float32"
    instructions: list[str] = []
    smoke: bool = False


class Plan(BaseModel):
    """What the planner says of one system on one workload."""

    step_tokens: int
    paced: bool
    goodput: float
    """Simulated on a thousand requests."""
    busy_seconds: float
    """For each of those: the time for which any request was open."""


class Run(BaseModel):
    rate: float
    strain: float | None
    """None if more requests failed than may miss."""
    began: str
    server: dict[str, Any]
    """The server's description of itself, with its version."""
    figures: dict[str, Any]
    generator: dict[str, float | bool]
    others_cores: float
    """What other programs used meanwhile."""

    @property
    def passed(self) -> bool:
        return self.strain is not None and self.strain <= 1


class Cell(BaseModel):
    plan: Plan
    requests: int
    seed: int
    predicted: float
    """The goodput on just those requests."""
    runs: list[Run] = []


class Gap(BaseModel):
    """The ITL of running streams, in seconds."""

    usual: float
    worst_before: float
    worst: float
    p99: float
    first_token: float
    """The TTFT of the prompt that came."""
    step_tokens: int
    others_cores: float


class Results(BaseModel):
    format_version: Literal[1] = 1
    setup: Setup
    profiles: dict[str, Profile] = {}
    cells: dict[str, dict[str, Cell]] = {}
    """By workload, and then by system."""
    gaps: dict[str, list[Gap]] = {}
    at_peer_rate: dict[str, Run] = {}
    """By workload: `auto` on vLLM's requests, at the highest rate at which vLLM met the targets."""

    @classmethod
    def open(cls, path: Path, setup: Setup, resume: bool, unasked: Collection[str] = ()) -> Self:
        """Resumed results must have the same setup, except that they keep their own for the `unasked` fields."""
        if not (resume and path.exists()):
            return cls(setup=setup)
        try:
            results = cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise SetupError(
                f"cannot resume {path}: it is damaged, or from another version of this benchmark"
            ) from None
        for name, then in results.setup:
            if then != (now := getattr(setup, name)) and name not in unasked and then != []:
                raise SetupError(f"cannot resume {path}: its {name} was {then}, and is now {now}")
        return results

    def forget(self, cells: Sequence[str], systems: Sequence[str]) -> None:
        for name, system in product(cells, systems):
            (self.gaps if name == "gap" else self.cells.get(name, {})).pop(system, None)
            if system in ("auto", PEER):
                self.at_peer_rate.pop(name, None)

    def save(self, path: Path) -> None:
        write_text(path, self.model_dump_json(indent=1))
