"""The interface between a worker's services and its engine, which runs the model."""

from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from kvbaton_core.jobs import Job, JobEvent, Refused
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import KvMemory, PageTable
from kvbaton_core.rates import Pace

if TYPE_CHECKING:  # `make gpu-check` has only torch and NumPy
    from kvbaton_core.adapters import Adapter

Report = Callable[[list[JobEvent]], None]


@dataclass(slots=True)
class EngineStats:
    active_requests: int = 0
    kv_pages_held: int = 0
    """Pages of requests, reservations and leases. Cache that can be evicted does not count."""
    kv_pages_cached: int = 0
    steps: int = 0
    prompt_tokens_computed: int = 0
    tokens_generated: int = 0
    tokens_recomputed: int = 0
    preemptions: int = 0
    work: tuple[int, int, int, int] = field(default=(0, 0, 0, 0), compare=False)
    """The totals that step time depends on: prefill tokens, their attention pairs, decode tokens, and their context."""

    def count_work(self, start: int, end: int, prompt_length: int, furthest: int) -> int:
        """Counts a pass over a token range. Returns how many tokens it recomputed: those below `furthest`."""
        again = max(0, min(end, furthest) - start)
        self.tokens_recomputed += again
        self.prompt_tokens_computed += max(0, min(end, prompt_length) - start)
        tokens, pairs, streams, context = self.work
        if start >= prompt_length and not again:
            self.work = tokens, pairs, streams + end - start, context + end
        else:
            self.work = tokens + end - start, pairs + (end - start) * (start + end + 1) // 2, streams, context
        return again


def adapter_refusal(job: Job) -> Refused:
    """Returns the refusal of a job whose adapter is not loaded. Another worker may have it."""
    return Refused(job.id, "the worker does not have the request's adapter")


class Engine(Protocol):
    """Runs jobs on a model. It is not thread-safe: `EngineLoop` makes every call from its one thread.

    A job enters in one of three ways: `add` runs prefill and decode, `prefill` runs only the prompt, and
    `reserve`, `commit` and `resume` take it over for decode. A job with a grammar starts to run at the first step
    after its grammar is compiled. One that asks for `prompt_logprobs` gets them from `add` or `prefill`, which then
    compute the whole prompt, cached or not. `reserve` ignores that option.

    A job whose adapter is not in `adapters` never runs: after `add` or `prefill` the next step reports `Refused`, and
    `reserve` returns None.
    """

    kv_format: KvFormat
    kv_memory: KvMemory
    """Moves the bytes of the pages that `page_table` names. It is for the event loop, and not for this thread."""
    page_count: int
    context: int
    """The most tokens in a prompt and its answer: the model's limit, or what the pages hold."""
    step_tokens: int
    """The most prompt tokens in one step."""
    pace: Pace
    """Shrinks prefill chunks below `step_tokens` while streams are decoding. The engine only reads it."""

    adapter_slots: int
    """The most adapters that one step can have, or 0 for no limit."""

    @property
    def warm_adapters(self) -> tuple[str, ...]:
        """The hashes of the adapters in those slots now, sorted. Any thread may read it."""

    @property
    def adapters(self) -> Container[str]:
        """The hashes of the adapters that a new job may name. Any thread may read it."""

    @property
    def passes_in_flight(self) -> int:
        """The passes that have been launched, and that a later step will collect."""

    def why_not(self, job: Job) -> str | None:
        """Returns why this engine cannot honour the job's sampling options, or None. Any thread may call this one."""

    def read_adapter(self, adapter: "Adapter") -> Any:
        """Does the slow part of adding an adapter, on any other thread, and returns the weights for `add_adapter`.

        It changes nothing in the engine. Raises `SetupError` if the engine cannot run the adapter.
        """

    def add_adapter(self, adapter: "Adapter", weights: Any) -> None:
        """Lets jobs name the adapter's hash. Adding it twice is harmless, and a `SetupError` leaves it out."""

    def remove_adapter(self, adapter_hash: str) -> None:
        """Refuses new jobs that name the adapter, and frees it once its jobs have ended. An unknown hash is ignored."""

    def add(self, job: Job) -> None: ...

    def prefill(self, job: Job) -> None:
        """Computes the prompt and each choice's first token, then holds the prompt's pages until `abort`."""

    def page_table(self, job_id: str) -> PageTable | None:
        """Returns the pages of a `prefill` job or of a reservation, if it has any."""

    def cached_pages(self, hashes: Iterable[bytes]) -> list[int]:
        """Returns the pages of as many of these blocks in a row as are cached. A pass in flight may be writing them."""

    def reserve(self, job: Job) -> int | None:
        """Reserves pages for the prompt. Returns how many tokens are cached already, or None if too few are free."""

    def reservations(self) -> dict[str, int]:
        """Returns how many pages each reservation counts for against their cap, by job."""

    def commit(self, job_id: str, end: int) -> None:
        """Notes that a reservation's pages have the KV up to `end`, and caches them. An unknown id is ignored."""

    def resume(self, job_id: str, first_tokens: dict[int, int]) -> None:
        """Starts decoding these choices from their first tokens. Whatever KV has not been committed is recomputed."""

    def abort(self, job_id: str, choice: int | None = None) -> None:
        """Ends one choice or the whole job, and frees its pages. An unknown id is ignored."""

    def step(self, report: Report) -> bool:
        """Launches a forward pass, collects one, or both.

        It calls `report` after any launch, with no events if there are none, since the loop then reads `stats`.
        Returns False if nothing can run until one of the other methods is called.
        """

    def touch_pages(self) -> bool:
        """Writes to a page that later jobs will use, if there is no job now. Returns whether to call again.

        The system finds memory for a page at its first write, which in a virtual machine can take as long as a step.
        """

    def take_cache_changes(self) -> dict[bytes, bool]:
        """Returns the block hashes that were stored (True) or evicted (False) since the last call."""

    def stats(self) -> EngineStats: ...

    def reset_stats(self) -> None: ...

    def close(self) -> None: ...
