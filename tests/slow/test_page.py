"""The router's page, in headless Chromium."""

from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from tests.support.engines import ScriptedModel
from tests.support.in_process import Unsupervised
from tests.support.programs import need_program
from tests.support.waiting import assert_idle, eventually

pytestmark = pytest.mark.slow
KEY = "key-of-ann"
MARKUP = "<img src=x onerror=alert(1)><b>é</b> &amp;"
# Chromium looks up its maker's hosts when it starts, whatever it is told to leave out.
ONLY_LOOPBACK = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
expect.set_options(timeout=20_000)


@pytest.fixture
async def open_page(start_cluster):
    """The page must ask no other address for anything, and raise no error."""
    program, troubles = need_program("chromium", "chromium-browser", "google-chrome"), []
    async with async_playwright() as playwright, AsyncExitStack() as stack:

        async def open_page(cluster):
            url = f"http://{cluster.router.record.http}/"
            browser = await playwright.chromium.launch(executable_path=program, args=ONLY_LOOPBACK)
            stack.push_async_callback(browser.close)
            page = await browser.new_page()
            page.on("request", lambda request: request.url.startswith(url) or troubles.append(request.url))
            page.on("pageerror", troubles.append)
            page.on("console", lambda line: "Content Security" in line.text and troubles.append(line.text))
            await page.goto(url)
            return page

        yield open_page
    assert troubles == []


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def test_a_chat_streams_as_text_with_its_waterfall_while_the_pools_move(start_cluster, open_page, monkeypatch):
    cluster = await start_cluster("prefill", "decode", ttft=60, tpot=30)
    reader, writer = cluster.workers
    page = await open_page(cluster)
    await expect(page.locator("#prefill-pool")).to_contain_text(reader.id)
    await expect(page.locator("#verdict")).to_contain_text("No request")

    real, length = writer.gate.model, len(await cluster.client.tokenize([{"role": "user", "content": MARKUP}]))
    reader.gate.model = writer.gate.model = ScriptedModel(length, MARKUP.encode())
    writer.gate.allow(3)
    await say(page, MARKUP)
    await expect(page.locator(".answer .text")).to_have_text("<img")
    await expect(page.locator("#decode-pool")).to_contain_text("1 request,")
    writer.gate.allow()
    await expect(page.locator(".waterfall .name")).to_have_text(["queue", "prefill", "transfer", "decode"])
    await expect(page.locator(".waterfall")).to_contain_text(f"{reader.id} → {writer.id}")
    assert await page.locator(".user, .answer .text").all_text_contents() == [MARKUP, MARKUP]
    assert await page.locator("#messages img, #messages b").count() == 0
    queue, decode = [await page.locator(f".waterfall .{name} div").bounding_box() for name in ("queue", "decode")]
    assert queue["x"] < decode["x"]
    for chart, target in (("#ttft-chart", "target 60 s"), ("#tpot-chart", "target 30 s")):
        await expect(page.locator(f"{chart} circle")).to_have_count(1)
        await expect(page.locator(chart)).to_contain_text(target)

    writer.gate.model = real
    writer.gate.allow(0)
    reader.gate.model = ScriptedModel(0, 2048 * b"x")
    await say(page, "Go on")
    await expect(page.locator(".answer .text").last).to_have_text("x")
    await page.get_by_role("button", name="Stop").click()
    await eventually(lambda: not cluster.dispatcher.active_requests)
    writer.gate.allow()
    await assert_idle(cluster.client)
    await expect(page.locator("#prefill-pool")).to_contain_text("% hits")
    await expect(page.locator("#summary")).not_to_contain_text("cache hits 0%")  # the first turn was sent again

    await say(page, "word " * 1000)
    await expect(page.locator(".answer .error")).to_contain_text("context holds")

    event = {"time": "2030-01-01T00:00:00+00:00", "text": f"{reader.id} moves {MARKUP}"}
    monkeypatch.setattr(Unsupervised, "report", lambda _: {"pools": {}, "problems": [], "events": [event]})
    reader.set_role("decode")
    await expect(page.locator("#decode-pool")).to_contain_text(reader.id)
    await expect(page.locator("#events")).to_contain_text(event["text"])
    await page.set_viewport_size({"width": 360, "height": 700})
    assert await page.evaluate("document.documentElement.scrollWidth") <= 360


async def test_it_shows_nothing_until_it_has_a_key(start_cluster, open_page):
    cluster = await start_cluster("decode", api_key=[KEY])
    page, worker_id = await open_page(cluster), cluster.workers[0].id
    for key, problem in (("wrong-key", "the API key is wrong"), ("clé ✓", "only ASCII")):
        await page.get_by_label("needs an API key").fill(key)
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("alert")).to_contain_text(problem)
        assert worker_id not in await page.content()

    await page.get_by_label("needs an API key").fill(KEY)
    await page.keyboard.press("Enter")
    await expect(page.locator("#decode-pool")).to_contain_text(worker_id)
    await page.reload()
    cluster.workers[0].gate.model = ScriptedModel(0, b"")
    await say(page, "Hello")
    await expect(page.locator(".waterfall")).to_contain_text("not needed")

    await page.get_by_role("button", name="Forget key").click()
    await page.reload()
    await expect(page.get_by_label("needs an API key")).to_be_visible()
