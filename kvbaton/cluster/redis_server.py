"""Checks the Redis that the settings name, or runs a private one."""

import shutil
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import Self
from urllib.parse import urlsplit

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvbaton_core.errors import SetupError
from kvbaton_core.registry.redis import key_prefix
from kvbaton_core.rpc.network import join_address

_START_SECONDS = 10
# The shell ends Redis when its own input closes, which happens even if this process is killed outright.
_UNTIL_INPUT_CLOSES = """
exec 3<&0
"$@" </dev/null & redis=$!
(read -r _ <&3; kill $redis 2>/dev/null) & wait $redis
"""


def find_redis_program() -> str | None:
    return shutil.which("redis-server") or shutil.which("valkey-server")


def without_secrets(url: str) -> str:
    scheme, _, rest = url.rpartition("://")
    return (f"{scheme}://" if scheme else "") + rest.rpartition("@")[2].partition("?")[0]


def check_redis(url: str, cluster: str) -> None:
    try:
        urlsplit(url).port  # noqa: B018 - its own error would quote a password that has a slash in it
    except ValueError:
        raise SetupError("the Redis URL is malformed; percent-encode any special characters in its password") from None
    try:
        with _connect(url) as redis:  # a write, since a replica or a restricted user answers a ping too
            redis.set(f"{key_prefix(cluster)}check", 1, ex=1)
    except (RedisError, ValueError, TypeError, OSError) as error:
        raise SetupError(f"cannot use Redis at {without_secrets(url)}: {error}") from None


class RedisServer:
    """Runs Redis as a context manager, with no persistence, on `address` or else on a socket in `folder` alone."""

    def __init__(self, program: str, folder: Path, address: tuple[str, int] | None = None, password: str = "") -> None:
        self._program = program
        self._folder = folder
        if address:
            self.url = f"redis://:{password}@{join_address(*address)}"
            self._config = f"bind {address[0]}\nport {address[1]}\nrequirepass {password}\n"
        else:
            self.url = f"unix://{folder / 'redis.sock'}"
            self._config = f'port 0\nunixsocket "{folder / "redis.sock"}"\n'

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
            with suppress(RedisError), _connect(self.url) as redis:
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
        self._process.wait()

    def restart(self) -> None:
        self.__exit__()
        self.__enter__()


def _connect(url: str) -> Redis:
    once = Retry(NoBackoff(), retries=0)
    return Redis.from_url(url, protocol=2, socket_timeout=3, socket_connect_timeout=3, retry=once)
