"""What a diagnosis rests on, and the form of its findings."""

import shlex
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from kvbaton_core.rates import StepRates
from router.insight.caching import LostHits, more_room, slow_tiers
from router.insight.models import has_several_models
from router.insight.record import Record
from router.insight.sharing import Sharing
from router.insight.tallies import Tally

Grade = Literal["ok", "note", "warn", "fail"]
ROLES = ("prefill", "decode")
_NO_CHANGE = ("Reloaded ", "Warning: ", "Will try again", "Ray's head now has")
_OF_ADAPTERS = ("The adapter ", "Reading the adapter ", "Removed the adapter ")


@dataclass(frozen=True, slots=True)
class Finding:
    name: str
    grade: Grade
    """`fail` if the cluster is down or degraded now."""
    title: str
    evidence: list[str]
    advice: str

    def as_past(self) -> "Finding":
        advice = self.advice and f"If it comes back: {self.advice}"
        return replace(self, grade="note", title=f"Earlier: {self.title}", advice=advice)


@dataclass(frozen=True)
class Facts:
    """One model's status, its recent requests in order of arrival, and what is derived from them."""

    status: dict[str, Any]
    records: Sequence[Record]
    tallies: Sequence[Tally]
    own_only: bool
    """Whether other tenants' requests are left out."""

    @property
    def ttft_target_ms(self) -> float:
        return float(self.status["targets"]["ttft_seconds"]) * 1000

    @property
    def tpot_target_ms(self) -> float:
        return float(self.status["targets"]["tpot_seconds"]) * 1000

    @property
    def embeds(self) -> bool:
        return self.status.get("task") == "embed"

    @property
    def model_flag(self) -> str:
        """What a command in the advice needs at its end, to act on this model."""
        return f" --model {shlex.quote(self.status['model'])}" if has_several_models(self.status) else ""

    @property
    def watch_command(self) -> str:
        return f"`kvbaton status --watch{self.model_flag}`"

    @cached_property
    def workers(self) -> dict[str, dict[str, Any]]:
        return {worker["id"]: worker for worker in self.status["workers"]}

    @cached_property
    def ready(self) -> Counter[str]:
        """The workers that take requests, by role."""
        return Counter(worker["role"] for worker in self.workers.values() if worker.get("state") == "ready")

    @cached_property
    def refusals(self) -> Counter[str]:
        """The refusals that left no record, by kind."""
        return sum((Counter(tally.refusals) for tally in self.tallies), Counter())

    @cached_property
    def overdue(self) -> list[Tally]:
        """The latest tally of each living router that has overdue requests."""
        latest = {tally.router: tally for tally in self.tallies if tally.router in self.routers}
        return [tally for tally in latest.values() if tally.overdue]

    @cached_property
    def routers(self) -> dict[str, dict[str, Any]]:
        return {router["id"]: router for router in self.status.get("routers", ())}

    @cached_property
    def last_change(self) -> dict[str, str] | None:
        """The supervisor's latest event that is about its processes."""
        events = reversed(self.status.get("events", ()))
        own = f"{self.status.get('model')}: "  # with several models, an event of one begins so
        changes = (each for each in events if not each["text"].removeprefix(own).startswith(_NO_CHANGE + _OF_ADAPTERS))
        return next(changes, None)

    @cached_property
    def sharing(self) -> Sharing:
        return Sharing(self.records, self.workers, self.own_only)

    @cached_property
    def lost(self) -> LostHits:
        return LostHits.among(self.records)

    @cached_property
    def lost_share(self) -> float:
        """The share of the computed prompt tokens that a cache could have supplied."""
        computed = sum(record.timings.prompt_n for record in self.records if record.unique_id in self.lost.tokens)
        return sum(self.lost.tokens.values()) / max(1, computed)

    @property
    def lost_prompt_share(self) -> float:
        """The same, of all prompt tokens."""
        tokens = sum(record.prompt_tokens for record in self.records if record.unique_id in self.lost.tokens)
        return sum(self.lost.tokens.values()) / max(1, tokens)

    @cached_property
    def slow_tiers(self) -> dict[str, str]:
        return slow_tiers(self.status, self.records)

    @cached_property
    def more_room(self) -> str:
        return more_room(self.status, self.lost, self.slow_tiers)

    @property
    def failing_tiers(self) -> list[dict[str, Any]]:
        return [tier for tier in self.status.get("tiers", ()) if tier["problem"]]

    def rates(self, worker_id: str) -> StepRates:
        return StepRates(**self.workers[worker_id]["step_cost"])

    def worker_total(self, counter: str) -> int:
        return sum(worker.get(counter) or 0 for worker in self.workers.values())

    @property
    def scaling(self) -> dict[str, Any] | None:
        """The status of scaling, if it is on."""
        return scaling if (scaling := self.status.get("scaling")) and scaling["on"] else None

    def scale_command(self, role: str) -> str:
        """Returns the command that adds a worker for one phase, or under scaling what else it takes.

        Where one pool does both phases it grows, since the first worker of the other would get all of that phase.
        """
        if scaling := self.scaling:
            if scaling["without_room"]:
                return f"scaling wants one, and needs a host with room ({scaling['no_room']})"
            if scaling["loading"]:
                return "scaling is starting one, and a higher min_workers would have it ready in time"
            if self.ready.total() >= scaling["max_workers"]:
                return f"raise max_workers, which holds scaling at {scaling['max_workers']}"
            return f"scaling does so if the load lasts, and for bursts raise min_workers to {self.ready.total() + 1}"
        if self.status["roles_move"]:
            return f"`kvbaton scale --workers {self.ready.total() + 1}{self.model_flag}`"
        pool = role if self.ready[role] else next(iter(self.ready), role)
        return f"`kvbaton scale --{pool} {self.ready[pool] + 1}{self.model_flag}`"


def duration(milliseconds: float) -> str:
    if milliseconds >= 1000:
        return f"{milliseconds / 1000:,.1f} s"
    return f"{milliseconds:.0f} ms" if milliseconds >= 10 else f"{milliseconds:.1f} ms"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
