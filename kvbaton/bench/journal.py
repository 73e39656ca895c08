"""A sweep's record on disk, from which it can resume."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from kvbaton.reports.files import write_text
from kvbaton.reports.shared import duration
from kvbaton.workloads.workload import Targets
from kvbaton_core.checkpoint import read_json
from kvbaton_core.errors import SetupError

VERSION = 1
_NAME = "sweep-journal.json"


def stored_targets(targets: Targets) -> str:
    """Returns the targets as a journal holds them. `--resume` compares this text, so its wording is fixed."""
    limits = f"a first token in {duration(targets.ttft)} and {duration(targets.tpot)} per token"
    return f"{limits}, for {100 * targets.attainment:g}% of requests"


@dataclass(slots=True)
class SweepJournal:
    experiment: dict[str, Any]
    """Whatever would make two halves of a sweep unfit to compare, if it differed."""
    pools: dict[str, int]
    roles_move: bool = False
    scales: bool = field(default=False, kw_only=True)
    """These three are as they were before the sweep."""
    profile: dict[str, Any] | None = None
    runs: list[dict[str, Any]] = field(default_factory=list)
    finished: bool = False
    version: int = VERSION

    @classmethod
    def open(cls, folder: Path, experiment: dict[str, Any], status: dict[str, Any], resume: bool) -> Self:
        path, experiment = folder / _NAME, json.loads(json.dumps(experiment))
        scales = bool(status.get("scaling") and status["scaling"]["on"])
        fresh = cls(experiment, status["pools"], status.get("roles_move", False), scales=scales)
        if not path.exists():
            if resume:
                raise SetupError(f"there is no sweep to resume in {folder}")
            return fresh
        content = read_json(path)
        if content.get("version") != VERSION or content.keys() | {"roles_move", "scales"} != asdict(fresh).keys():
            raise SetupError(f"{path} is not a sweep's journal of version {VERSION}; choose another --out")
        journal = cls(**content)
        if not resume:
            if journal.runs and not journal.finished:
                raise SetupError(f"{folder} holds an unfinished sweep; add --resume, or choose another --out")
            return fresh
        for name, now in experiment.items():
            if (then := journal.experiment.get(name)) != now:
                raise SetupError(f"the sweep cannot resume: its {name} was {then}, and is now {now}")
        return journal

    def save(self, folder: Path) -> None:
        write_text(folder / _NAME, json.dumps(asdict(self)))
