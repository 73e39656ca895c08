"""Jobs that vLLM does not know of yet: they hold pages, and wait for their KV."""

from concurrent.futures import Future
from dataclasses import dataclass
from itertools import chain, filterfalse

from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request, RequestStatus

from kvbaton_core.engine.pages import may_reserve
from kvbaton_core.engine.vllm.background import is_background
from kvbaton_core.engine.vllm.holds import lead_id
from kvbaton_core.engine.vllm.requests import RequestMaker
from kvbaton_core.jobs import Job
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageTable


@dataclass(slots=True)
class _Reservation:
    job: Job
    dummy: Request
    """Owns the pages for now. vLLM files them by request id, so the real request inherits them by taking this id."""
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
        self._copies: dict[str, list[Future[object]]] = {}  # by job, until a pass that came after them has ended

    def __len__(self) -> int:
        return len(self._held)

    def expect_kv(self) -> bool:
        """Returns whether a stream is on its way here that background work must not hold up."""
        return not all(is_background(held.dummy) for held in self._held.values())

    def pages(self) -> dict[str, int]:
        return {job_id: self._pages_for(held.job) for job_id, held in self._held.items()}

    def reserve(self, job: Job) -> int | None:
        others = sum(self.pages().values())
        first = next(filterfalse(is_background, self._scheduler.waiting), None)
        short_of_pages = first is not None and first.status == RequestStatus.PREEMPTED
        if short_of_pages or not may_reserve(self._pages_for(job), others, self._page_count):
            return None
        # Any token will do in place of the first: only the blocks before it are looked up or cached.
        dummy = self._maker.make(lead_id(job.id), job, 0, [0], job.sampling.max_tokens)
        while (cached := self._connector.reserve(dummy, len(self._scheduler.running) + len(job.choices) - 1)) is None:
            if is_background(dummy) or not self._scheduler.background.make_room():
                return None
        self._held[job.id] = _Reservation(job, dummy, cached)
        return int(cached)

    def page_table(self, job_id: str) -> PageTable | None:
        if (held := self._held.get(job_id)) is None:
            return None
        return PageTable(job_id, self._connector.pages_of(held.dummy), held.received)

    def commit(self, job_id: str, end: int) -> None:
        held = self._held.get(job_id)
        if held and end > held.received:
            held.received = end
            self._cache.cache_blocks(held.dummy, end)

    def resume(self, job_id: str, first_tokens: dict[int, int]) -> tuple[Job, dict[int, Request]] | None:
        """Turns the reservation into a request for each choice, with as much of the prompt computed as has arrived."""
        held = self._held.pop(job_id, None)
        if held is None:
            return None
        job, requests = held.job, dict[int, Request]()
        for choice, token in first_tokens.items():
            request_id = f"{job_id}/{choice}" if requests else held.dummy.request_id
            requests[choice] = self._maker.make(request_id, job, choice, [token], job.sampling.max_tokens)
        lead, *followers = requests.values()
        is_whole = held.received == len(job.prompt)
        # A window or a state was reserved for the prompt's end, so after a failed pull vLLM finds its own cache hit.
        lead.num_computed_tokens = held.received if is_whole or not self._format.direct else 0
        if lead.num_computed_tokens == 0:  # vLLM expects a request that has computed nothing to hold nothing
            self._cache.free(lead)
        if is_whole:
            for follower in followers:
                self._fork(job_id, lead, follower)
        return job, requests

    def cancel(self, job_id: str) -> None:
        """Frees a reservation, or makes it safe to free the pages of a job that has only just been redeemed."""
        if held := self._held.pop(job_id, None):
            self._cache.free(held.dummy)
        if job_id in self._copies:  # its pages could go to a transfer, and then be overwritten by the late copy
            self._core.collective_rpc("kvbaton_wait_for_device")
            self.check_copies(job_id)

    def check_copies(self, job_id: str) -> None:
        """Raises if a copy for one of the job's choices failed. Call it before reporting any of the job's tokens."""
        for copy in self._copies.pop(job_id, ()):
            copy.result()

    def _fork(self, job_id: str, lead: Request, follower: Request) -> None:
        """Gives another choice the prompt's KV: full pages from the cache, and copies of the rest if pages are free."""
        cached = self._connector.reserve(follower, spare_pages=0)
        if cached is not None:
            sources, targets = (
                [block.block_id for block in chain(*self._connector.blocks_of(each, cached, lead.num_computed_tokens))]
                for each in (lead.request_id, follower.request_id)
            )
            # Ranks take calls in order, so the copy comes before the next pass with no need to wait for it here.
            copy = self._core.model_executor.collective_rpc(
                "kvbaton_copy_pages", args=(sources, targets), non_block=True
            )
            self._copies.setdefault(job_id, []).append(copy)
            follower.num_computed_tokens = lead.num_computed_tokens

    def _pages_for(self, job: Job) -> int:
        pages: int = self._connector.layout.pages_to_reserve(len(job.prompt) + 1)
        return pages
