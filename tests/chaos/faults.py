"""The faults. Each is in force for as long as its `with` block lasts."""

import contextlib
import re
import subprocess
from dataclasses import dataclass

import psutil

KV_HOST = "127.0.1.2"  # workers ship KV through an address of its own, which can be cut apart from the routers' calls
_UCX_PORTS = range(25_000, 26_000)  # above Ray's, and below those that the system picks
_UCX_RANGE = f"{_UCX_PORTS[0]}-{_UCX_PORTS[-1]}"
# On one host UCX would use shared memory, which no firewall can cut and which a paused worker still serves.
UCX_OVER_TCP = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "UCX_TCP_PORT_RANGE": _UCX_RANGE}


def prepare_network():
    subprocess.run(["ip", "address", "add", f"{KV_HOST}/32", "dev", "lo"], check=True)
    rules = f"tcp dport {_UCX_RANGE} counter; tcp sport {_UCX_RANGE} counter;"
    _add_table("inet ucx", f"type filter hook input priority 1; {rules}")  # after the faults' rules


def ucx_bytes():
    """Returns the bytes that have reached or left UCX's ports so far."""
    listing = subprocess.check_output(["nft", "list table inet ucx"], text=True)
    return sum(map(int, re.findall(r"bytes (\d+)", listing)))


@dataclass(frozen=True)
class Target:
    name: str
    process: psutil.Process
    addresses: tuple[str, ...] = ()
    """A worker's: for routers, and for KV."""


@contextlib.contextmanager
def killed(target):
    target.process.kill()
    yield


@contextlib.contextmanager
def paused(target):
    target.process.suspend()
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):  # the supervisor has replaced it
            target.process.resume()


def partitioned(target):
    """Cuts it off from routers and workers, though not from Ray or Redis, so nothing replaces it."""
    return _dropping(target, _ports(target.addresses) | _ucx_ports(target))


def kv_link_cut(target):
    return _dropping(target, _ports(target.addresses[1:]) | _ucx_ports(target))


def nixl_reads_cut(target):
    """Cuts UCX alone. Chunks are still offered, so reads begin, stall, and may end after they were given up."""
    ports = _ucx_ports(target)
    assert ports, f"{target.name} has no UCX socket to cut"
    return _dropping(target, ports)


def _ports(addresses):
    return {int(address.rpartition(":")[2]) for address in addresses}


def _ucx_ports(target):
    """Returns its own port on each of UCX's sockets. Either end may have opened a connection."""
    sockets = []
    for process in [target.process, *target.process.children(recursive=True)]:  # vLLM's ranks are children
        with contextlib.suppress(psutil.NoSuchProcess):
            sockets += process.net_connections("tcp")
    return {
        each.laddr.port for each in sockets if any(end.port in _UCX_PORTS for end in (each.laddr, each.raddr) if end)
    }


@contextlib.contextmanager
def _dropping(target, ports):
    table, listed = f"inet chaos{target.process.pid}", ", ".join(map(str, ports))
    rules = f"tcp dport {{ {listed} }} drop; tcp sport {{ {listed} }} drop;"
    _add_table(table, f"type filter hook input priority 0; {rules}")
    try:
        yield
    finally:
        subprocess.run(["nft", f"delete table {table}"], check=True)


def _add_table(table, chain):
    subprocess.run(["nft", f"table {table} {{ chain rules {{ {chain} }}; }}"], check=True)
