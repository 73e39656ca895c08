"""A short-lived actor that reports one host's hardware, downloads the model to it, or frees its KV tier."""

import asyncio
import shutil

from kvbaton.cluster import hub
from kvbaton.cluster.journal import Journal
from kvbaton.cluster.local_ray import restore_home
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.tiers.folder import host_path


class HostProbeActor(Journal):
    async def probe(self) -> Machine:
        return Machine.probe()

    async def remove_host_tier(self, cluster: str) -> None:
        await asyncio.to_thread(shutil.rmtree, host_path(cluster), ignore_errors=True)

    async def fetch(self, source: hub.ModelSource, name: str, weights_hash: str | None) -> Checkpoint:
        restore_home()
        return await asyncio.to_thread(hub.open_checkpoint, source, name, self.note, weights_hash)
