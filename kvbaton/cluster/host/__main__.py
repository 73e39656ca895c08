"""The steps of `deploy/host.sh` that concern the head and its state."""

import argparse
import asyncio
import contextlib
import logging
import socket
import sys
import time
from dataclasses import replace
from logging.handlers import RotatingFileHandler

from kvbaton.cluster.host import relay, store
from kvbaton.cluster.host.agent import LEASE_SECONDS, run_agent
from kvbaton.cluster.host.control_node import run_control_node
from kvbaton.cluster.host.head_files import write_files
from kvbaton.cluster.host.membership import FOLDER, ROOT, Membership
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import join_address

_STEPS = ("agent", "control-node", "restore-files", "lead", "adopt", "follow", "has-node")
_NO = 3  # the exit status of a step whose answer is no


def restore_files(hosts: list[str]) -> bool:
    """Returns whether these hosts run a cluster that this one can adopt, and if so writes its head's files here."""
    copy = store.freshest(list(map(store.url_of, hosts)))
    if not copy or copy.runtime != store.runtime():
        return False
    copy.head.check_successor(hosts)
    write_files(store.files_in(copy), print)
    return True


def lead(membership: Membership, adopt: bool) -> None:
    """Makes this host the head. Its agent must be stopped, and the other hosts must follow it already."""
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    term = time.time_ns()  # by the clock, so that it is above those of an earlier cluster too
    if adopt:
        time.sleep(LEASE_SECONDS + 1)  # by when an earlier head that still runs has stopped
        with store.server(None) as own:
            if not (copy := store.freshest([own.url, *map(store.url_of, membership.others)])):
                raise SetupError("no host has a copy of the cluster's state any more")
            if copy.url != own.url:
                store.replace_contents(own.url, copy)
        term = max(term, copy.head.term + 1)
    replace(membership, term=term).save()


def follow(membership: Membership) -> bool:
    """Has this host follow a head, and returns whether that changes anything.

    The autoscaler gives no list of hosts. It may be an earlier head's, so it cannot undo what `ray up` has set.
    """
    with contextlib.suppress(FileNotFoundError):
        before = Membership.load()
        if not membership.hosts and before.head == membership.head:
            return False
        if not membership.hosts and before.hosts:
            raise SetupError(f"this host's head is {before.head}, and not {membership.head}")
    membership.save()
    return True


def has_node(address: str, seconds: float) -> bool:
    """Returns whether Ray's head counts an ordinary node on this host as alive.

    Given `seconds`, it waits for that, and until Ray has noticed the loss of any earlier head.
    """
    from ray._raylet import GcsClient  # type: ignore[attr-defined]
    from ray.exceptions import RayError

    deadline = time.monotonic() + seconds
    while True:
        try:
            nodes = GcsClient(join_address(*relay.ADDRESS)).get_all_node_info(timeout=10).values()
            alive = [node for node in nodes if node.state == node.ALIVE]
            is_alive = any(node.node_manager_address == address and not node.is_head_node for node in alive)
            if is_alive and (not seconds or sum(node.is_head_node for node in alive) == 1):
                return True
        except RayError:
            if not seconds:
                raise SetupError("Ray's head does not answer") from None
        if time.monotonic() > deadline:
            return False
        time.sleep(0.5)


def _addresses(names: str) -> list[str]:
    return [socket.gethostbyname(name) for name in names.split(",") if name]


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("step", choices=_STEPS)
    parser.add_argument("--own", type=socket.gethostbyname)
    parser.add_argument("--head-host", type=socket.gethostbyname)
    parser.add_argument("--port", type=int, default=6380)
    parser.add_argument("--hosts", type=_addresses, default=[])
    parser.add_argument("--wait", type=float, default=0)
    given, ray_arguments = parser.parse_known_args()
    match given.step:
        case "agent":
            log = RotatingFileHandler(ROOT / "agent.log", maxBytes=1 << 20, backupCount=1)
            logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", handlers=[log])
            asyncio.run(run_agent(Membership.load()))
        case "control-node":
            run_control_node(Membership.load())
        case "restore-files":
            return 0 if restore_files(given.hosts) else _NO
        case "has-node":
            return 0 if has_node(Membership.load().address, given.wait) else _NO
        case "lead" | "adopt":
            lead(Membership(given.own, given.own, given.port, given.hosts, 0, ray_arguments), given.step == "adopt")
        case "follow":
            print("changed" if follow(Membership(given.own, given.head_host, given.port, given.hosts)) else "")
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"error: {error}")
