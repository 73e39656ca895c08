"""The steps of `deploy/host.sh` that concern the head and its state."""

import argparse
import asyncio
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
from kvbaton_core.rpc.network import is_loopback, join_address

_STEPS = ("agent", "control-node", "restore-files", "lead", "adopt", "follow", "has-node")
_NO = 3  # the exit status of a step whose answer is no


def restore_files(hosts: list[str]) -> bool:
    """Returns whether these hosts run a cluster that this one can adopt, and writes the last head's files here.

    They replace this host's own only then. Its own may date from an earlier term, but so may a stray host's copy.
    """
    if not (copies := store.copies(list(map(store.url_of, hosts)))):
        return False
    head, left = copies[0].head, Membership.find(left=True)
    if left and left.term >= head.term:  # of a host that `ray down` did not reach
        return False
    files = store.files_in(copies[0])
    write_files(files, print, replace=False)  # first, since a restart removes every copy
    head.check_successor(hosts)
    holders = {copy.url for copy in copies if copy.head.term == head.term}
    if own := Membership.find():  # its agent may be stopped
        holders.add(store.url_of(own.address))
    if 2 * len(holders) < len(head.hosts) or copies[0].runtime != store.runtime():
        print(f"Not adopting the cluster that {len(holders)} of its {len(head.hosts)} hosts run on {copies[0].runtime}")
        return False
    write_files(files, print, replace=True)
    if strays := [host for host in head.others if host not in hosts]:
        print(f"Warning: no longer listed, and serving until you run `host.sh leave` there: {', '.join(strays)}")
    return True


def lead(membership: Membership, adopt: bool) -> None:
    """Makes this host the head. Its agent must be stopped, and the other hosts must follow it already."""
    FOLDER.mkdir(mode=0o700, exist_ok=True)
    term = time.time_ns()  # by the clock, so that it is above those of an earlier cluster too
    if adopt:
        time.sleep(LEASE_SECONDS + 1)  # by when an earlier head that still runs has stopped
        with store.server(None) as own:
            if not (copies := store.copies([own.url, *map(store.url_of, membership.others)])):
                raise SetupError("no host has a copy of the cluster's state any more")
            if copies[0].url != own.url:
                store.replace_contents(own.url, copies[0])
        term = max(term, copies[0].head.term + 1)
    replace(membership, term=term).save()


def follow(membership: Membership) -> bool:
    """Has this host follow a head, and returns whether that changes anything.

    The autoscaler gives no list of hosts. It may be an earlier head's, so it cannot undo what `ray up` has set.
    """
    if not membership.hosts and (before := Membership.find()):
        if before.head == membership.head:
            return False
        if before.hosts:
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


def _address(name: str) -> str:
    try:
        return socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise SetupError(f"the host {name} has no IPv4 address, which Ray needs") from None


def _addresses(names: str) -> list[str]:
    addresses = {name: _address(name) for name in names.split(",") if name}
    if len(addresses) > 1 and (local := [name for name, address in addresses.items() if is_loopback(address)]):
        raise SetupError(f"{local[0]} means loopback on {socket.gethostname()}; list the address that the others use")
    return list(addresses.values())


def main() -> int:
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("step", choices=_STEPS)
    parser.add_argument("--own", type=_address)
    parser.add_argument("--head-host", type=_address)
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
