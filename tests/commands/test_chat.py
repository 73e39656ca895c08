"""`kvbaton chat` and `kvbaton status`, run as programs."""

import asyncio
import contextlib
import json
import os
import pty
import re
import subprocess

import pytest

from tests.support.engines import ScriptedModel
from tests.support.models import BOS, EOS
from tests.support.programs import KVBATON, run_kvbaton
from tests.support.waiting import eventually

ANSWER = "[bold]hi[/] \x1b[2J:smile:"


class Parrot:
    """Gives the same answer to every prompt, and keeps the prompts."""

    def __init__(self, cluster):
        self.prompts = []
        self._cluster = cluster
        self._validate = cluster.dispatcher.model.validator.validate
        cluster.dispatcher.model.validator.validate = self._note

    async def _note(self, *arguments):
        request = await self._validate(*arguments)
        self.prompts.append("".join({BOS: "", EOS: "|"}.get(token, chr(token)) for token in request.prompt))
        for worker in self._cluster.workers:
            worker.gate.model = ScriptedModel(len(request.prompt), ANSWER.encode())
        return request


@pytest.fixture
async def cluster(start_cluster):
    cluster = await start_cluster("prefill", "decode")
    cluster.parrot = Parrot(cluster)
    return cluster


async def run(cluster, *arguments, **options):
    return await asyncio.to_thread(run_kvbaton, *arguments, "--address", cluster.client.address, **options)


async def test_one_answer_goes_to_stdout_and_its_phases_to_stderr(cluster):
    done = await run(cluster, "chat", "say", "hi", "--system", "be brief")
    assert (done.returncode, done.stdout) == (0, ANSWER + "\n")
    assert cluster.parrot.prompts == ["system: be brief|user: say hi|assistant: "]
    assert re.fullmatch(
        r"TTFT \d+ ms \| prompt 42 at \d+ tokens/s \| generated 24 at [\d.]+ tokens/s\n"
        r"cache hit 0 of 42 tokens \| transfer 43.0 kB, \d+ ms not hidden: w0-\w+ -> w1-\w+\n",
        done.stderr,
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_pipe_is_the_prompt_however_it_was_saved(cluster, encoding):
    await run(cluster, "chat", stdin="one\r\ntwo\r\n".encode(encoding))
    assert cluster.parrot.prompts == ["user: one\ntwo|assistant: "]


async def test_a_pipe_follows_the_prompt(cluster):
    await run(cluster, "chat", "Sum up:", stdin=b"notes")
    assert cluster.parrot.prompts == ["user: Sum up:\n\nnotes|assistant: "]


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "the prompt is empty"),
        ([], b"\x89PNG", "not UTF-8"),
        (["hi", "--temperature", "-1"], b"", "temperature should be greater than or equal to 0"),
    ],
)
async def test_bad_input_is_one_line(cluster, arguments, stdin, message):
    done = await run(cluster, "chat", *arguments, stdin=stdin)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
    assert message in done.stderr


async def test_a_terminal_chat_remembers_its_turns_and_shows_text_as_text(cluster):
    ours, theirs = pty.openpty()
    os.set_blocking(ours, False)
    command = [KVBATON, "chat", "--address", cluster.client.address]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs)  # noqa: ASYNC220
    screen = bytearray()

    def prompts_shown():
        with contextlib.suppress(BlockingIOError):
            screen.extend(os.read(ours, 4096))
        return screen.count(b"\n> ")

    try:
        for count, line in enumerate(["one", "two", "/new", "three", "/exit"], 1):
            await eventually(lambda count=count: prompts_shown() == count)
            os.write(ours, f"{line}\n".encode())
        await eventually(lambda: prompts_shown() and process.poll() == 0)
    finally:
        process.kill()
        os.close(ours)
        os.close(theirs)

    second_turn = f"user: one|assistant: {ANSWER}|user: two|assistant: "
    assert cluster.parrot.prompts == ["user: one|assistant: ", second_turn, "user: three|assistant: "]
    assert screen.count(b"[bold]hi[/] [2J:smile:") == screen.count(b"TTFT") == 3


async def test_status_shows_each_worker(cluster):
    await run(cluster, "chat", "hi")
    workers = json.loads((await run(cluster, "status", "--json")).stdout)["workers"]
    table = (await run(cluster, "status")).stdout

    assert [(w["id"], w["role"], w["pid"], w["active_requests"], w["kv_pages_held"]) for w in workers] == [
        (worker.id, worker.record.role, os.getpid(), 0, 0) for worker in cluster.workers
    ]
    assert all(worker["host"] and worker["id"] in table for worker in workers)
    assert "1 finished, 1 of them split" in table


def test_an_address_that_is_not_host_and_port():
    assert "HOST:PORT" in run_kvbaton("status", "--address", "http://127.0.0.1:8000").stderr
