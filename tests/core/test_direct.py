"""Direct pulls without vLLM: who pairs, what a pull is worth to the link's rate, and when its pages are not trusted."""

import asyncio
import time
from concurrent.futures import Future
from dataclasses import replace

import pytest

from kvbaton_core.kv.chunk import TransferError
from kvbaton_core.kv.direct import DirectMemory, Pulled
from kvbaton_core.kv.format import KvFormat
from kvbaton_core.kv.memory import PageSpan
from kvbaton_core.rpc.peers import listen_on
from kvbaton_core.stubs.worker_pb2 import PageTicket
from tests.support.peering import PEERING
from tests.support.waiting import eventually

MB = 1 << 20
DIRECT = KvFormat("weights", "tokenizer", "vllm", "bfloat16", 16, MB, "NIXL", whole_pages=True, direct=True)
SPAN = PageSpan("job", 0, 64, ())


class StandInEngine:
    """Both ends of a pull, which the test finishes by hand."""

    def __init__(self):
        self.holds_the_job = True
        self.pulls = asyncio.Queue()
        self.steps = 0

    def ticket(self, job_id):
        return PageTicket(job_id=job_id) if self.holds_the_job else None

    def probe_ticket(self):
        return PageTicket()

    def pull(self, span, ticket):
        self.pulls.put_nowait(pull := Future())
        return pull

    probe = pull

    def step(self):
        self.steps += 1

    async def finish(self, seconds=0.001, well_timed=True):
        ended = time.monotonic()
        (await self.pulls.get()).set_result(Pulled(4 * MB, ended - seconds, ended, well_timed))


@pytest.fixture
def engine():
    return StandInEngine()


@pytest.fixture
async def memory(engine):
    memory, server = DirectMemory(DIRECT, engine, PEERING, pull_seconds=2), PEERING.new_server()
    memory.wake, memory.address = engine.step, listen_on(server, "127.0.0.1")
    memory.add_to(server, memory.address)
    await server.start()
    yield memory
    await memory.close()
    await server.stop(grace=None)


async def start_writing(memory):
    return asyncio.create_task(memory.write(SPAN, await memory.read(SPAN)))


def test_direct_workers_pair_across_ranks_and_with_no_other_kind():
    with_copies = replace(DIRECT, ranks=4, page_bytes=2 * MB)
    assert DIRECT.mismatch(with_copies) is with_copies.mismatch(DIRECT) is None
    assert "neither divides the other" in with_copies.mismatch(replace(DIRECT, ranks=3))
    assert with_copies.mismatch(replace(DIRECT, kv_dtype="fp8")) == "kv_dtype differs (bfloat16 and fp8)"
    staged = replace(DIRECT, direct=False)
    assert DIRECT.mismatch(staged) == staged.mismatch(DIRECT) == "only one of them uses vLLM's NIXL connector"
    assert staged.mismatch(replace(staged, ranks=2)) == "ranks differs (1 and 2)"


def test_a_window_and_a_state_do_not_grow_with_the_prompt():
    hybrid = replace(DIRECT, page_bytes=3, window_page_bytes=2, window_tokens=32, state_bytes=100)
    assert [hybrid.size_bytes(tokens) for tokens in (0, 1, 46, 47, 160)] == [0, 103, 109, 107, 114]


async def test_pages_whose_lease_ended_during_the_pull_are_not_trusted(memory, engine):
    writing = await start_writing(memory)
    engine.holds_the_job = False
    await engine.finish()
    with pytest.raises(TransferError, match="ended during the pull"):
        await writing


async def test_a_pull_that_hangs_is_given_up_and_polled_until_it_ends(memory, engine):
    writing = await start_writing(memory)
    (pull := await engine.pulls.get()).set_running_or_notify_cancel()
    with pytest.raises(TransferError, match="within 2 s"):
        await writing
    steps = engine.steps
    await eventually(lambda: engine.steps > steps)
    pull.set_exception(TransferError())
    steps = engine.steps
    await asyncio.sleep(0.2)
    assert engine.steps == steps


async def test_the_rate_is_that_of_the_pulls_and_not_of_the_waits_around_them(memory, engine):
    probing = asyncio.create_task(memory.probe_link(memory.address))
    for seconds in (0.5, 0.004, 0.008):
        await engine.finish(seconds)
    await probing
    assert memory.meter.bytes_per_second == pytest.approx(1000 * MB)

    for seconds, well_timed, rate in ((0.1, False, 1000 * MB), (0.012, True, 500 * MB)):
        writing = await start_writing(memory)
        await asyncio.sleep(0.05)
        await engine.finish(seconds, well_timed)
        await writing
        assert memory.meter.bytes_per_second == pytest.approx(rate)
