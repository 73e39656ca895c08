"""Requests with images among real workers, whose processor is a stand-in. tests/vllm has the real one."""

import os

import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from kvbaton_core.hashing import image_hash
from kvbaton_core.jobs import Image, Job, Sampling, Token
from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES
from router.lifecycle.images import expand_images
from tests.router.scheduling.test_auto import measured_cluster
from tests.support.chat_models import chat_tokenizer, real_template, save_chat_model
from tests.support.engines import GREEDY, B, make_engine
from tests.support.images import StandInProcessor, picture
from tests.support.tiers import replace_workers
from tests.support.waiting import eventually

TOKENS = 6 * B  # of each image
RED, BLUE = (picture(colour, (TOKENS, 8)) for colour in ("red", "blue"))
PLACEHOLDER = chat_tokenizer("", ["<image>"]).convert_tokens_to_ids("<image>")


@pytest.fixture(scope="module")
def vision_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    return save_chat_model(folder, real_template("smolvlm"), ["<image>"], vision_config={"image_size": 8})


@pytest.fixture
def start(start_cluster, vision_model, monkeypatch):
    """Starts clusters whose workers take images, but for those added with `sees=False`."""

    def make(folder, sees=True, **options):
        engine = make_engine(folder, **options)
        engine.image_processor = StandInProcessor(PLACEHOLDER) if sees else None
        return engine

    monkeypatch.setattr("tests.support.in_process.make_engine", make)
    return lambda *roles, **settings: start_cluster(*roles, model=vision_model, **settings)


def chat(*parts):
    return [{"role": "user", "content": ["Some words that come before the picture: ", *parts]}]


def ask(client, *parts, max_tokens=4):
    return client.chat(chat(*parts), max_tokens=max_tokens, **GREEDY)


async def text_before_the_image(cluster):
    return (await cluster.client.tokenize(chat(RED))).index(PLACEHOLDER) // B * B


async def test_a_repeated_image_is_a_hit_on_both_workers_and_in_the_index_and_another_is_not(start):
    cluster = await start("prefill", "decode")
    red, blue, again = [await ask(cluster.client, each, "What is it?").result() for each in (RED, BLUE, RED)]
    length, shared = red.usage.prompt_tokens, await text_before_the_image(cluster)

    assert shared > 0
    assert [each.usage.cached_tokens for each in (red, blue, again)] == [0, shared, (length - 1) // B * B]
    assert red.timings.transfer_bytes > blue.timings.transfer_bytes > again.timings.transfer_bytes
    assert cluster.workers[1].decode.stats.transfers_failed == 0

    await cluster.add_worker("prefill")
    await cluster.add_worker("decode")
    await cluster.index_catches_up()
    cluster.dispatcher.model.directory.workers[cluster.workers[0].id].others_prefill_load = TOKENS // 2
    assert (await ask(cluster.client, BLUE, "And this?").result()).usage.cached_tokens >= shared + TOKENS


async def test_a_tier_restores_an_image_and_its_answer_for_that_image_alone(start, tmp_path):
    cluster = await start("decode", kv_store=str(tmp_path))
    first = await ask(cluster.client, RED).result()
    restored = []
    for each in (BLUE, RED):
        await replace_workers(cluster, "decode")
        restored.append((await ask(cluster.client, each).result()).timings.restored_n)

    assert restored == [await text_before_the_image(cluster), (first.usage.prompt_tokens - 1) // B * B]


async def test_a_prefix_with_an_image_is_fetched_from_a_busy_worker(start):
    cluster = await measured_cluster(start, "decode", "decode")
    first = await ask(cluster.client, RED, RED, RED, "What?").result()
    await cluster.index_catches_up()
    warm = cluster.dispatcher.model.directory.workers[first.timings.decode_worker]
    warm.streams += 20
    second = await ask(cluster.client, RED, RED, RED, BLUE).result()
    warm.streams -= 20

    assert second.timings.decode_worker != first.timings.decode_worker
    assert second.timings.fetched_n == second.timings.cache_n > 2 * TOKENS


async def test_a_worker_that_takes_no_images_gets_none_even_after_a_loss(start):
    cluster = await start("prefill", "decode")
    calm, lost = await ask(cluster.client, RED, max_tokens=12).result(), cluster.workers[1]
    blind = [await cluster.add_worker(role, sees=False) for role in ("prefill", "decode")]
    lost.gate.allow(3)
    stream = ask(cluster.client, RED, max_tokens=12)
    await eventually(lambda: lost.gate.waiting)
    await lost.stop()
    answer = await stream.result()

    assert (answer.choices, answer.timings.migrations) == (calm.choices, 1)
    assert [worker.loop.stats.steps for worker in blind] == [0, 0]


async def test_with_no_worker_that_takes_images_they_are_refused_and_text_is_served(start):
    cluster = await start()
    await cluster.add_worker("decode", sees=False)
    with pytest.raises(KvbatonError, match="take no images") as refusal:
        await ask(cluster.client, RED).result()

    assert refusal.value.code is StatusCode.INVALID_ARGUMENT
    assert (await ask(cluster.client, "Text.").result()).usage.completion_tokens == 4


async def test_a_file_that_does_not_decode_is_the_requests_error(start):
    cluster = await start("prefill", "decode")
    with pytest.raises(KvbatonError, match="image 2 cannot be read") as refusal:
        await ask(cluster.client, RED, BLUE[: len(BLUE) // 2]).result()

    assert (refusal.value.code, refusal.value.field) == (StatusCode.INVALID_ARGUMENT, "messages")


async def test_one_prefill_worker_reads_a_conversations_images_and_another_if_it_fails(start, monkeypatch):
    cluster = await start("prefill", "prefill", "decode")
    processors = [worker.loop.engine.image_processor for worker in cluster.workers]
    for turns in range(4):
        await cluster.client.tokenize(chat(RED, *[BLUE] * turns))
    assert [each.calls for each in processors] in ([4, 0, 0], [0, 4, 0])

    monkeypatch.setattr(max(processors, key=lambda each: each.calls), "expand", None)
    assert (await cluster.client.tokenize(chat(RED))).count(PLACEHOLDER) == TOKENS
    assert [each.calls for each in processors] in ([4, 1, 0], [1, 4, 0])


async def test_a_worker_takes_a_job_that_is_larger_than_any_request_and_tenants_share_no_image(start):
    cluster = await start("prefill")
    directory, large = cluster.dispatcher.model.directory, RED + os.urandom(MAX_MESSAGE_BYTES)
    prompt, (image,) = await expand_images(directory, [1, PLACEHOLDER, 2], [large], "tenant")
    calls = directory.usable()[0].connection.prefill(Job("large", prompt, Sampling(1), images=(image,)))
    while not isinstance((await anext(calls))[-1], Token):
        pass
    await calls.aclose()

    assert image == Image(image_hash(large, "tenant"), large, 1, 1 + TOKENS)
    assert image.hash != image_hash(large, "another")
