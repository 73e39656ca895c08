"""The usage file as routers reach it: through the supervisor, which runs on the head, where the file is."""

import asyncio
from typing import Any

from ray.exceptions import RayError

from kvbaton.cluster.journal import explain
from kvbaton_core.errors import SetupError
from kvbaton_core.usage import UsageRow

_MOST_ABANDONED = 8


class SupervisorUsage:
    """A `UsageStore` that forwards to the supervisor in charge."""

    def __init__(self) -> None:
        self._supervisor: Any = None
        self._abandoned = 0
        """Calls given up since the supervisor was last heard. Ray keeps each for as long as its head is away."""

    def follow(self, supervisor: Any) -> None:
        if hasattr(supervisor, "add_usage"):  # a rollout may hand back to a release that keeps none
            self._supervisor, self._abandoned = supervisor, 0

    async def add(self, writer: str, number: int, rows: list[UsageRow]) -> None:
        await self._call("add_usage", writer=writer, number=number, rows=rows)

    async def read(self, since: int, until: int, period_seconds: int) -> list[UsageRow]:
        return list(await self._call("read_usage", since=since, until=until, period_seconds=period_seconds))

    async def _call(self, method: str, **arguments: Any) -> Any:
        if self._supervisor is None:
            raise SetupError("the cluster is still starting")
        if self._abandoned >= _MOST_ABANDONED:
            raise SetupError("the supervisor does not answer")
        try:
            return await getattr(self._supervisor, method).remote(**arguments)
        except asyncio.CancelledError:
            self._abandoned += 1
            raise
        except RayError as error:
            raise SetupError(explain(error)) from None
