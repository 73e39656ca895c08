"""Images through each official client, as far as the prompt and the files that a worker is given."""

import asyncio
import base64
import json

import anthropic
import openai
import pytest
from redis import Redis

from kvbaton import KvbatonError
from kvbaton_core.errors import invalid
from kvbaton_core.tenants import TenantFile, TenantPolicy
from router.processing.images import MAX_IMAGES
from tests.router.http.test_stored_responses import stored_keys
from tests.router.processing.test_images import png_header
from tests.support.chat_models import real_template, save_chat_model

FIRST, SECOND = png_header(1, 1), png_header(2, 2)
TOKENS_EACH = 20


def encoded(file):
    return base64.b64encode(file).decode()


def url(file):
    return f"data:image/png;base64,{encoded(file)}"


def parts(api, *given):
    text_type = "input_text" if api == "responses" else "text"
    image = {
        "openai": lambda file: {"type": "image_url", "image_url": {"url": url(file), "detail": "low"}},
        "responses": lambda file: {"type": "input_image", "image_url": url(file), "detail": "auto"},
        "anthropic": lambda file: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": encoded(file)},
        },
    }[api]
    return [{"type": text_type, "text": each} if isinstance(each, str) else image(each) for each in given]


def user(content):
    return [{"role": "user", "content": content}]


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return save_chat_model(folder, real_template("smolvlm"), ["<image>"], vision_config={"image_size": 8})


@pytest.fixture
async def apis(start_apis, vision_model, tiny_model):
    """In `apis.asked` is each prompt, with its files, that a worker's processor would have been given."""
    apis = await start_apis(model=vision_model, stored_responses="1MiB", others={"blind": tiny_model})
    validator, apis.asked = apis.cluster.dispatcher.model.validator, []
    placeholder = validator.tokenizer.backend.token_to_id("<image>")

    async def expand(prompt, files, tenant):
        apis.asked.append((validator.tokenizer.decode(prompt), list(files)))
        return [token for token in prompt for _ in range(TOKENS_EACH if token == placeholder else 1)], ()

    validator.expand_images = expand
    return apis


async def test_every_api_gives_one_prompt_with_its_images_in_place_and_counts_them(apis, tmp_path):
    given = ["Is é", FIRST, "like", SECOND, "?"]
    chat, responses, messages = (user(parts(api, *given)) for api in ("openai", "responses", "anthropic"))
    (path := tmp_path / "first.png").write_bytes(FIRST)
    claude = await apis.anthropic.messages.create(model="", messages=messages, max_tokens=1)
    counts = [
        claude.usage.input_tokens + claude.usage.cache_read_input_tokens,
        (await apis.anthropic.messages.count_tokens(model="", messages=messages)).input_tokens,
        (await apis.openai.chat.completions.create(model="", messages=chat, max_tokens=1)).usage.prompt_tokens,
        (await apis.openai.responses.create(input=responses, max_output_tokens=1)).usage.input_tokens,
        (await apis.openai.responses.input_tokens.count(input=responses)).input_tokens,
        (await apis.http.post("/tokenize", json={"messages": chat})).json()["count"],
        (await apis.grpc.chat(user(given), max_tokens=1).result()).usage.prompt_tokens,
        len(await apis.grpc.tokenize(user([given[0], path, *given[2:]]))),
        len(await apis.grpc.tokenize(chat)),
    ]
    prompt = "<|im_start|>User: Is é<image>like<image>?<end_of_utterance>\nAssistant:"
    assert apis.asked == [(prompt, [FIRST, SECOND])] * len(counts)
    assert set(counts) == {len(prompt.replace("<image>", "").encode()) + 2 * TOKENS_EACH}

    apis.asked.clear()
    with_images = [{"role": "user", "content": "Why?", "images": [FIRST, path]}]
    await apis.ollama.chat("tiny", with_images, options={"num_predict": 1})
    await apis.ollama.generate("tiny", "Why?", images=[FIRST, path], options={"num_predict": 1})
    await apis.grpc.tokenize([with_images[0] | {"images": [encoded(FIRST), path]}])
    assert apis.asked == [("<|im_start|>User:<image><image>Why?<end_of_utterance>\nAssistant:", [FIRST, FIRST])] * 3

    room = apis.cluster.dispatcher.model.context_len - counts[0]
    with pytest.raises(KvbatonError, match=f"the prompt has {counts[0]} tokens and max_tokens is {room + 1}"):
        await apis.grpc.chat(user(given), max_tokens=room + 1).result()


async def test_an_agents_screenshots_stay_with_their_results_and_in_stored_conversations(apis):
    calls = [{"type": "tool_use", "id": id_, "name": "look", "input": {}} for id_ in "ab"]
    results = [  # in another order than their calls
        {"type": "tool_result", "tool_use_id": "b", "content": parts("anthropic", SECOND), "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": parts("anthropic", "Seen", FIRST)},
    ]
    messages = [*user("Look at <image>"), {"role": "assistant", "content": calls}, *user(results)]
    await apis.anthropic.messages.create(model="", messages=messages, max_tokens=1)
    prompt, files = apis.asked.pop()
    assert (prompt.count("<image>"), files) == (2, [FIRST, SECOND])
    assert 0 < prompt.index("Seen<image>") < prompt.index("Error: <image>")

    responses = apis.openai.responses
    items = [
        *user(parts("responses", FIRST)),
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": parts("responses", "Seen", SECOND)},
    ]
    first = await responses.create(input=items, max_output_tokens=1)
    (key,) = stored_keys(settings := apis.cluster.settings)
    with Redis.from_url(settings.redis_url) as redis:
        assert json.loads(redis.get(key))["version"] == 2
    await responses.create(input="And now?", previous_response_id=first.id, max_output_tokens=1)
    (earlier, _), (later, files) = apis.asked
    assert (later.startswith(earlier), "Seen<image>" in later, files) == (True, True, [FIRST, SECOND])
    stored = (await apis.http.get(f"/v1/responses/{first.id}/input_items?order=asc")).json()["data"]
    assert (stored[0]["content"], stored[2]["output"]) == (items[0]["content"], items[2]["output"])

    too_many = user(parts("responses", FIRST)) * MAX_IMAGES + user(parts("responses", SECOND))
    with pytest.raises(openai.BadRequestError, match="context length is exceeded: the chat has 65 images"):
        await responses.create(input=too_many, max_output_tokens=1)
    await responses.create(input=too_many, max_output_tokens=1, truncation="auto")
    assert apis.asked[-1][1][-2:] == [FIRST, SECOND]


async def test_a_refused_screenshot_has_the_words_at_which_agents_drop_it(apis):
    async def refuse(*_):
        raise invalid("image 1 cannot be read: it is cut off", "messages")

    await apis.cluster.add_worker("decode", of="blind")
    apis.cluster.dispatcher.model.validator.expand_images = refuse
    for model, file, cause in [
        ("blind", FIRST, "takes no images"),
        ("", b"<svg/>", "not a PNG"),
        ("", FIRST, "cut off"),
    ]:
        call = {"type": "function_call", "call_id": "a", "name": "view_image", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "a", "output": parts("responses", file)}
        words = "The image data you provided does not represent a valid image"
        with pytest.raises(openai.BadRequestError, match=f"{words}.*{cause}"):
            await apis.openai.responses.create(model=model, input=[*user("Look"), call, output], stream=True)
        with pytest.raises(anthropic.BadRequestError, match=f"Could not process image.*{cause}"):
            await apis.anthropic.messages.create(model=model, messages=user(parts("anthropic", file)), max_tokens=1)


async def test_counting_the_tokens_of_images_is_within_a_tenants_limits(apis):
    apis.cluster.dispatcher.tenants.use(TenantFile(default=TenantPolicy(requests_per_minute=1)))
    shown = user(parts("responses", FIRST))
    await apis.openai.responses.create(input=shown * 2, max_output_tokens=1, truncation="auto")  # one request
    assert (await apis.http.post("/v1/responses/input_tokens", json={"input": shown})).status_code == 429
    assert (await apis.http.post("/v1/responses/input_tokens", json={"input": "Hi"})).status_code == 200


async def test_no_url_is_fetched_and_a_model_that_takes_no_images_says_so(apis):
    visits = []
    async with await asyncio.start_server(lambda _, writer: visits.append(writer), "127.0.0.1") as server:
        link = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/cat.png"
        for route, body in [
            ("/v1/chat/completions", {"messages": user([{"type": "image_url", "image_url": {"url": link}}])}),
            ("/v1/responses", {"input": user([{"type": "input_image", "image_url": link}])}),
            ("/v1/responses", {"input": user([{"type": "input_image", "file_id": "file-1"}])}),
            ("/v1/messages", {"messages": user([{"type": "image", "source": {"type": "url", "url": link}}])}),
            ("/v1/messages", {"messages": user([{"type": "image", "source": {"type": "file", "file_id": "f"}}])}),
            ("/api/chat", {"messages": [{"role": "user", "images": [link]}]}),
        ]:
            reply = await apis.http.post(route, json=body | ({"max_tokens": 1} if "messages" in route else {}))
            assert (reply.status_code, "the server fetches no URL" in reply.text) == (400, True), reply.text
    for body, cause in [
        ({"images": ["cat.png"]}, "images.0 should be an image file's bytes in base64"),
        ({"images": [encoded(b"text")]}, "image 1 is not a PNG"),
        ({"images": [encoded(FIRST)], "raw": True}, "images needs a chat template, and raw is set"),
    ]:
        assert cause in (await apis.http.post("/api/generate", json={"prompt": "Hi"} | body)).json()["error"]
    assert not visits and not apis.asked

    await apis.cluster.add_worker("decode", of="blind")
    with pytest.raises(KvbatonError, match="blind takes no images: it is not a vision model"):
        await apis.grpc.chat(user([FIRST]), model="blind").result()

    async def listed():
        shown = [await apis.ollama.show(name) for name in ("tiny", "blind")]
        models = await apis.grpc.list_models()
        return ["vision" in each.capabilities for each in shown], [each.takes_images for each in models]

    model = apis.cluster.dispatcher.model
    assert await listed() == ([False, False], [False, False])  # as its workers say
    for worker in model.directory.usable():
        worker.connection.takes_images = True
    assert await listed() == ([True, False], [True, False])
    model.validator.expand_images = None
    with pytest.raises(KvbatonError, match="tiny takes no images: the built-in engine reads only text"):
        await apis.grpc.tokenize(user([FIRST]))
