"""One worker's NIXL agent, on UCX: it offers host memory to other agents, and reads theirs."""

import asyncio
import ctypes
import os
import secrets
import socket
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, cast

import psutil

from kvbaton_core.errors import SetupError
from kvbaton_core.kv.buffers import Cursor, KvBytes
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.rpc.network import is_loopback, rdma_ports
from kvbaton_core.stubs import worker_pb2 as pb

INSTALL_NIXL = "install kvbaton with its extra, on Linux: pip install '.[nixl]'"
PROGRESS_WAIT_MICROSECONDS = 100_000  # an event ends the wait at once
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.05

_Extent = tuple[int, int]
"""An address and a size."""


def ucx_environment(kv_host: str, on_gpu: bool = False) -> dict[str, str]:
    """Returns variables that confine UCX. By default it listens everywhere, and it cannot check the cluster's token."""
    if is_loopback(kv_host):  # shared memory only, so nothing listens at all
        peer_failures = {"UCX_SYSV_ERROR_HANDLING": "y", "UCX_POSIX_ERROR_HANDLING": "y"}  # which NIXL insists on
        transports = "sm,self,cuda_ipc,cuda_copy" if on_gpu else "sm,self"
        return {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo", **peer_failures}
    interfaces = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.family == socket.AF_INET and entry.address == kv_host for entry in entries)
    ]
    if not interfaces:
        raise SetupError(f"NIXL cannot listen on {kv_host}, which is not an IPv4 address of this host")
    return {"UCX_NET_DEVICES": ",".join([*rdma_ports(), *interfaces])}


class NixlAgent:
    """Registers `regions` once, and lends any part of them. It is for one thread.

    It uses NIXL's bindings and not their Python wrapper, which makes the progress thread spin on a core for ever.
    """

    def __init__(self, kv_host: str, regions: Sequence[KvBytes]) -> None:
        for name, value in (ucx_environment(kv_host) | {"NIXL_LOG_LEVEL": "ERROR"}).items():
            os.environ.setdefault(name, value)
        try:
            with _without_torch():
                import nixl
        except ImportError as error:
            raise SetupError(f"NIXL cannot be imported ({error}); {INSTALL_NIXL}") from None
        self._nixl: Any = nixl
        self._name = f"kvbaton-{secrets.token_hex(8)}"
        self._regions = regions  # kept allocated while they are registered
        self._extents = [_extent(region) for region in regions]
        self._peers: set[str] = set()
        self._open_reads: Counter[str] = Counter()  # by peer
        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, PROGRESS_WAIT_MICROSECONDS
        config.useListenThread = config.captureTelemetry = False
        try:
            self._agent = self._nixl.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
            self._agent.registerMem(self._registration(self._extents), [])
            self._metadata: bytes = self._agent.getLocalMD()
        except Exception as error:  # NIXL's errors have no base class of their own
            raise SetupError(f"NIXL did not start ({error}); check UCX_ variables, or use --transport grpc") from None

    def lend(self, buffers: list[KvBytes]) -> pb.Loan | None:
        """Describes the buffers for another agent, unless some lie outside the regions."""
        extents = [_extent(buffer) for buffer in buffers]
        if self._outside_regions(extents):
            return None
        addresses, sizes = zip(*extents, strict=True)
        return pb.Loan(agent=self._name, metadata=self._metadata, addresses=addresses, sizes=sizes)

    async def read(self, loan: pb.Loan, buffers: list[KvBytes]) -> None:
        """Fills the buffers from another agent's memory. If this is cancelled, the read may still write there."""
        ours, theirs = _pair_up(loan, buffers)
        self._open_reads[loan.agent] += 1
        try:
            if loan.agent not in self._peers:
                self._agent.loadRemoteMD(loan.metadata)
                self._peers.add(loan.agent)
            with self._registered(ours):
                lists = (
                    self._nixl.nixlXferDList(self._nixl.DRAM_SEG, [(*it, 0) for it in side]) for side in (ours, theirs)
                )
                await self._run(self._agent.createXferReq(self._nixl.NIXL_READ, *lists, loan.agent, b"", []))
        except Exception as error:
            # The next loan connects afresh. But NIXL would lose track of any read that is still writing to pages.
            if self._open_reads[loan.agent] == 1:
                self._forget(loan.agent)
            raise TransferError(f"NIXL could not read the chunk: {error}") from None
        finally:
            self._open_reads -= Counter([loan.agent])

    def close(self) -> None:
        self._agent = None

    async def _run(self, request: int) -> None:
        try:
            status, waited = self._agent.postXferReq(request, b""), 0.0
            while status == self._nixl.NIXL_IN_PROG:  # NIXL has nothing to wait on
                await asyncio.sleep(pause := min(_LAST_POLL_SECONDS, max(_FIRST_POLL_SECONDS, waited / 16)))
                status, waited = self._agent.getXferStatus(request), waited + pause
        finally:
            with suppress(Exception):
                self._agent.releaseXferReq(request)

    def _outside_regions(self, extents: list[_Extent]) -> list[_Extent]:
        for start, size in self._extents:
            extents = [extent for extent in extents if not 0 <= extent[0] - start <= size - extent[1]]
        return extents

    @contextmanager
    def _registered(self, extents: list[_Extent]) -> Iterator[None]:
        """Registers, for one read, the ordinary memory that stands in when the ring is full."""
        if not (others := self._outside_regions(extents)):
            yield
            return
        self._agent.registerMem(registration := self._registration(others), [])
        try:
            yield
        finally:
            self._agent.deregisterMem(registration, [])

    def _registration(self, extents: list[_Extent]) -> Any:
        return self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(*extent, 0, "") for extent in extents])

    def _forget(self, agent: str) -> None:
        self._peers.discard(agent)
        with suppress(Exception):  # NIXL drops a peer by itself when it sees it die
            self._agent.invalidateRemoteMD(agent)


@contextmanager
def _without_torch() -> Iterator[None]:
    """Keeps NIXL from importing torch, for seconds, to learn its CUDA version. Any build of NIXL moves host memory."""
    sys.modules.setdefault("torch", cast(Any, None))
    try:
        yield
    finally:
        if sys.modules["torch"] is None:
            del sys.modules["torch"]


def _extent(buffer: KvBytes) -> _Extent:
    # `buffer.ctypes.data` takes several times as long, and there is a buffer for each half of a page.
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer.data)), len(buffer)


def _pair_up(loan: pb.Loan, buffers: list[KvBytes]) -> tuple[list[_Extent], list[_Extent]]:
    """Returns our extents and the sender's, split at the same offsets, as NIXL needs."""
    cursor, ours, theirs = Cursor(buffers), [], []
    if sum(loan.sizes) != cursor.remaining or len(loan.sizes) != len(loan.addresses):
        raise TransferError("a chunk's loan does not have the size that its header gives")
    for address, size in zip(loan.addresses, loan.sizes, strict=True):
        for piece in cursor.take(size):
            ours.append(_extent(piece))
            theirs.append((address, len(piece)))
            address += len(piece)
    return ours, theirs
