"""The registry's connections to Redis. They move to another server when told to, or when Sentinels name one."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError, exceptions
from redis.asyncio import BlockingConnectionPool, Redis, Sentinel
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvbaton_core.registry.interface import RegistryError
from kvbaton_core.registry.sentinel_url import SentinelUrl
from kvbaton_core.rpc.network import join_address
from kvbaton_core.tasks import stop_all, within

logger = logging.getLogger(__name__)
_TIMEOUT_SECONDS = 3
_MOST_CONNECTIONS = 100
_ASK_SECONDS = 0.5
_FAILOVER_SECONDS = 45  # by default, Sentinels give a primary 30 s
_NO_PRIMARY = OSError, exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError


class _NoPrimaryError(RegistryError):
    """A failure that a fail-over would mend."""


class RedisClient:
    """Asks the Sentinels all the time, where redis-py's pool for them asks only as it connects.

    That pool would stay with a demoted primary for as long as it takes writes, and processes would then use two.
    """

    def __init__(self, url: str) -> None:
        self.moves = 0
        """How often the server has changed. The new one may lack any of what the last one had."""
        self._url = url
        self._sentinels = _Sentinels.named_in(url)
        self._redis = None if self._sentinels else _open(url)
        self._calls: set[asyncio.Timeout] = set()
        self._following: list[asyncio.Task[None]] = []
        self._asking = asyncio.Lock()
        self._answered_at = time.monotonic()

    async def move_to(self, url: str) -> None:
        if url != self._url:
            before, self._sentinels, self._url = self._sentinels, _Sentinels.named_in(url), url
            await self._replace(None if self._sentinels else _open(url))
            if before:
                await before.close()

    @asynccontextmanager
    async def call(self) -> AsyncIterator[Any]:
        """Yields the client for one call of the registry, and turns its failures into `RegistryError`."""
        async with _translating_errors():
            if self._sentinels and not self._following:
                self._following.append(asyncio.create_task(self._keep_following()))
            while not self._redis:
                await within(self._find_primary(), _TIMEOUT_SECONDS)
            async with asyncio.timeout(None) as deadline:
                self._calls.add(deadline)
                try:
                    yield self._redis
                finally:
                    self._calls.discard(deadline)
            self._answered_at = time.monotonic()

    async def call_through_failover(self, command: Callable[[Any], Awaitable[Any]]) -> Any:
        """Runs a command that is safe to repeat, and waits for the next primary if Sentinels may be choosing one."""
        give_up_at = self._answered_at + _FAILOVER_SECONDS
        while True:
            try:
                async with self.call() as redis:
                    return await command(redis)
            except _NoPrimaryError:
                if not self._sentinels or time.monotonic() > give_up_at:
                    raise
            await asyncio.sleep(_ASK_SECONDS)

    async def close(self) -> None:
        following, self._following = self._following, []
        await stop_all(following)
        if self._sentinels:
            await self._sentinels.close()
        if self._redis:
            await self._redis.aclose()

    async def _keep_following(self) -> None:
        while True:
            await asyncio.sleep(_ASK_SECONDS)
            with suppress(RegistryError):  # the last primary may well outlive its Sentinels
                async with _translating_errors():
                    await self._find_primary()

    async def _find_primary(self) -> None:
        async with self._asking:
            sentinels = self._sentinels
            if sentinels and (url := await sentinels.new_primary()) and sentinels is self._sentinels:
                await self._replace(_open(url))

    async def _replace(self, redis: Redis | None) -> None:
        """Sends later calls to this client, and fails those under way, which may wait for a host that has gone."""
        before, self._redis = self._redis, redis
        if before:
            self.moves += 1
            while self._calls:
                self._calls.pop().reschedule(0)
            with suppress(RedisError, OSError):
                await before.aclose()


class _Sentinels:
    def __init__(self, url: SentinelUrl) -> None:
        self._url = url
        self._client: Any = Sentinel(url.addresses, sentinel_kwargs=_options() | url.options)
        self._primary: tuple[str, int] | None = None

    @classmethod
    def named_in(cls, url: str) -> "_Sentinels | None":
        return cls(parsed) if (parsed := SentinelUrl.parse(url)) else None

    async def new_primary(self) -> str | None:
        """Returns the primary's URL, or None if it is the same as last time."""
        try:
            primary = await self._client.discover_master(self._url.service)
        except RedisError:  # whose text may show the clients' arguments
            raise exceptions.ConnectionError(f"no Sentinel names a working primary for {self._url.service}") from None
        if primary == self._primary:
            return None
        logger.info("Sentinels name %s as the primary of %s", join_address(*primary), self._url.service)
        self._primary = primary
        return self._url.primary_url(*primary)

    async def close(self) -> None:
        for sentinel in self._client.sentinels:
            await sentinel.aclose()


@asynccontextmanager
async def _translating_errors() -> AsyncIterator[None]:
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    try:
        yield
    except _NO_PRIMARY as error:
        raise _NoPrimaryError(str(error) or "Redis has moved, or no Sentinel has said where it is") from None
    except RedisError as error:
        raise RegistryError(str(error)) from None
    finally:
        # redis-py sends through `asyncio.wait_for`, which in Python 3.11 drops a cancellation that comes as the
        # send ends. A task that polls the registry could then never be stopped.
        if task.cancelling() > cancellations:
            raise asyncio.CancelledError


def _open(url: str) -> Redis:
    # The usual pool fails the calls that find it empty.
    pool = BlockingConnectionPool.from_url(
        url, max_connections=_MOST_CONNECTIONS, timeout=_TIMEOUT_SECONDS, **_options()
    )
    return Redis.from_pool(pool)


def _options() -> dict[str, Any]:
    return {
        "protocol": 2,
        "socket_timeout": _TIMEOUT_SECONDS,
        "socket_connect_timeout": _TIMEOUT_SECONDS,
        "retry": Retry(NoBackoff(), retries=0),  # callers retry; a hidden retry could apply a write twice
    }
