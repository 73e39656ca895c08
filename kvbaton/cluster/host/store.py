"""The Redis in which Ray's head keeps its state. It is on disk, and every other listed host has a replica.

Beside Ray's keys it holds the head's membership, a heartbeat by which copies are compared, and the head's files.
"""

import contextlib
import functools
import platform
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from redis import Redis, RedisError

from kvbaton.cluster.host.membership import FOLDER, Membership
from kvbaton.cluster.redis_server import RedisServer, connect, find_redis_program
from kvbaton_core.errors import SetupError
from kvbaton_core.rpc.network import join_address
from kvbaton_core.rpc.secret import WHERE_IT_IS, derive, find_secret

PORT = 6377
_HEAD_KEY = "kvbaton:head"
_FILES_KEY = "kvbaton:files"
_ACK_MILLISECONDS = 2000
_ON_DISK = "appendonly yes\nappendfsync always\n"


@dataclass(frozen=True, slots=True)
class Copy:
    """What one host's Redis says of the head that wrote it."""

    url: str
    head: Membership
    beats: int
    runtime: str
    """The versions of Ray and Python, which a new head must share with the running hosts."""


def password() -> str:
    if not (secret := find_secret()):
        raise SetupError(f"this host lacks the cluster secret, {WHERE_IT_IS}; keep `auth_mode: token`")
    return derive(secret, "state")


@functools.cache  # an upgrade on disk changes nothing that runs
def runtime() -> str:
    return f"Ray {version('ray')} on Python {platform.python_version()}"


def server(membership: Membership | None) -> RedisServer:
    """Returns this host's server: the primary, a replica, or with no membership one that no other host can reach."""
    if not (program := find_redis_program()):
        raise SetupError("neither redis-server nor valkey-server is on PATH")
    if membership is None:
        return RedisServer(program, FOLDER, options=_ON_DISK)
    options = f"{_ON_DISK}repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\nrepl-timeout 10\n"
    if not membership.is_head:
        options += f"replicaof {membership.head} {PORT}\nmasterauth {password()}\n"
    return RedisServer(program, FOLDER, (membership.address, PORT), password(), options)


def url_of(host: str) -> str:
    return f"redis://:{password()}@{join_address(host, PORT)}"


def beat(redis: Redis, head: Membership, files: dict[str, bytes] | None) -> int:
    """Writes a heartbeat, and the files if they are given, and returns how many replicas have acknowledged it."""
    with redis.pipeline(transaction=True) as writes:
        writes.hset(_HEAD_KEY, mapping={"membership": head.as_json(), "runtime": runtime()})
        if files is not None:
            writes.delete(_FILES_KEY)
            for name, content in files.items():
                writes.hset(_FILES_KEY, name, content)
        writes.execute()
    with redis.pipeline(transaction=False) as calls:  # WAIT concerns the writes of its own connection
        calls.hincrby(_HEAD_KEY, "beats", 1)
        calls.wait(head.replicas_needed, _ACK_MILLISECONDS)
        return int(calls.execute()[-1])


def copies(urls: list[str]) -> list[Copy]:
    """Returns the copies of the servers that answer, the latest first."""
    with ThreadPoolExecutor() as threads:
        found = filter(None, threads.map(_describe, urls))
        return sorted(found, key=lambda copy: (copy.head.term, copy.beats), reverse=True)


def files_in(copy: Copy) -> dict[str, bytes]:
    with _reading(copy) as redis:
        files: Any = redis.hgetall(_FILES_KEY)
    return {name.decode(): content for name, content in files.items()}


def replace_contents(url: str, copy: Copy) -> None:
    """Makes the server at `url` hold what the copy does. A replica that has lost its primary refuses to be followed."""
    with _reading(copy) as source:
        dumps: dict[bytes, Any] = {key: source.dump(key) for key in source.scan_iter()}
    with connect(url) as target, target.pipeline(transaction=True) as writes:
        writes.flushall()
        for key, dump in dumps.items():
            writes.restore(key, 0, dump)
        writes.execute()


@contextlib.contextmanager
def _reading(copy: Copy) -> Iterator[Redis]:
    try:
        with connect(copy.url) as redis:
            yield redis
    except RedisError as error:
        raise SetupError(f"a host's copy of the cluster's state could not be read: {error}") from None


def _describe(url: str) -> Copy | None:
    with contextlib.suppress(RedisError), connect(url) as redis:
        found: Any = redis.hgetall(_HEAD_KEY)
        if b"beats" in found:
            head = Membership.parse(found[b"membership"])
            return Copy(url, head, int(found[b"beats"]), found[b"runtime"].decode())
    return None
