"""The faults. Each is in force for as long as its `with` block lasts."""

import contextlib
import subprocess
from dataclasses import dataclass

import psutil

KV_HOST = "127.0.1.2"  # workers ship KV through an address of its own, which can be cut apart from the routers' calls


def prepare_network():
    subprocess.run(["ip", "address", "add", f"{KV_HOST}/32", "dev", "lo"], check=True)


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
    """From routers and workers, though not from Ray or Redis, so nothing replaces it."""
    return _dropping(target.addresses)


def kv_link_cut(target):
    return _dropping(target.addresses[1:])


@contextlib.contextmanager
def _dropping(addresses):
    numbers = [address.rpartition(":")[2] for address in addresses]
    table, ports = f"inet chaos{numbers[0]}", ", ".join(numbers)
    rules = f"type filter hook input priority 0; tcp dport {{ {ports} }} drop; tcp sport {{ {ports} }} drop;"
    subprocess.run(["nft", f"table {table} {{ chain cut {{ {rules} }}; }}"], check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", f"delete table {table}"], check=True)
