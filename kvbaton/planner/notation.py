"""How a layout is written in a report, and read back from `--layout`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

from kvbaton.planner.layout import Layout, Parallelism, WorkerKind
from kvbaton.planner.tuning import describe_steps
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import MOST_WORKERS, Settings

_POOL = re.compile(r"(\d{1,9}) ?(p|d|colocated)\b(.*)")
_SIZE = re.compile(r"\b(tp|dp|ep)(\d{1,9})\b")
_MOST_RANKS, _LEAST_STEP, _MOST_STEP = 64, 8, 2**20
_FORMS = "'8 colocated h100 TP2, step 512' or '2P TP4 + 1D TP8 EP8, auto'"


def describe(layout: Layout) -> str:
    """Returns the layout in the form that `NamedLayout` reads. What both pools share is written once, at the end."""
    prefill, decode = layout.prefill_kind, layout.decode_kind
    is_auto, differs = layout.placement == "auto", prefill.parallelism != decode.parallelism
    if layout.is_split:
        words = [f"{layout.prefill}P", prefill.name * (prefill.name != decode.name)]
        words += [(str(prefill.parallelism) or "TP1") * differs, f"+ {layout.decode}D"]
    else:
        words = [f"{layout.decode} colocated"]
    words += [decode.name, str(decode.parallelism) or "TP1" * differs]
    has_own_step = not layout.is_split or prefill.step_tokens != decode.step_tokens
    options = ["auto" * is_auto, "paced" * (bool(decode.gap_growth) and not is_auto)]
    options += [f"step {prefill.step_tokens}" * has_own_step]
    return ", ".join(filter(None, [" ".join(filter(None, words)), *options]))


def in_words(layout: Layout) -> str:
    def workers(count: int, role: str, kind: WorkerKind) -> str:
        spread = f", {kind.parallelism}" if kind.parallelism != Parallelism(kind.devices) else ""
        return (
            f"{count:,} {role} worker{'s' * (count > 1)} ({kind.devices} x {kind.name}{' each' * (count > 1)}{spread})"
        )

    if not layout.is_split:
        return f"{workers(layout.decode, 'colocated', layout.decode_kind)}, with {describe_steps(layout.decode_kind)}"
    prefill = workers(layout.prefill, "prefill", layout.prefill_kind)
    auto = ", with `auto` placement" * (layout.placement == "auto")
    return f"{prefill} and {workers(layout.decode, 'decode', layout.decode_kind)}{auto}"


class NamedPool(NamedTuple):
    workers: int
    device: str
    """Empty if it is not named."""
    parallelism: Parallelism | None


class NamedLayout(NamedTuple):
    """A layout as a user wrote it, before its kinds of worker are known."""

    text: str
    pools: list[NamedPool]
    """The colocated pool, or the prefill pool and the decode pool."""
    is_auto: bool
    is_paced: bool
    step_tokens: int | None
    """Of the workers that take prompts."""

    @classmethod
    def parse(cls, text: str) -> Self:
        head, *options = (" ".join(part.split()) for part in text.lower().split(","))
        found = [_POOL.fullmatch(part.strip()) for part in head.split("+")]
        if [each and each[2] for each in found] not in (["colocated"], ["p", "d"]):
            raise SetupError(f"--layout should be written as in the table, such as {_FORMS} (got {text[:80]!r})")
        pools = [_read_pool(int(each[1]), each[3]) for each in found if each]
        first, last = pools[0], pools[-1]
        pools[0] = NamedPool(first.workers, first.device or last.device, first.parallelism or last.parallelism)
        step_tokens, switches = None, ("auto", "paced") if pools[1:] else ("paced",)
        for option in options:
            if step := re.fullmatch(r"step (\d{1,9})", option):
                step_tokens = _within(int(step[1]), _LEAST_STEP, _MOST_STEP, "a step", "tokens")
            elif option not in switches:
                raise SetupError(f"this --layout can have {', '.join(switches)} or step N (got {option[:40]!r})")
        return cls(text[:80], pools, "auto" in options, bool({"auto", "paced"} & set(options)), step_tokens)

    def resolve(self, kinds: Sequence[WorkerKind]) -> Layout:
        """Returns the layout, made of these kinds."""
        growth = Settings.model_construct().paced_growth if self.is_paced else 0
        chosen = [replace(self._kind(pool, kinds), gap_growth=growth) for pool in self.pools]
        chosen[0] = replace(chosen[0], step_tokens=self.step_tokens or chosen[0].step_tokens)
        if len(chosen) == 1:
            return Layout.colocated(self.pools[0].workers, chosen[0])
        (prefill, decode), (prefill_kind, decode_kind) = self.pools, chosen
        if mismatch := prefill_kind.kv_format.mismatch(decode_kind.kv_format):
            raise SetupError(f"the pools of --layout {self.text!r} cannot pass KV to each other: {mismatch}")
        return Layout(prefill.workers, decode.workers, prefill_kind, decode_kind, "auto" if self.is_auto else "split")

    def _kind(self, pool: NamedPool, kinds: Sequence[WorkerKind]) -> WorkerKind:
        names = list(dict.fromkeys(kind.name.lower() for kind in kinds))
        if (device := pool.device or names[0]) not in names or (names[1:] and not pool.device):
            raise SetupError(f"--layout {self.text!r} should name its devices from among {', '.join(names)}")
        on_device = [kind for kind in kinds if kind.name.lower() == device]
        wanted = pool.parallelism or Parallelism()
        if kind := next((kind for kind in on_device if kind.parallelism == wanted), None):
            return kind
        others = ", ".join(str(kind.parallelism) or "TP1" for kind in on_device)
        raise SetupError(
            f"--layout {self.text!r} has a worker of {device} {str(wanted) or 'TP1'}, which the model does not fit or "
            f"divide over, or which was not profiled; try {others}"
        )


def _read_pool(workers: int, text: str) -> NamedPool:
    sizes = {name: _within(int(size), 1, _MOST_RANKS, name.upper(), "devices") for name, size in _SIZE.findall(text)}
    parallelism = Parallelism(*(sizes.get(name, 1) for name in ("tp", "dp", "ep"))) if sizes else None
    device = " ".join(_SIZE.sub("", text).split())
    return NamedPool(_within(workers, 1, MOST_WORKERS, "a pool", "workers"), device, parallelism)


def _within(value: int, least: int, most: int, name: str, unit: str) -> int:
    if not least <= value <= most:
        raise SetupError(f"in --layout, {name} should have from {least} to {most:,} {unit} (got {value:,})")
    return value
