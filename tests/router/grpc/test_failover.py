"""The Python clients with several addresses, and with a router that is lost."""

import asyncio
import re
import socket
import sys
from contextlib import AsyncExitStack
from subprocess import PIPE

import pytest
from grpc import StatusCode

from kvbaton import AsyncClient, Client, KvbatonError, connection
from kvbaton.cli import prompt
from kvbaton_core.rpc.network import channel_options
from router.api.grpc import requests
from router.lifecycle.resume import Resumable
from router.scheduling.retries import WorkerLostError
from tests.support.cable import Cable
from tests.support.checkout import ROOT
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.waiting import assert_idle, eventually

PROMPT = prompt_of(20, "failover")


class Site:
    """Two routers, each behind a cable, and one worker that steps when it is told to."""

    def __init__(self, cluster, routers, cables):
        self.cluster, self.routers, self.cables = cluster, routers, cables
        self.addresses = [cable.address for cable in cables]
        self.gate = cluster.workers[0].gate

    async def begin(self, client, tokens=3, **options):
        """Returns a stream that has given so many of its 12 tokens, and gets no more for now."""
        self.gate.allow(tokens)
        stream = client.generate(PROMPT, max_tokens=12, **GREEDY, **options)
        for _ in range(tokens):
            await (asyncio.to_thread(next, stream) if isinstance(client, Client) else anext(stream))
        await eventually(lambda: self.gate.waiting)
        return stream

    def has_open(self, *counts):
        return eventually(lambda: tuple(router.dispatcher.active_requests for router in self.routers) == counts)

    def kill(self, index):
        self.cables[index]._server.close()
        self.cables[index].drop()


def result(stream):
    return asyncio.ensure_future(stream.result() if hasattr(stream, "__anext__") else asyncio.to_thread(stream.result))


@pytest.fixture
async def site(start_cluster):
    cluster = await start_cluster("decode")
    routers = [cluster.router, await cluster.add_router()]
    async with AsyncExitStack() as stack:
        yield Site(cluster, routers, [await stack.enter_async_context(Cable(each.record.grpc)) for each in routers])


@pytest.fixture(params=[Client, AsyncClient])
async def connect(request):
    async with AsyncExitStack() as stack:

        async def connect(*arguments, **options):
            client = request.param(*arguments, **options)
            return stack.enter_context(client) if request.param is Client else await stack.enter_async_context(client)

        yield connect


@pytest.mark.parametrize("tokens", [0, 3])
async def test_an_answer_goes_back_and_forth_between_routers(site, connect, reference, tokens):
    answer = result(await site.begin(await connect(site.addresses), tokens))
    for lost, counts in ((0, (0, 1)), (1, (1, 0)), (0, (0, 1))):
        site.cables[lost].drop()
        await site.has_open(*counts)
    site.gate.allow()
    answer = await answer
    assert (answer.choices[0].token_ids, answer.timings.resumed_n) == (reference.greedy(PROMPT, 12), tokens)


async def test_with_one_address_an_answer_waits_for_the_next_router(site, connect, reference):
    old = await site.cluster.add_router()
    answer = result(await site.begin(await connect(old.record.grpc)))
    await old.stop()
    await site.cluster.add_router((int(old.record.grpc.rpartition(":")[2]), 0))
    site.gate.allow()
    assert (await answer).choices[0].token_ids == reference.greedy(PROMPT, 12)


async def test_with_one_address_a_call_that_is_cut_off_is_sent_once_more(site, connect):
    client, question = await connect(site.addresses[0]), ("text", {"a": {"type": "noul", "instructions": "Is it?"}})
    site.gate.allow(0)
    deciding = asyncio.create_task(
        asyncio.to_thread(client.decide, *question) if isinstance(client, Client) else client.decide(*question)
    )
    await eventually(lambda: site.gate.waiting)
    site.cables[0].drop()
    site.gate.allow()
    assert (await deciding).answers.keys() == {"a"}


async def test_an_answer_leaves_a_router_that_has_lost_its_workers(site, monkeypatch, reference):
    model = site.routers[0].dispatcher.model
    monkeypatch.setattr(model, "settings", model.settings.model_copy(update={"recovery_seconds": 0.1}))
    async with AsyncClient(site.addresses) as client:
        answer = result(await site.begin(client))
        with monkeypatch.context() as patched:
            patched.setattr(model.directory, "usable", list)
            (worker,) = model.directory.workers.values()
            (events,) = worker.connection._inboxes.values()
            events.close(WorkerLostError(worker.record, "it is cut off"))
            await site.has_open(0, 1)
        site.gate.allow()
        assert (await answer).choices[0].token_ids == reference.greedy(PROMPT, 12)


@pytest.mark.slow
async def test_resuming_ends_at_its_limit_at_the_deadline_and_at_a_cancel(site, connect):
    patient, address = await connect(site.addresses[0]), site.addresses[0]
    streams = [
        await site.begin(await connect(address, resume_seconds=0.3), 1),
        patient.generate(PROMPT, timeout=1),
        patient.generate(PROMPT),
    ]
    await site.has_open(3, 0)
    answers = [result(stream) for stream in streams]
    site.kill(0)
    await asyncio.wait(answers[:2])
    streams[2].cancel()
    codes = [error.code for error in await asyncio.gather(*answers, return_exceptions=True)]
    assert codes == [StatusCode.UNAVAILABLE, StatusCode.DEADLINE_EXCEEDED, StatusCode.CANCELLED]


async def test_a_router_of_an_earlier_release_repeats_nothing(site, monkeypatch):
    async with AsyncClient(site.addresses, resume_seconds=0.3) as client:
        stream = await site.begin(client)
        monkeypatch.setattr(requests, "_resume", lambda _: None)
        monkeypatch.setattr(Resumable, "token_after", lambda *_: b"")
        site.cables[0].drop()
        await site.has_open(0, 0)
        site.gate.allow()
        with pytest.raises(KvbatonError, match="earlier release"):
            await anext(stream)
        await site.has_open(0, 0)
        await assert_idle(site.cluster.client)

        stream = await site.begin(client)  # it has no token, so the break is final
        for cable in site.cables:
            cable.drop()
        with pytest.raises(KvbatonError, match="not available"):
            await anext(stream)


@pytest.mark.slow
async def test_calls_pass_over_a_dead_address_and_a_silent_one(site, monkeypatch):
    monkeypatch.setattr(connection, "_OPTIONS_WITH_SPARES", channel_options(silence_seconds=0.5))
    monkeypatch.setattr(connection, "_CONNECT_SECONDS", 0.5)
    monkeypatch.setattr(prompt, "_pipe_is_ready", lambda: False)
    site.kill(0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        addresses = f"{site.addresses[0]}, 127.0.0.1:{silent.getsockname()[1]},{site.addresses[1]}"
        monkeypatch.setenv("KVBATON_ADDRESS", addresses)
        async with AsyncClient() as client:
            assert len((await client.status())["workers"]) == 1
        await kvbaton("chat", "hi", "--max-tokens", "2")
        assert "colocated" in await kvbaton("requests")


@pytest.mark.slow
async def test_an_answer_leaves_a_router_that_falls_silent(site, reference):
    async with AsyncClient(site.addresses) as client:
        stream = await site.begin(client)
        site.cables[0].cut()
        site.gate.allow()
        assert (await stream.result()).choices[0].token_ids == reference.greedy(PROMPT, 12)


@pytest.mark.slow
async def test_the_example_resumes_from_the_proto_alone(site):
    async def printed(interrupt):
        command = sys.executable, ROOT / "examples/chat.py", site.addresses[0]
        example = await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE)
        if interrupt:
            await eventually(lambda: site.gate.waiting)
            await asyncio.sleep(0.5)  # for the chunks so far to arrive
            site.cables[0].target = site.routers[1].record.grpc
            site.cables[0].drop()
            await site.has_open(0, 1)
            site.gate.allow()
        output, notes = await example.communicate()
        assert example.returncode == 0, notes
        return re.sub(rb"\[TTFT.*", b"", output), notes

    site.gate.allow(5)
    (resumed, notes), (whole, _) = await printed(True), await printed(False)
    assert (resumed, b"[resuming after 5 tokens]" in notes) == (whole, True)


def test_each_address_is_checked():
    with pytest.raises(KvbatonError, match="got 'nowhere'"):
        Client(["127.0.0.1:1", "nowhere"])
