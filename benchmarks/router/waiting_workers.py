"""Workers with no model. They speak the real protocol, and give each stream a token at every tick of a clock."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import AsyncIterator, Iterator
from ctypes import c_double
from dataclasses import dataclass, replace

from grpc import StatusCode
from tokenizers import Tokenizer

from kvbaton_core.checkpoint import Checkpoint
from kvbaton_core.hashing import cache_root, hash_blocks
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.rates import StepRates
from kvbaton_core.registry.announcer import Announcer
from kvbaton_core.registry.interface import Registry, Role, WorkerRecord
from kvbaton_core.rpc.network import Context
from kvbaton_core.rpc.peers import Peering, listen_on
from kvbaton_core.stubs import worker_pb2 as pb
from kvbaton_core.stubs import worker_pb2_grpc as services

BLOCK_TOKENS = 16
_RATES = StepRates(7e-3, 17e-6, 1e-9, 34e-6, 45e-9)  # about an H100's for an 8B model, for `auto` to forecast with
CONTEXT = 8192
SHARED_TOKENS, HISTORY_TOKENS = 512, 1280
_PAGE_BYTES = 2 << 20  # as for an 8B model
_PAGES = 1 << 16
_WORDS = " The river rose in the night and by morning the bridge was gone"


@dataclass(frozen=True, slots=True)
class Pools:
    size: int
    """Of each."""
    cached_blocks: int = 0
    """In each worker."""

    @property
    def roles(self) -> dict[str, Role]:
        pair: tuple[Role, Role] = ("prefill", "decode")
        return {f"{role}-{number}": role for role in pair for number in range(self.size)}


def conversation(worker_id: str) -> list[int]:
    """A system prompt that every worker has cached, and then a history that only this one has."""
    ids = range(1000, 30_000)
    return random.Random(0).choices(ids, k=SHARED_TOKENS) + random.Random(worker_id).choices(ids, k=HISTORY_TOKENS)


async def run_workers(
    pools: Pools, checkpoint: Checkpoint, peering: Peering, registry: Registry, step_seconds: c_double
) -> None:
    """For ever. Another process may change `step_seconds`."""
    words = Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(_WORDS, add_special_tokens=False).ids
    hashes = checkpoint.weights_hash, checkpoint.tokenizer_hash
    kv_format = KvFormat(*hashes, "waiting", "bfloat16", BLOCK_TOKENS, _PAGE_BYTES, layout="")
    servers, announcers = [], []
    for number, (worker_id, role) in enumerate(pools.roles.items()):
        servers.append(server := peering.new_server())
        address = listen_on(server, peering.host)
        worker = _Worker(worker_id, words, step_seconds, phase=number % pools.size / pools.size)
        services.add_PrefillServicer_to_server(worker, server)  # type: ignore[arg-type]
        services.add_DecodeServicer_to_server(worker, server)  # type: ignore[arg-type]
        await server.start()
        record = WorkerRecord(worker_id, role, address, address, "", os.getpid(), "", kv_format, _PAGES, CONTEXT, 2048)
        record = replace(record, step_cost=_RATES, gap_growth=2, link_bytes_per_second=12.5e9)
        announcers.append(announcer := Announcer(registry, record))
        announcer.note(dict.fromkeys(itertools.islice(_cache_of(worker_id, checkpoint), pools.cached_blocks), True))
    async with asyncio.TaskGroup() as group:
        for announcer in announcers:
            group.create_task(announcer.run())
            await asyncio.sleep(0.01)  # as real workers do not start in the same instant


def _cache_of(worker_id: str, checkpoint: Checkpoint) -> Iterator[bytes]:
    hashes = hash_blocks(cache_root(checkpoint.weights_hash), conversation(worker_id), BLOCK_TOKENS)
    yield from hashes
    others = random.Random(worker_id)
    while True:
        yield others.randbytes(len(hashes[0]))


class _Worker:
    def __init__(self, worker_id: str, words: list[int], step_seconds: c_double, phase: float) -> None:
        self._id = worker_id
        self._words = words
        self._step_seconds = step_seconds
        self._phase = phase  # the workers of a pool take their steps in turn

    async def Run(self, job: pb.Job, context: Context) -> None:
        await context.write(pb.JobEvents(events=[_started(job.id)]))
        await context.write(pb.JobEvents(events=[self._token(job.id, 0, job.sampling.max_tokens)]))
        await asyncio.Future()  # the lease, which the router ends

    async def Expand(self, prompt: pb.ImagePrompt, context: Context) -> None:
        await context.abort(StatusCode.UNIMPLEMENTED, "this worker takes no images")

    async def Attach(self, commands: AsyncIterator[pb.Command], context: Context) -> None:
        await context.write(pb.JobEvents(worker_id=self._id))
        streams: dict[str, Iterator[pb.JobEvent]] = {}
        obeying = asyncio.create_task(self._obey(commands, streams))
        try:
            while not obeying.done():
                step = self._step_seconds.value
                await asyncio.sleep(step - (time.monotonic() - self._phase * step + step / 8) % step + step / 8)
                if events := [event for stream in streams.values() if (event := next(stream, None))]:
                    await context.write(pb.JobEvents(events=events))
        finally:
            obeying.cancel()

    async def _obey(self, commands: AsyncIterator[pb.Command], streams: dict[str, Iterator[pb.JobEvent]]) -> None:
        """The routers are set to split every request, so none is colocated."""
        lengths: dict[str, int] = {}
        async for command in commands:
            match command.WhichOneof("kind"):
                case "reserve":
                    lengths[command.reserve.job.id] = command.reserve.job.sampling.max_tokens
                case "resume":
                    streams[command.resume.job_id] = self._decode(command.resume.job_id, lengths[command.resume.job_id])
                case "release":
                    streams.pop(command.release.job_id, None)
                    lengths.pop(command.release.job_id, None)

    def _decode(self, job_id: str, length: int) -> Iterator[pb.JobEvent]:
        yield pb.JobEvent(job_id=job_id, received=pb.JobEvent.Received())
        for position in range(1, length):
            yield self._token(job_id, position, length)

    def _token(self, job_id: str, position: int, length: int) -> pb.JobEvent:
        token = pb.JobEvent.Token(
            position=position,
            token_id=self._words[position % len(self._words)],
            finish_reason="length" if position == length - 1 else "",
            at_seconds=time.monotonic(),
        )
        return pb.JobEvent(job_id=job_id, token=token)


def _started(job_id: str) -> pb.JobEvent:
    return pb.JobEvent(job_id=job_id, started=pb.JobEvent.Started(at_seconds=time.monotonic()))
