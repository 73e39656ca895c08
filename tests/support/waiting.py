"""Waiting for a cluster to reach a state."""

import asyncio
import inspect
import time


async def eventually(check, seconds=20):
    """Returns the first true result of `check`, which may be a coroutine function."""
    deadline = time.monotonic() + seconds
    while True:
        result = check()
        if result := await result if inspect.isawaitable(result) else result:
            return result
        assert time.monotonic() < deadline, f"still not so after {seconds} s: {inspect.getsource(check).strip()}"
        await asyncio.sleep(0.01)


def soon(check, seconds=20):
    return asyncio.run(eventually(check, seconds))


async def assert_idle(client):
    """No request is open, no page is held, no transfer is under way and no load is booked."""
    assert await holdings(client) == {}


async def holdings(client):
    """What the cluster still holds once it has had time to let go."""

    async def held():
        status = await client.status()
        figures = {"router": status["active_requests"]} | {
            (worker["id"], name): worker.get(name)
            for worker in status["workers"]
            for name in ("active_requests", "kv_pages_held", "open_transfers", "booked_tokens")
        }
        return {name: figure for name, figure in figures.items() if figure}

    deadline = time.monotonic() + 10
    while (figures := await held()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    return figures


async def counters(client):
    """Each pool's worker, in a cluster that has one of each, once it is idle."""
    await assert_idle(client)
    return {worker["role"]: worker for worker in (await client.status())["workers"]}


def growth(before, after, role, counter):
    return after[role][counter] - before[role][counter]
