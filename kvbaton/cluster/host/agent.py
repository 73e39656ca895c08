"""The process that stays on every host: it runs the relay and the host's Redis, and on the head Ray's control node.

Each host's replica follows the one head that `ray up` last named. The head runs its control node only while enough of
them acknowledge its writes. So a head that is cut off stops before Ray or the supervisor can give the other hosts up,
and starts again from Redis when it is back, as it does after a reboot.
"""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import time
from subprocess import PIPE, Popen
from typing import NoReturn

import psutil
from redis import RedisError

from kvbaton.cluster.host import store
from kvbaton.cluster.host.head_files import read_files
from kvbaton.cluster.host.membership import FOLDER, ROOT, Membership
from kvbaton.cluster.host.relay import relay_to
from kvbaton.cluster.redis_server import connect
from kvbaton_core.errors import SetupError
from kvbaton_core.tasks import uninterrupted

logger = logging.getLogger(__name__)
LEASE_SECONDS = 8
"""How long a head stays in charge with too few replicas. Ray takes at least 12 s to declare a node dead."""
_TICK_SECONDS = 0.5
_PEER_SECONDS = 5
_HOST_SCRIPT = ["bash", str(ROOT / "src" / "host.sh")]


async def run_agent(membership: Membership) -> None:
    """Runs until SIGTERM."""
    logger.info("The agent starts; the head is %s", membership.head)
    async with asyncio.TaskGroup() as tasks:
        relay = await relay_to(membership.head, membership.ray_port)
        running = [tasks.create_task(_keep_redis(membership))] if membership.hosts or membership.is_head else []
        running += [tasks.create_task(Head(membership).run())] if membership.is_head else []
        stopping = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        await stopping.wait()
        relay.close()
        for task in running:
            task.cancel()


async def _keep_redis(membership: Membership) -> None:
    while True:
        try:
            with contextlib.ExitStack() as stack:
                redis = await uninterrupted(asyncio.to_thread(stack.enter_context, store.server(membership)))
                while redis.running:  # noqa: ASYNC110 - it has nothing to await
                    await asyncio.sleep(_TICK_SECONDS)
            logger.warning("Redis died, and is started again")
        except SetupError as error:  # at boot, the host may not have its address yet
            logger.warning("%s", error)
            await asyncio.sleep(_PEER_SECONDS)


class Head:
    """The head's part of the agent."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._confirmed_at = float("-inf")
        self._control: Popen[bytes] | None = None

    async def run(self) -> None:
        try:
            await self._leave_if_replaced()
            async with asyncio.TaskGroup() as tasks:
                for loop in (self._beat, self._keep_control_node, self._keep_own_node, self._watch_for_a_successor):
                    tasks.create_task(loop())
        finally:
            self._kill_control_node()

    async def _beat(self) -> NoReturn:
        stored: dict[str, bytes] = {}
        with connect(store.url_of(self._membership.address)) as redis:
            while True:
                files, began_at = await asyncio.to_thread(read_files, stored), time.monotonic()
                with contextlib.suppress(RedisError):
                    changed = files if files != stored else None
                    replicas, stored = await asyncio.to_thread(store.beat, redis, self._membership, changed), files
                    if replicas >= self._membership.replicas_needed:
                        self._confirmed_at = began_at
                await asyncio.sleep(_TICK_SECONDS)

    async def _keep_control_node(self) -> NoReturn:
        while True:
            in_charge = time.monotonic() - self._confirmed_at < LEASE_SECONDS
            if self._control and not in_charge:
                needed = f"{self._membership.replicas_needed} of {', '.join(self._membership.others)}"
                logger.warning("Ray's head stops until Redis has its replicas back: it needs %s", needed)
                self._kill_control_node()
            elif self._control and self._control.poll() is not None:
                logger.warning("Ray's head has died: %s", (FOLDER / "control.log").read_text(errors="replace")[-2000:])
                self._kill_control_node()
                await asyncio.sleep(_PEER_SECONDS)
            elif not self._control and in_charge:
                self._start_control_node()
            await asyncio.sleep(_TICK_SECONDS)

    def _start_control_node(self) -> None:
        logger.info("Ray's head starts")
        command = [sys.executable, "-m", "kvbaton.cluster.host", "control-node"]
        with (FOLDER / "control.log").open("wb") as log:
            self._control = Popen(command, stdin=PIPE, stdout=log, stderr=log, start_new_session=True)

    def _kill_control_node(self) -> None:
        if control := self._control:
            actors = psutil.Process(control.pid).children(recursive=True) if control.poll() is None else []
            with contextlib.suppress(ProcessLookupError):
                os.killpg(control.pid, signal.SIGKILL)
            for actor in actors:  # each has a process group of its own
                with contextlib.suppress(psutil.NoSuchProcess):
                    actor.kill()
            control.communicate()
        self._control = None

    async def _keep_own_node(self) -> NoReturn:
        """Starts the head's ordinary node whenever it is missing. The autoscaler does that for the other hosts."""
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self._control:
                command = [*_HOST_SCRIPT, "start_node", self._membership.address]
                starting = await asyncio.create_subprocess_exec(*command, start_new_session=True)
                try:
                    await starting.wait()
                finally:
                    if starting.returncode is None:
                        os.killpg(starting.pid, signal.SIGKILL)
                await asyncio.sleep(_PEER_SECONDS)

    async def _watch_for_a_successor(self) -> NoReturn:
        while True:
            await asyncio.sleep(_PEER_SECONDS)
            await self._leave_if_replaced()

    async def _leave_if_replaced(self) -> None:
        copies = await asyncio.to_thread(store.copies, list(map(store.url_of, self._membership.others)))
        if copies and copies[0].head.term > self._membership.term:
            logger.warning("%s is the head now, so this host leaves the cluster", copies[0].head.head)
            self._confirmed_at = float("-inf")
            Popen([*_HOST_SCRIPT, "leave"], start_new_session=True)  # noqa: ASYNC220 - it must outlive this agent
            await asyncio.Event().wait()
