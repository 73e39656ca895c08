"""The file in which `kvbaton profile` keeps its measurements, and the worker that they describe."""

from dataclasses import replace
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, PositiveFloat, PositiveInt, ValidationError

from kvbaton.planner.cost import LinkCost, Timing, attention_pairs, fit_link, fit_steps
from kvbaton.planner.layout import WorkerKind
from kvbaton.planner.link import assume_link
from kvbaton_core.checkpoint import read_json
from kvbaton_core.errors import SetupError, describe
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.settings import MOST_DRAFT_TOKENS, Speedups

VERSION = 2
"""Version 1 lacks the three settings that speed up decoding."""


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Prefill(_Strict):
    tokens: int = Field(gt=0, le=2**24)
    ms: PositiveFloat


class Decode(_Strict):
    streams: PositiveInt
    context_tokens: PositiveFloat
    """The mean context of each stream."""
    ms: PositiveFloat


class Transfer(_Strict):
    tokens: PositiveInt
    bytes: PositiveInt
    ms: PositiveFloat


class Profile(_Strict):
    """A worker's raw timings. They are stored unfitted, so that a later version can fit them better."""

    version: Literal[1, 2] = 2
    model: str
    device: str
    kv_format: KvFormat
    kv_tokens: int = Field(gt=0, le=2**31)
    context_tokens: PositiveInt
    step_tokens: PositiveInt
    request_ms: NonNegativeFloat
    crowding: tuple[NonNegativeFloat, NonNegativeFloat]
    prefill: list[Prefill] = Field(min_length=1)
    decode: list[Decode] = Field(min_length=1)
    transfer: list[Transfer]
    """Empty if the cluster had no two workers that could pair."""
    draft_tokens: int = Field(default=0, ge=0, le=MOST_DRAFT_TOKENS)
    """The cluster's setting. The steps were timed without drafts, whose gain depends on the traffic."""
    weight_bits: Literal[8] | None = None
    kv_bits: Literal[16] | None = None

    @classmethod
    def load(cls, path: Path) -> Self:
        path = path / "profile.json" if path.is_dir() else path
        content = read_json(path)
        if content.get("version") not in (1, VERSION) or "prefill" not in content:
            found = f"its version is {content.get('version')!r:.20}" if "prefill" in content else "it is another file"
            raise SetupError(f"{path} is not a profile of version 1 or {VERSION}: {found}; `kvbaton profile` makes one")
        try:
            profile = cls.model_validate(content)
        except ValidationError as error:
            raise SetupError(f"{path} is damaged: {describe(error)}") from None
        if not 0 < profile.kv_format.block_size <= profile.kv_tokens or profile.kv_format.ranks < 1:
            raise SetupError(f"{path} is damaged: its kv_format has no usable block_size or ranks")
        return profile

    def worker_kind(self, link: LinkCost | None = None) -> WorkerKind:
        """Fits a worker kind to the timings. `link` is each device's, and replaces the one that was measured."""
        prefills = [Timing(self._steps(point.tokens), point.ms / 1000) for point in self.prefill]
        decodes = [
            Timing(((each.streams, each.streams * each.context_tokens),), each.ms / 1000) for each in self.decode
        ]
        kv_format = replace(self.kv_format, engine=self.kv_format.engine.partition(" ")[0])  # less vLLM's version
        if link:
            link, kv_format = assume_link(link, kv_format)
        elif self.transfer:
            link = fit_link([(point.bytes, point.ms / 1000) for point in self.transfer])
        else:
            link, kv_format = LinkCost(1e30), replace(kv_format, immovable="the profile has no transfer times")
        return WorkerKind(
            device=self.device,
            cost=fit_steps(prefills, decodes),
            link=link,
            kv_format=replace(kv_format, page_bytes=max(1, kv_format.page_bytes)),
            kv_tokens=self.kv_tokens,
            max_context=self.context_tokens,
            step_tokens=self.step_tokens,
            request_seconds=self.request_ms / 1000,
            crowding=self.crowding,
            speedups=Speedups(self.draft_tokens, self.weight_bits, self.kv_bits),
        )

    def _steps(self, tokens: int) -> tuple[tuple[float, float], ...]:
        sizes = [(start, min(self.step_tokens, tokens - start)) for start in range(0, tokens, self.step_tokens)]
        return tuple((size, attention_pairs(start, size)) for start, size in sizes)
