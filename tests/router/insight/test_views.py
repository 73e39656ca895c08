"""The page's address, and `kvbaton status --watch`. tests/slow has the page in a browser."""

import asyncio
import os
import pty
import signal
import sys

import httpx
import pytest

from tests.support.programs import KVBATON
from tests.support.waiting import eventually


async def test_a_browser_gets_the_page_with_no_key_and_nothing_else(start_cluster):
    cluster = await start_cluster("decode", api_key=["key-of-ann"])
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False) as http:
        page = await http.get("/", headers={"accept": "text/html,*/*"})
        assert "<title>kvbaton</title>" in page.text
        assert "default-src 'self'" in page.headers["content-security-policy"]
        codes = [(await http.get(path)).status_code for path in ("/ui/page.js", "/ui/live", "/ui/other.js", "/")]
        assert codes == [200, 401, 401, 401]
        assert (await http.get("/", headers={"authorization": "Bearer key-of-ann"})).text == "kvbaton is running"


@pytest.mark.slow
async def test_watch_follows_the_cluster_and_gives_the_terminal_back(start_cluster):
    cluster = await start_cluster("prefill", "decode", ttft=60, tpot=60)
    ours, theirs = pty.openpty()
    screen, loop = bytearray(), asyncio.get_running_loop()
    loop.add_reader(ours, lambda: screen.extend(os.read(ours, 1 << 16)))
    # A background job has SIGINT ignored. `preexec_fn` would need a fork, in which gRPC's handlers can abort.
    heeding_sigint = "import os, signal, sys; signal.signal(2, signal.SIG_DFL); os.execv(sys.argv[1], sys.argv[1:])"
    watch = await asyncio.create_subprocess_exec(
        *(sys.executable, "-c", heeding_sigint),
        *(KVBATON, "status", "--watch", "--address", cluster.router.record.grpc),
        stdout=theirs,
        stderr=theirs,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "80", "LINES": "24", "NO_COLOR": "1"},
    )
    try:
        await eventually(lambda: b"No request has ended" in screen, 60)
        await cluster.client.generate("Hello", max_tokens=4, ignore_eos=True).result()
        await eventually(lambda: all(words in screen for words in (b"Healthy", b"TTFT", b"TPOT")))
        prefill = cluster.workers[0]
        assert f"decode  {prefill.id}".encode() not in screen
        prefill.set_role("decode")
        await eventually(lambda: f"decode  {prefill.id}".encode() in screen.replace(b"decode   ", b"decode  "))
        watch.send_signal(signal.SIGINT)
        assert await watch.wait() == 0
        await eventually(lambda: b"\x1b[?1049l" in screen)
    finally:
        if watch.returncode is None:
            watch.kill()
        loop.remove_reader(ours)
        os.close(ours)
        os.close(theirs)
