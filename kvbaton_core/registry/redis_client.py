"""The registry's connections to Redis, which can move to another server while they are in use."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from kvbaton_core.registry.interface import RegistryError

_TIMEOUT_SECONDS = 3
_MOST_CONNECTIONS = 100


class RedisClient:
    def __init__(self, url: str) -> None:
        self._url = url
        self._redis = _open(url)
        self._calls: set[asyncio.Timeout] = set()

    async def move_to(self, url: str) -> None:
        """Sends later calls to this URL, and fails those under way, which may wait for a host that has gone."""
        if url == self._url:
            return
        old, self._redis, self._url = self._redis, _open(url), url
        while self._calls:
            self._calls.pop().reschedule(0)
        with suppress(RedisError, OSError):
            await old.aclose()

    @asynccontextmanager
    async def call(self) -> AsyncIterator[Any]:
        """Yields the client for one call of the registry, and turns its failures into `RegistryError`."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()
        try:
            async with asyncio.timeout(None) as deadline:
                self._calls.add(deadline)
                try:
                    yield self._redis
                finally:
                    self._calls.discard(deadline)
        except (RedisError, OSError) as error:
            raise RegistryError("Redis has moved" if deadline.expired() else str(error)) from None
        finally:
            # redis-py sends through `asyncio.wait_for`, which in Python 3.11 drops a cancellation that comes as the
            # send ends. A task that polls the registry could then never be stopped.
            if task.cancelling() > cancellations:
                raise asyncio.CancelledError

    async def close(self) -> None:
        await self._redis.aclose()


def _open(url: str) -> Redis:
    pool = BlockingConnectionPool.from_url(  # the usual pool fails the calls that find it empty
        url,
        max_connections=_MOST_CONNECTIONS,
        timeout=_TIMEOUT_SECONDS,
        protocol=2,
        socket_timeout=_TIMEOUT_SECONDS,
        socket_connect_timeout=_TIMEOUT_SECONDS,
        retry=Retry(NoBackoff(), retries=0),  # callers retry; a hidden retry could apply a write twice
    )
    return Redis.from_pool(pool)
