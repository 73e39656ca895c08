"""One worker's NIXL agent, on UCX: it offers host memory to other agents, and reads theirs."""

import asyncio
import os
import secrets
import socket
from contextlib import suppress
from typing import Any

import psutil

from kvbaton_core.engine.interface import KvBytes
from kvbaton_core.errors import SetupError
from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.network import is_loopback, rdma_ports
from kvbaton_core.stubs import worker_pb2 as pb

INSTALL_NIXL = "install kvbaton with its extra, on Linux: pip install '.[nixl]'"
_PROGRESS_WAIT_MICROSECONDS = 100_000  # an event ends the wait at once
_FIRST_POLL_SECONDS = 0.001
_LAST_POLL_SECONDS = 0.05


def ucx_environment(kv_host: str) -> dict[str, str]:
    """Left alone, UCX listens on every interface, and it has no way to check the cluster's token."""
    if is_loopback(kv_host):  # shared memory only, so nothing listens at all
        peer_failures = {"UCX_SYSV_ERROR_HANDLING": "y", "UCX_POSIX_ERROR_HANDLING": "y"}  # which NIXL insists on
        return {"UCX_TLS": "sm,self", "UCX_NET_DEVICES": "lo", **peer_failures}
    interfaces = [
        name
        for name, entries in psutil.net_if_addrs().items()
        if any(entry.family == socket.AF_INET and entry.address == kv_host for entry in entries)
    ]
    if not interfaces:
        raise SetupError(f"NIXL cannot listen on {kv_host}, which is not an IPv4 address of this host")
    return {"UCX_NET_DEVICES": ",".join([*rdma_ports(), *interfaces])}


class NixlAgent:
    """For one thread. Memory that it has been given must stay allocated until `close`.

    It uses NIXL's bindings and not their Python wrapper, which makes the progress thread spin on a core for ever.
    """

    def __init__(self, kv_host: str) -> None:
        for name, value in (ucx_environment(kv_host) | {"NIXL_LOG_LEVEL": "ERROR"}).items():
            os.environ.setdefault(name, value)
        try:
            import nixl
        except ImportError as error:
            raise SetupError(f"NIXL cannot be imported ({error}); {INSTALL_NIXL}") from None
        self._nixl: Any = nixl
        self._name = f"kvbaton-{secrets.token_hex(8)}"
        self._metadata: dict[int, bytes] = {}  # by the address of each registered buffer
        self._known: dict[str, set[bytes]] = {}  # the buffers of other agents
        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_WAIT_MICROSECONDS
        config.useListenThread = config.captureTelemetry = False
        try:
            self._agent = self._nixl.nixlAgent(self._name, config)
            self._agent.createBackend("UCX", {})
        except Exception as error:  # NIXL's errors have no base class of their own
            raise SetupError(f"NIXL did not start ({error}); check UCX_ variables, or use --transport grpc") from None

    def register(self, buffer: KvBytes) -> pb.Loan:
        """Doing so again costs nothing."""
        address = buffer.ctypes.data
        if address not in self._metadata:
            region = self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(address, buffer.nbytes, 0, "")])
            self._agent.registerMem(region, [])
            self._metadata[address] = self._agent.getLocalPartialMD(region, True, [])
        return pb.Loan(agent=self._name, metadata=self._metadata[address], address=address)

    async def read(self, loan: pb.Loan, into: KvBytes) -> None:
        """`into` lies in a registered buffer. If this is cancelled, the read may still write there."""
        try:
            if loan.metadata not in self._known.setdefault(loan.agent, set()):
                self._agent.loadRemoteMD(loan.metadata)
                self._known[loan.agent].add(loan.metadata)
            ours, theirs = (
                self._nixl.nixlXferDList(self._nixl.DRAM_SEG, [(address, into.nbytes, 0)])
                for address in (into.ctypes.data, loan.address)
            )
            await self._run(self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, loan.agent, b"", []))
        except Exception as error:
            self._forget(loan.agent)  # the next loan connects afresh
            raise TransferError(f"NIXL could not read the chunk: {error}") from None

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

    def _forget(self, agent: str) -> None:
        self._known.pop(agent, None)
        with suppress(Exception):  # NIXL drops a peer by itself when it sees it die
            self._agent.invalidateRemoteMD(agent)
