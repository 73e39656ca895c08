"""Finds a Redis for the cluster: the one given, or a private one."""

import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvbaton_core.errors import SetupError
from kvbaton_core.registry.redis import key_prefix

_START_SECONDS = 10
# The shell ends Redis when its own input closes, which happens even if this process is killed outright.
_UNTIL_INPUT_CLOSES = '"$@" </dev/null & read -r _; kill $! 2>/dev/null; wait'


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


@contextmanager
def private_redis(program: str, folder: Path) -> Iterator[str]:
    """Yields its URL. It listens on a socket in `folder` alone, and saves nothing."""
    socket, log = folder / "redis.sock", folder / "redis.log"
    command = [program, "--port", "0", "--unixsocket", str(socket), "--save", "", "--dir", str(folder)]
    with (
        log.open("wb") as output,
        subprocess.Popen(
            ["/bin/sh", "-c", _UNTIL_INPUT_CLOSES, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            start_new_session=True,
        ),
    ):
        url, deadline = f"unix://{socket}", time.monotonic() + _START_SECONDS
        while True:
            try:
                with _connect(url) as redis:
                    redis.ping()
                break
            except RedisError:
                if time.monotonic() > deadline:
                    last_lines = log.read_text(errors="replace").splitlines()[-1:]
                    raise SetupError(f"{program} did not start: {''.join(last_lines)}") from None
                time.sleep(0.02)
        yield url


def _connect(url: str) -> Redis:
    once = Retry(NoBackoff(), retries=0)
    return Redis.from_url(url, protocol=2, socket_timeout=3, socket_connect_timeout=3, retry=once)
