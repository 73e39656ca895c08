"""Jobs that vLLM does not know of yet: they hold pages, and wait for their KV."""

from dataclasses import dataclass

from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from kvbaton_core.engine.pages import may_reserve, pages_for
from kvbaton_core.engine.vllm.requests import RequestMaker
from kvbaton_core.jobs import Job
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageTable


@dataclass(slots=True)
class _Reservation:
    job: Job
    stand_in: Request
    """vLLM files pages under a request's id, so the real request inherits them by taking this one's."""
    received: int


class Reservations:
    def __init__(self, core: EngineCore, maker: RequestMaker, kv_format: KvFormat, page_count: int) -> None:
        self._core = core
        self._scheduler = core.scheduler
        self._cache = core.scheduler.kv_cache_manager
        self._connector = core.scheduler.connector
        self._maker = maker
        self._format = kv_format
        self._page_count = page_count
        self._held: dict[str, _Reservation] = {}

    def __len__(self) -> int:
        return len(self._held)

    def reserve(self, job: Job) -> int | None:
        others = sum(self._pages_for(len(other.job.prompt) + 1) for other in self._held.values())
        queue = self._scheduler.waiting
        short_of_pages = bool(queue) and queue.peek_request().status == RequestStatus.PREEMPTED
        if short_of_pages or not may_reserve(self._pages_for(len(job.prompt) + 1), others, self._page_count):
            return None
        # Any token will do in place of the first: only the blocks before it are looked up or cached.
        stand_in = self._maker.make(f"{job.id}/lead", job, 0, [0], job.sampling.max_tokens)
        cached: int | None = self._connector.reserve(stand_in, len(self._scheduler.running) + len(job.choices) - 1)
        if cached is not None:
            self._held[job.id] = _Reservation(job, stand_in, cached)
        return cached

    def page_table(self, job_id: str) -> PageTable | None:
        held = self._held.get(job_id)
        return PageTable(job_id, self._connector.pages_of(held.stand_in), held.received) if held else None

    def commit(self, job_id: str, end: int) -> None:
        held = self._held.get(job_id)
        if held and end > held.received:
            held.received = end
            self._cache.cache_blocks(held.stand_in, end)

    def redeem(self, job_id: str, first_tokens: dict[int, int]) -> tuple[Job, dict[int, Request]] | None:
        """Turns the reservation into a request for each choice, with as much of the prompt computed as has arrived."""
        held = self._held.pop(job_id, None)
        if held is None:
            return None
        job, requests = held.job, dict[int, Request]()
        for choice, token in first_tokens.items():
            request_id = f"{job_id}/{choice}" if requests else held.stand_in.request_id
            requests[choice] = self._maker.make(request_id, job, choice, [token], job.sampling.max_tokens)
        lead, *followers = requests.values()
        lead.num_computed_tokens = held.received
        if held.received == 0:  # vLLM expects a request that has computed nothing to hold nothing
            self._cache.free(lead)
        if held.received == len(job.prompt):
            for follower in followers:
                self._fork(lead, follower)
        return job, requests

    def cancel(self, job_id: str) -> None:
        if held := self._held.pop(job_id, None):
            self._cache.free(held.stand_in)

    def _fork(self, lead: Request, follower: Request) -> None:
        """The follower finds the prompt's full pages in the cache, and gets copies of the rest if there is room."""
        cached = self._connector.reserve(follower, spare_pages=0)
        if cached is not None:
            rest = slice(self._pages_for(cached), self._pages_for(lead.num_computed_tokens))
            pages = tuple(self._connector.pages_of(request)[rest] for request in (lead, follower))
            # Ranks take calls in order, so the copy comes before the next pass with no need to wait for it here.
            self._core.model_executor.collective_rpc("kvbaton_copy_pages", args=pages, non_block=True)
            follower.num_computed_tokens = lead.num_computed_tokens

    def _pages_for(self, tokens: int) -> int:
        return pages_for(tokens, self._format.block_size)
