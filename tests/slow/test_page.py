"""The router's page, in headless Chromium."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from kvbaton_core.tenants import TenantFile, TenantPolicy
from router.api.http import reply
from tests.router.insight.operated import announce_adapter
from tests.support.cable import Cable
from tests.support.engines import ScriptedModel
from tests.support.in_process import Unsupervised
from tests.support.programs import need_program
from tests.support.waiting import assert_idle, eventually

pytestmark = pytest.mark.slow
KEY = "key-of-ann"
MARKUP = "<img src=x onerror=alert(1)><b>é</b> &amp;"
# Chromium looks up its maker's hosts when it starts, whatever it is told to leave out.
ONLY_LOOPBACK = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server", "--disable-quic"]
# Each piece of text whose contrast with what lies behind it is under 4.5:1, by WCAG's formula.
FAINT_TEXT = """() => {
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const linear = (value) => (value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  const luminance = ([r, g, b]) => 0.2126 * linear(r) + 0.7152 * linear(g) + 0.0722 * linear(b) + 0.05;
  const behind = (node) => {
    const colour = channels(getComputedStyle(node).backgroundColor);
    return colour[3] === 0 ? behind(node.parentElement) : colour;
  };
  const isFaded = (node) => node && (getComputedStyle(node).opacity < 1 || isFaded(node.parentElement));
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  const shown = [...document.body.querySelectorAll("*")].filter((node) => node.checkVisibility() && hasText(node));
  const inks = shown.map((node) => [node, getComputedStyle(node)[node instanceof SVGElement ? "fill" : "color"]]);
  const box = document.getElementById("prompt");
  return [...inks, [box, getComputedStyle(box, "::placeholder").color]].flatMap(([node, ink]) => {
    const ratio = luminance(channels(ink)) / luminance(behind(node));
    return Math.max(ratio, 1 / ratio) < 4.5 || isFaded(node) ? [`${node.textContent}: ${ink}`] : [];
  });
}"""
expect.set_options(timeout=20_000)


@pytest.fixture
async def open_page(start_cluster):
    """The page must ask no other address for anything, and raise no error."""
    program, troubles = need_program("chromium", "chromium-browser", "google-chrome"), []
    async with async_playwright() as playwright, AsyncExitStack() as stack:

        async def open_page(cluster, cable=None, **options):
            url = f"http://{cable.address if cable else cluster.router.record.http}/"
            browser = await playwright.chromium.launch(executable_path=program, args=ONLY_LOOPBACK)
            stack.push_async_callback(browser.close)
            page = await browser.new_page(**options)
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


async def script(cluster, question, answer):
    length = len(await cluster.client.tokenize([{"role": "user", "content": question}]))
    cluster.workers[0].gate.model = ScriptedModel(length, answer.encode())


async def assert_legible(page):
    for scheme in ("dark", "light"):
        await page.emulate_media(color_scheme=scheme)
        assert await page.evaluate(FAINT_TEXT) == []


async def test_sending_twice_gives_one_answer_with_its_code_set_as_code(start_cluster, open_page, monkeypatch):
    monkeypatch.setattr(reply, "KEEP_ALIVE_SECONDS", 0.05)
    cluster = await start_cluster("decode", ttft=60, tpot=60)
    page, gate = await open_page(cluster), cluster.workers[0].gate
    box, question = page.get_by_label("Message"), f"`{MARKUP}`"
    await expect(box).to_be_focused()

    async def double_click():
        await page.get_by_role("button", name="Send").dblclick(delay=40)

    async def two_clicks():
        place = await page.get_by_role("button", name="Send").bounding_box()
        for _ in range(2):
            await page.mouse.click(place["x"] + place["width"] / 2, place["y"] + place["height"] / 2)

    async def enter_twice():
        for _ in range(2):
            await page.keyboard.press("Enter")

    for send_twice in (double_click, two_clicks, enter_twice):
        await page.get_by_role("button", name="New chat").click()
        await script(cluster, question, f"Use `<i>`:\n\n```html\n  {MARKUP}\n```\nDone")
        gate.allow(0)
        await box.fill(question)
        await send_twice()
        await expect(page.locator(".state")).to_contain_text("Waiting for the first token")
        await expect(box).to_be_focused()
        await say(page, "And another")
        await expect(page.locator("#chat-note")).to_contain_text("Your message is kept")
        gate.allow()
        await expect(page.locator(".waterfall")).to_have_count(1)
        await expect(box).to_have_value("And another")
        assert await page.locator(".user").all_text_contents() == [question]
        assert await page.locator(".text > *").all_text_contents() == ["Use <i>:", f"  {MARKUP}", "Done"]
        assert await page.locator(".text p code, .text pre code").all_text_contents() == ["<i>", f"  {MARKUP}"]
    assert await page.locator("#messages img, #messages b, #messages i, .user code").count() == 0
    assert (await cluster.client.status())["totals"]["requests"] == 3
    await expect(page.locator("#verdict")).to_contain_text("Healthy")
    await assert_legible(page)


async def test_each_way_that_an_answer_ends_is_put_in_words(start_cluster, open_page):
    cluster = await start_cluster(ttft=60, tpot=60, max_requests=1)
    worker = await cluster.add_worker("decode", page_count=80)
    page = await open_page(cluster, viewport={"width": 1000, "height": 480})
    box, state, stop = (
        page.get_by_label("Message"),
        page.locator(".state").last,
        page.get_by_role("button", name="Stop"),
    )
    paste = 110 * "a long one\n"

    worker.gate.model = ScriptedModel(0, 2048 * b"x")
    worker.gate.allow(0)
    await say(page, paste)
    await expect(state).to_contain_text("1 s so far. The model has 1,210 characters to read first")
    assert (await page.locator(".user").bounding_box())["height"] < 200
    await stop.click()
    await expect(state).to_contain_text("Stopped before the first token")
    await expect(page.locator(".waterfall .name").first).to_have_text("queue")
    await expect(state).to_be_in_viewport()
    await expect(box).to_have_value(paste)
    await expect(box).to_be_focused()

    worker.gate.allow()
    await page.keyboard.press("Enter")
    await expect(state).to_contain_text("Cut off: the answer reached the most tokens")
    await expect(page.locator(".user")).to_have_count(1)
    await say(page, "Go on")
    await expect(state).to_contain_text("Shorten it, or start a new chat")

    await page.get_by_role("button", name="New chat").click()
    worker.gate.allow(3)
    await say(page, "Hi")
    await expect(page.locator(".text")).to_have_text("xxx")
    await stop.click()
    await expect(state).to_contain_text("Stopped, after")
    await expect(page.locator(".waterfall")).to_contain_text("3 tokens")

    async with cluster.client.generate("fills the router") as stream:
        filling = asyncio.ensure_future(stream.result())
        await eventually(lambda: cluster.dispatcher.active_requests)
        await say(page, "Room?")
        await expect(state).to_contain_text("Refused, as the cluster is overloaded")
        await expect(state).to_contain_text("try again in 1 s")
        filling.cancel()
    worker.gate.allow()
    await assert_idle(cluster.client)

    worker.gate.model = ScriptedModel(0, b"")
    cluster.dispatcher.tenants.use(TenantFile(default=TenantPolicy(requests_per_minute=1)))
    await say(page, "One")
    await expect(state).to_contain_text("empty answer")
    await say(page, "Two")
    await expect(state).to_contain_text("This key has reached its rate limit")
    await expect(box).to_have_value("Two")
    await assert_legible(page)


async def test_a_cluster_that_goes_is_not_shown_as_healthy(start_cluster, open_page, monkeypatch):
    cluster = await start_cluster("decode", "prefill", ttft=60, tpot=60)
    decode, prefill = cluster.workers
    report = Unsupervised().report() | {"pools": {"prefill": 1, "decode": 1}}
    monkeypatch.setattr(Unsupervised, "report", lambda _: report)
    await cluster.client.generate("Hello", max_tokens=2).result()
    async with Cable(cluster.router.record.http) as cable:
        page = await open_page(cluster, cable)
        state, verdict = page.locator(".state").last, page.locator("#verdict")
        await expect(verdict).to_contain_text("Healthy")
        await prefill.stop()
        await expect(verdict).to_contain_text("the prefill pool is down")
        await expect(page.locator("#state")).to_have_text("degraded")

        decode.gate.model = ScriptedModel(0, 2048 * b"x")
        decode.gate.allow(3)
        await say(page, "Hi")
        await expect(page.locator(".text")).to_have_text("xxx")
    await expect(state).to_have_text("The connection to the router was lost, so this answer is incomplete.")
    await say(page, "Anyone?")
    await expect(state).to_contain_text("The router does not answer. Check that it runs")
    await expect(page.get_by_label("Message")).to_have_value("Anyone?")
    await expect(verdict).to_contain_text("The router does not answer")
    await assert_legible(page)


async def test_the_chosen_model_gets_the_chat_and_the_figures(start_cluster, open_page, tiny_model):
    cluster = await start_cluster("decode", others={"other": tiny_model}, ttft=60, tpot=30)
    first, second = cluster.workers[0], await cluster.add_worker("decode", of="other")
    await announce_adapter(cluster, "tuned")
    page = await open_page(cluster)
    choice, pool = page.get_by_label("Model", exact=True), page.locator("#decode-pool")
    await expect(choice.locator("option")).to_have_text(["tiny", "tuned (adapter of tiny)", "other"])
    await expect(pool).to_contain_text(first.id)

    await choice.select_option("other")
    await expect(pool).to_contain_text(second.id)
    await expect(pool).not_to_contain_text(first.id)
    await say(page, "Hello")
    await expect(page.locator(".waterfall")).to_contain_text(second.id)
    await expect(page.locator("#verdict")).to_contain_text("meet their targets")
    assert await page.evaluate(FAINT_TEXT) == []

    await choice.select_option("tuned")
    await expect(page.locator("#verdict")).to_contain_text("No request")
    await expect(page.locator(".waterfall")).to_have_count(0)
    first._announcer.amend(adapters={})
    await expect(page.locator("#messages")).to_contain_text("tuned is no longer served")
    await expect(choice).to_have_value("tiny")
