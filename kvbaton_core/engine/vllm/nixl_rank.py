"""The half of vLLM's NIXL connector that runs in each rank, made to report its pulls to kvbaton with their times."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults, KVConnectorWorkerMetadata
from vllm.distributed.kv_transfer.kv_connector.v1.nixl.pull_worker import NixlPullConnectorWorker
from vllm.platforms import current_platform

from kvbaton_core.kv.nixl_agent import PROGRESS_WAIT_MICROSECONDS

PROBE_PREFIX = "probe/"
_PROBE_WAIT_SECONDS = 0.02


@dataclass(frozen=True, slots=True)
class RankReport:
    """How one rank's part of a pull ended. A worker's ranks share a host, and so a clock."""

    pull_id: str
    failed: bool
    began: float
    last_seen_running: float | None
    ended: float

    @property
    def well_timed(self) -> bool:
        """Whether at least half of its time is known to have been the link's."""
        seen = self.last_seen_running
        return seen is None or self.ended - seen <= seen - self.began


@dataclass(frozen=True)
class RankReports(KVConnectorWorkerMetadata):
    reports: list[RankReport]

    def aggregate(self, other: "RankReports") -> "RankReports":
        return RankReports(self.reports + other.reports)


class NixlRank(NixlPullConnectorWorker):
    def __init__(self, vllm_config: Any, engine_id: str, kv_cache_config: Any) -> None:
        with _sharing_the_cores() if current_platform.is_cpu() else nullcontext():
            super().__init__(vllm_config, engine_id, kv_cache_config)
        self._began: dict[str, float] = {}
        self._seen_running: dict[str, float] = {}
        self._reports: list[RankReport] = []

    def take_reports(self) -> RankReports | None:
        reports, self._reports = self._reports, []
        return RankReports(reports) if reports else None

    def get_transfer_results(self) -> KVConnectorTransferResults:
        """Returns nothing to vLLM's scheduler, which knows of no pull."""
        self._check_pulls()
        while self._is_timing_a_probe():
            self._check_pulls()
        return KVConnectorTransferResults()

    def get_block_ids_with_load_errors(self) -> set[int]:
        super().get_block_ids_with_load_errors()  # which empties its queue
        return set()

    def _read_blocks_for_req(self, req_id: str, meta: Any) -> None:
        self._began[req_id] = time.monotonic()  # vLLM calls this again once a handshake is done
        super()._read_blocks_for_req(req_id, meta)

    def _get_new_notifs(self) -> set[str]:
        """Drops the decode workers' notifications, since a lease ends with the router's call."""
        self.nixl_wrapper.get_new_notifs()
        return set()

    def _check_pulls(self) -> None:
        results, now = super().get_transfer_results(), time.monotonic()
        for pull_id in results.finished_recving:
            began, seen_running = self._began.pop(pull_id), self._seen_running.pop(pull_id, None)
            self._reports.append(RankReport(pull_id, pull_id in results.failed_recving, began, seen_running, now))
        self._seen_running = dict.fromkeys(self._recving_transfers, now)

    def _is_timing_a_probe(self) -> bool:
        """Returns whether the step waits for a probe, which on a fast link would otherwise time the next step too."""
        since = time.monotonic() - _PROBE_WAIT_SECONDS
        return any(pull.startswith(PROBE_PREFIX) and self._began[pull] > since for pull in self._recving_transfers)


@contextmanager
def _sharing_the_cores() -> Iterator[None]:
    """Keeps vLLM from pinning a CPU rank to one core, and NIXL's progress thread from spinning on another."""
    from nixl import _bindings

    cores, make_agent = os.sched_getaffinity(0), _bindings.nixlAgent

    def make_waiting_agent(name: str, config: Any) -> Any:
        config.pthrDelay = PROGRESS_WAIT_MICROSECONDS
        return make_agent(name, config)

    _bindings.nixlAgent = make_waiting_agent
    try:
        yield
    finally:
        _bindings.nixlAgent = make_agent
        os.sched_setaffinity(0, cores)
