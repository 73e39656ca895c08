"""vLLM's NIXL connector, pulling into kvbaton's reservations and out of its leases.

vLLM's ranks do the handshake, work out which of the peer's ranks has which heads, and read. Its way of scheduling a
pull is left out, since that queues the request first, frees pages by a timer, and computes the last prompt token again.
"""

import itertools
import queue
import socket
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.connector import NixlBaseConnector
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_scheduler import NixlPullConnectorScheduler

from kvbaton_core.engine.vllm.holds import Blocks, PageHolds, lead_id, page_ids
from kvbaton_core.engine.vllm.nixl_rank import PROBE_PREFIX, NixlRank, RankReport, RankReports
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.direct import Pulled
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.stubs.worker_pb2 import PageTicket

_PROBE_SHARE = 4  # a probe takes at most a quarter of the free pages


@dataclass(slots=True)
class _Pull:
    id: str
    ticket: PageTicket
    take_pages: Callable[[], tuple[Blocks, list[list[int]]]]
    """Holds the pages to fill, and returns them with the peer's. It runs on the engine's thread."""
    result: Future[Pulled] = field(default_factory=Future)
    blocks: Blocks = field(default_factory=list)
    reports: list[RankReport] = field(default_factory=list)


class KvbatonNixlConnector(PageHolds, NixlBaseConnector):
    """Pulls KV from device to device. In vLLM's scheduler, it is the `Puller` of a `DirectMemory`."""

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            self.connector_scheduler = NixlPullConnectorScheduler(vllm_config, self.engine_id, kv_cache_config)
        else:
            self.connector_worker = NixlRank(vllm_config, self.engine_id, kv_cache_config)
        self.layers: dict[str, Any] = {}
        self._ranks: int = vllm_config.parallel_config.tensor_parallel_size
        self._numbers = itertools.count()
        self._asked: queue.SimpleQueue[_Pull] = queue.SimpleQueue()
        self._under_way: dict[str, _Pull] = {}

    # From any thread

    def ticket(self, job_id: str) -> PageTicket | None:
        if (pages := self.leased_pages(job_id)) is None:
            return None
        ticket = self.probe_ticket()
        ticket.job_id = job_id
        ticket.groups.extend(PageTicket.Group(pages=group) for group in pages)
        return ticket

    def probe_ticket(self) -> PageTicket:
        return PageTicket(
            engine_id=self.engine_id,
            side_channel_host=self.connector_scheduler.side_channel_host,
            side_channel_port=self.connector_scheduler.side_channel_port,
            ranks=self._ranks,
            page_count=self._kv_cache_config.num_blocks,
        )

    def pull(self, span: PageSpan, ticket: PageTicket) -> Future[Pulled]:
        pull_id = f"pull/{next(self._numbers)}"
        self._asked.put(pull := _Pull(pull_id, ticket, lambda: self._reserved_pages(span, ticket)))
        return pull.result

    def probe(self, shard_bytes: int, ticket: PageTicket) -> Future[Pulled]:
        pull_id = f"{PROBE_PREFIX}{next(self._numbers)}"
        self._asked.put(pull := _Pull(pull_id, ticket, lambda: self._spare_pages(shard_bytes, ticket)))
        return pull.result

    # In the scheduler

    def set_xfer_handshake_metadata_pp_aware(self, metadata: Any) -> None:
        """Starts the side channel on a free port, which is kept meanwhile: vLLM hangs if another process takes it."""
        scheduler = self.connector_scheduler
        host = scheduler.side_channel_host
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as placeholder:
            placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            placeholder.bind((host, 0))
            scheduler.side_channel_port = placeholder.getsockname()[1]
            super().set_xfer_handshake_metadata_pp_aware(metadata)

    def has_pending_push_work(self) -> bool:
        """Makes vLLM run an empty step for the sake of a pull, when it has no request."""
        return bool(self._under_way) or not self._asked.empty()

    def build_connector_meta(self, scheduler_output: Any) -> Any:
        metadata = super().build_connector_meta(scheduler_output)
        while not self._asked.empty():
            if (pull := self._asked.get()).result.set_running_or_notify_cancel():
                self._start(pull, metadata)
        return metadata

    def update_connector_output(self, connector_output: Any) -> None:
        for report in (connector_output.kv_connector_worker_meta or RankReports([])).reports:
            pull = self._under_way[report.pull_id]
            pull.reports.append(report)
            if len(pull.reports) == self._ranks:
                self._end(self._under_way.pop(pull.id))

    def _start(self, pull: _Pull, metadata: Any) -> None:
        try:
            pull.blocks, theirs = pull.take_pages()
        except TransferError as error:
            pull.result.set_exception(error)
            return
        source = {
            "remote_block_ids": theirs,
            "remote_engine_id": pull.ticket.engine_id,
            "remote_request_id": pull.id,
            "remote_host": pull.ticket.side_channel_host,
            "remote_port": pull.ticket.side_channel_port,
            "tp_size": pull.ticket.ranks,
        }
        metadata.add_new_req_to_recv(pull.id, page_ids(pull.blocks), source, awaiting_kvs=True)
        self._under_way[pull.id] = pull

    def _end(self, pull: _Pull) -> None:
        self._release(pull.blocks)
        if any(report.failed for report in pull.reports):
            pull.result.set_exception(TransferError("NIXL could not pull the pages; vLLM's log has the reason"))
            return
        shard_bytes = sum(len(group) * size for group, size in zip(pull.blocks, self.layout.page_bytes, strict=True))
        began, last = min(report.began for report in pull.reports), max(pull.reports, key=lambda report: report.ended)
        pull.result.set_result(Pulled(shard_bytes, began, last.ended, last.well_timed))

    def _reserved_pages(self, span: PageSpan, ticket: PageTicket) -> tuple[Blocks, list[list[int]]]:
        """Holds the reserved pages and pairs them with the peer's, from the end: its first ones may be cached here."""
        ours, theirs = self.blocks_of(lead_id(span.job_id), span.start, span.end), [g.pages for g in ticket.groups]
        if not any(ours):
            raise TransferError(f"there is no reservation for job {span.job_id}")
        if len(ours) != len(theirs) or any(len(a) > len(b) for a, b in zip(ours, theirs, strict=True)):
            raise TransferError("the ticket does not cover the reservation")
        return self._hold(ours), [b[len(b) - len(a) :] for a, b in zip(ours, theirs, strict=True)]

    def _spare_pages(self, shard_bytes: int, ticket: PageTicket) -> tuple[Blocks, list[list[int]]]:
        """Pairs free pages with pages of the peer that are not neighbours, as those of a real prompt seldom are."""
        layout, pool = self.layout, self._kv_cache_manager.block_pool
        most_pages = min(pool.get_num_free_blocks(), ticket.page_count) // _PROBE_SHARE // len(layout.page_bytes)
        if not most_pages:
            raise TransferError("there are too few free pages for a test transfer")
        count = min(most_pages, max(1, shard_bytes // sum(layout.page_bytes)))
        counts = [1 if is_state else count for is_state in layout.is_state]
        theirs = itertools.count(1, 2)
        return [pool.get_new_blocks(each) for each in counts], [list(itertools.islice(theirs, each)) for each in counts]

    # In a rank

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        self.layers = kv_caches
        super().register_kv_caches(kv_caches)

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        self.connector_worker.start_load_kv(self._connector_metadata)

    def build_connector_worker_meta(self) -> RankReports | None:
        return self.connector_worker.take_reports()
