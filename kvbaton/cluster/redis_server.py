"""Checks the Redis that the settings name, or runs a private one."""

import os
import re
import secrets
import shutil
import signal
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any, Self
from urllib.parse import urlsplit

from redis import Redis, RedisError, exceptions
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvbaton_core.errors import SetupError
from kvbaton_core.registry.redis import key_prefix
from kvbaton_core.registry.sentinel_url import SentinelUrl
from kvbaton_core.rpc.network import join_address

_START_SECONDS = 10
_STOP_SECONDS = 5
_LEAST_VERSION = 5  # which brought streams
_OPTIONS: dict[str, Any] = {
    "protocol": 2,
    "socket_timeout": 3,
    "socket_connect_timeout": 3,
    "retry": Retry(NoBackoff(), retries=0),
}
_SILENCES = exceptions.ConnectionError, exceptions.TimeoutError
_CLUSTER_MODE = "it runs in cluster mode, and kvbaton's transactions span slots; use a Redis with cluster-enabled no"
_REPLICA = "it is a read-only replica; give the address of the primary"
# One harmless use of each command that the registry and its scripts run. @ stands for a prefix of keys.
REGISTRY_COMMANDS = (
    *("SET @text 1 EX 10", "GET @text", "MGET @text @other", "EXISTS @text", "EXPIRE @text 10", "PEXPIRE @text 10000"),
    *("SADD @set a", "SMEMBERS @set", "SCARD @set", "SREM @set a", "TIME"),
    *("HSET @hash a 1", "HSETNX @hash a 1", "HINCRBY @hash a 1", "HGET @hash a", "HMGET @hash a", "HGETALL @hash"),
    *("HVALS @hash", "HDEL @hash a", "TTL @text", "RPUSH @list a", "LRANGE @list 0 0", "LTRIM @list 1 0"),
    *("ZADD @order 1 a", "ZCARD @order", "ZSCORE @order a", "ZRANGE @order 0 0", "ZRANGEBYSCORE @order 0 1"),
    *("ZPOPMIN @order", "ZREM @order a"),
    *("XADD @stream * a 1", "XREVRANGE @stream + -", "XREAD STREAMS @stream 0", "EVAL return(1) 1 @text"),
    *("DEL @text @set @hash @list @order @stream", "WATCH @text", "UNWATCH", "MULTI", "EXEC"),
)
# The shell ends Redis when its own input closes, which happens even if this process is killed outright.
_UNTIL_INPUT_CLOSES = """
exec 3<&0
"$@" </dev/null & redis=$!
(read -r _ <&3; kill $redis 2>/dev/null) & wait $redis
"""


def find_redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def without_secrets(url: str) -> str:
    scheme, _, rest = re.sub(r"[?&]\w*password=.*", "", url).rpartition("://")
    return (f"{scheme}://" if scheme else "") + rest.rpartition("@")[2].partition("?")[0]


class RedisUnreachableError(SetupError):
    """Nothing answers at the address, as opposed to a server that will not do."""


def check_redis(url: str, cluster: str) -> None:
    """Raises unless the URL leads to a primary on which this user may run every command of the registry."""
    name = f"Redis at {without_secrets(url)}"
    try:
        if sentinels := SentinelUrl.parse(url):
            primary = _find_primary(sentinels, name)
            url, name = sentinels.primary_url(*primary), f"{name}, whose primary is {join_address(*primary)}"
        _check_port(url)
        with connect(url) as redis:
            problem = _wrong_kind(redis) or _refused_commands(redis, key_prefix(cluster))
    except (RedisError, ValueError, TypeError, OSError) as error:
        kind = RedisUnreachableError if type(error) in _SILENCES else SetupError
        raise kind(f"cannot use {name}: {error}") from None
    if problem:
        raise SetupError(f"cannot use {name}: {problem}")


def _check_port(url: str) -> None:
    try:
        urlsplit(url).port  # noqa: B018 - its own error would quote a password that has a slash in it
    except ValueError:
        raise SetupError("the Redis URL is malformed; percent-encode any special characters in its password") from None


def _find_primary(url: SentinelUrl, name: str) -> tuple[str, int]:
    """Returns the address that the first Sentinel to know one gives, or raises with what each of them said."""
    problems, silent = [], 0
    for host, port in url.addresses:
        try:
            with Redis(host, port, **_OPTIONS, **url.options) as sentinel:
                services: Any = sentinel.sentinel_masters()
        except exceptions.AuthenticationError:
            problem = "refuses the login; set sentinel_password, and sentinel_username if it has users, in the query"
        except exceptions.ResponseError as error:
            problem = "is not a Sentinel" if "unknown command" in str(error) else f"refuses SENTINEL MASTERS ({error})"
        except RedisError as error:
            problem, silent = f"does not answer ({error})", silent + 1
        else:
            if not (state := services.get(url.service)):
                problem = f"has no service named {url.service} (it has {', '.join(services) or 'none'})"
            elif state["is_sdown"] or state["is_odown"]:
                problem = f"finds the primary {join_address(state['ip'], state['port'])} down"
            else:
                return state["ip"], state["port"]
        problems.append(f"{join_address(host, port)} {problem}")
    kind = RedisUnreachableError if silent == len(problems) else SetupError
    raise kind(f"cannot use {name}: {'; '.join(problems)}")


def _wrong_kind(redis: Redis) -> str | None:
    """Returns why a server of this kind will not do. Where INFO is forbidden, trying the commands shows it."""
    try:
        info: Any = redis.info()
    except exceptions.ResponseError:
        return None
    if info.get("cluster_enabled"):
        return _CLUSTER_MODE
    if "sentinel" in (info.get("redis_mode"), info.get("server_mode")):
        return "it is a Sentinel; write redis+sentinel://host:port/service, or give the address of the primary"
    if info.get("role") == "slave":
        return _REPLICA
    if int((version := str(info.get("redis_version", _LEAST_VERSION))).partition(".")[0]) < _LEAST_VERSION:
        return f"it is version {version}, and kvbaton needs {_LEAST_VERSION} or later"
    return None


def _refused_commands(redis: Redis, prefix: str) -> str | None:
    """Tries each command on keys under the prefix, and returns what the server refused, or None."""
    refusals, scratch = {}, f"{prefix}check:{secrets.token_hex(4)}:"
    for command in REGISTRY_COMMANDS:
        name, *words = command.split()
        try:
            redis.execute_command(name, *(word.replace("@", scratch) for word in words))  # type: ignore[no-untyped-call]
        except exceptions.ReadOnlyError:
            return _REPLICA
        except (exceptions.AskError, exceptions.ClusterCrossSlotError, exceptions.ClusterDownError):
            return _CLUSTER_MODE
        except exceptions.ResponseError as error:
            refusals[name] = str(error)
    if not refusals:
        return None
    return f"it refuses {', '.join(refusals)}, which kvbaton runs on {prefix}* ({next(iter(refusals.values()))})"


class RedisServer:
    """Runs Redis as a context manager, on `address` or else on a socket in `folder` alone. It takes no snapshots."""

    def __init__(
        self, program: str, folder: Path, address: tuple[str, int] | None = None, password: str = "", options: str = ""
    ) -> None:
        self._program = program
        self._folder = folder
        if address:
            self.url = f"redis://:{password}@{join_address(*address)}"
            self._config = f"bind {address[0]}\nport {address[1]}\nrequirepass {password}\n"
        else:
            self.url = f"unix://{folder / 'redis.sock'}"
            self._config = f'port 0\nunixsocket "{folder / "redis.sock"}"\n'
        self._config += options

    @property
    def running(self) -> bool:
        return self._process.poll() is None

    def __enter__(self) -> Self:
        config, log = self._folder / "redis.conf", self._folder / "redis.log"
        config.touch(mode=0o600)  # in a file, since other users can read a command line
        config.write_text(f'{self._config}save ""\ndir "{self._folder}"\n')
        command = ["/bin/sh", "-c", _UNTIL_INPUT_CLOSES, "sh", self._program, str(config)]
        with log.open("wb") as output:
            self._process = Popen(command, stdin=PIPE, stdout=output, stderr=output, start_new_session=True)
        deadline = time.monotonic() + _START_SECONDS
        while self.running and time.monotonic() < deadline:
            with suppress(RedisError), connect(self.url) as redis:
                redis.ping()
                config.unlink()
                return self
            time.sleep(0.02)
        self.__exit__()
        last_lines = log.read_text(errors="replace").splitlines()[-2:]
        raise SetupError(f"{self._program} did not start: {' '.join(last_lines)}")

    def __exit__(self, *_: object) -> None:
        if self._process.stdin:
            self._process.stdin.close()
        try:
            self._process.wait(_STOP_SECONDS)
        except TimeoutExpired:  # it hangs
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()


def connect(url: str) -> Redis:
    return Redis.from_url(url, **_OPTIONS)
