"""What is kept of a request once it has ended. It holds no text and no token."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from pydantic import TypeAdapter

from kvbaton_core.jobs import Priority
from kvbaton_core.results import Timings
from kvbaton_core.settings import Task
from router.scheduling.interface import Shortage

Outcome = Literal["ok", "cancelled", "refused", "failed"]

PHASES = ("queue", "prefill", "transfer", "decode")
PREFIX_TOKENS = 64
PREFIX_DIGITS = 8
MOST_PREFIXES = 512
# Further into a prompt, names are fewer. So many reach past half a million tokens.
_LONG_PREFIX_TOKENS, _MOST_LONG_PREFIXES = 1024, 512
_LONG_STRIDE = _LONG_PREFIX_TOKENS // PREFIX_TOKENS
_PREFIX_ENDS = (
    *(PREFIX_TOKENS * number for number in range(1, MOST_PREFIXES + 1)),
    *(PREFIX_TOKENS * MOST_PREFIXES + _LONG_PREFIX_TOKENS * number for number in range(1, _MOST_LONG_PREFIXES + 1)),
)


@dataclass(frozen=True, slots=True)
class Record:
    """docs/observability.md explains each field."""

    id: str
    arrived_at: float
    router: str
    outcome: Outcome
    error: str
    choices: int
    total_ms: float
    admission_ms: float
    waited_for: Shortage
    timings: Timings
    prefixes: str
    version: int = 1
    server_id: str = ""
    """The router's own id for a request whose client chose `id`."""
    later_prefixes: str = ""
    priority: Priority = Priority.NORMAL
    model: str = ""
    """The name that the model is listed under. A record of an earlier release has none."""
    adapter: str = ""
    task: Task = "generate"

    @property
    def unique_id(self) -> str:
        """The id that workers know the request by. Unlike `id`, no other request has it."""
        return self.server_id or self.id

    @property
    def ended_at(self) -> float:
        return self.arrived_at + self.total_ms / 1000

    @property
    def has_targets(self) -> bool:
        """Whether the latency targets apply to it. Background work is meant to wait."""
        return self.priority is not Priority.BACKGROUND

    @property
    def shows_speed(self) -> bool:
        """Whether its times say how fast the workers are. Those that waited for a load all start at once."""
        return self.has_targets and not self.timings.load_ms

    @property
    def targeted_ms(self) -> float:
        """The time that the `ttft` target applies to. For embeddings it is the wait, as a batch may be of any size."""
        return self.timings.queue_ms if self.task == "embed" else self.timings.ttft_ms

    @property
    def was_answered(self) -> bool:
        """Whether it got a token, or its vectors."""
        return self.outcome == "ok" if self.task == "embed" else self.timings.predicted_n > 0

    @property
    def prompt_tokens(self) -> int:
        return self.timings.cache_n + self.timings.prompt_n

    @property
    def gaps(self) -> float:
        """The number of intervals between the tokens of one choice."""
        return max(0, self.timings.predicted_n / self.choices - 1)

    @property
    def tpot_ms(self) -> float | None:
        return self.timings.predicted_ms / self.gaps if self.gaps else None

    @property
    def phases_ms(self) -> dict[str, float]:
        """The time in each phase, and first in `load` if it waited for its model to load.

        Phases do not overlap, so the transfer is the part that prefill did not hide.
        """
        timings = self.timings
        transfer = min(timings.transfer_ms, timings.predicted_ms) if self.gaps else timings.transfer_ms
        queue, decode = max(0, timings.queue_ms - timings.load_ms), max(0, timings.predicted_ms - transfer)
        phases = dict(zip(PHASES, (queue, timings.prompt_ms, transfer, decode), strict=True))
        return {"load": timings.load_ms} | phases if timings.load_ms else phases

    @property
    def named_prefixes(self) -> list[tuple[str, int]]:
        """Each name in `prefixes` and `later_prefixes`, with the number of tokens that it stands for."""
        digits = self.prefixes + self.later_prefixes
        names = [digits[at : at + PREFIX_DIGITS] for at in range(0, len(digits), PREFIX_DIGITS)]
        return list(zip(names, _PREFIX_ENDS, strict=False))

    @property
    def prefix_names(self) -> list[str]:
        """A name for every `PREFIX_TOKENS` of the prompt, as far as it has names."""
        names = [name for name, _ in self.named_prefixes]
        further = [f"{name}.{part}" for name in names[MOST_PREFIXES:] for part in range(_LONG_STRIDE)]
        return names[:MOST_PREFIXES] + further


_RECORD = TypeAdapter(Record)


def name_prefixes(hashes_by_block_size: Mapping[int, list[bytes]]) -> tuple[str, str]:
    """Returns a record's `prefixes` and `later_prefixes`, from the hashes that placement made."""
    size = min((size for size in hashes_by_block_size if PREFIX_TOKENS % size == 0), default=PREFIX_TOKENS)
    stride = PREFIX_TOKENS // size
    every = hashes_by_block_size[size][stride - 1 :: stride]
    hashes = every[:MOST_PREFIXES] + every[MOST_PREFIXES + _LONG_STRIDE - 1 :: _LONG_STRIDE][:_MOST_LONG_PREFIXES]
    digits = b"".join(each[: PREFIX_DIGITS // 2] for each in hashes).hex()
    return digits[: MOST_PREFIXES * PREFIX_DIGITS], digits[MOST_PREFIXES * PREFIX_DIGITS :]


def pack_record(record: Record) -> bytes:
    return _RECORD.dump_json(record)


def unpack_records(lines: Iterable[bytes | str]) -> list[Record]:
    """Returns the records in order of arrival."""
    return sorted(map(_RECORD.validate_json, lines), key=lambda record: record.arrived_at)
