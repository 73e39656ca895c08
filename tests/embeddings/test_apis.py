"""Embeddings through OpenAI's, Ollama's and kvbaton's own clients."""

import numpy as np
import ollama
import openai
import pytest

from kvbaton import KvbatonError
from router.embeddings.inputs import MAX_INPUTS, RawEmbedRequest
from tests.support.embeddings import CONTEXT, DIMENSIONS, MINILM, add_embedding_worker, reference_vectors
from tests.support.models import BOS, EOS, downloaded

TEXTS = ["one", "a second, longer text", "", "the 4th"]
TOO_LONG = "x" * (CONTEXT - 1)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.array(actual), expected, atol=tolerance, rtol=0, strict=False)
    assert np.shape(actual) == expected.shape


async def through_openai(apis, given, **options):
    answer = await apis.openai.embeddings.create(model="tiny", input=given, **options)
    assert [each.index for each in answer.data] == list(range(len(answer.data)))
    return [each.embedding for each in answer.data]


async def test_minilm_gives_the_vectors_of_sentence_transformers_through_every_client(start_apis):
    texts = ["What is a KV cache?", "Ça va très bien, 谢谢 🙂", "", "Pages pass from prefill to decode. " * 12]
    apis = await start_apis(folder := downloaded(MINILM), options={"threads": 2, "step_tokens": 512})
    *expected, truncated = reference_vectors(folder, [*texts, long := "a long document " * 200])
    close(await through_openai(apis, texts), expected := np.array(expected), 1e-3)
    close(await through_openai(apis, texts, encoding_format="float"), expected, 1e-3)
    close((await apis.ollama.embed("tiny", [*texts, long])).embeddings, np.vstack([expected, truncated]), 1e-3)
    close((await apis.grpc.embed(texts)).vectors, expected, 1e-3)


async def test_each_form_of_input_and_of_answer(apis, embedding_model):
    expected, ids = reference_vectors(embedding_model, TEXTS), [[BOS, *text.encode(), EOS] for text in TEXTS]
    close(await through_openai(apis, TEXTS[0], user="me"), expected[:1])
    close(await through_openai(apis, ids), expected)
    close(await through_openai(apis, ids[1]), expected[1:2])
    close(await through_openai(apis, TEXTS, dimensions=8), unit(expected[:, :8]))
    close((await apis.grpc.embed(map(np.array, ids), dimensions=8)).vectors, unit(expected[:, :8]))
    close((await apis.ollama.embeddings("tiny", TEXTS[1])).embedding, expected[1])
    close((answer := await apis.ollama.embed("tiny", TEXTS, keep_alive="5m")).embeddings, unit(expected))
    usage = (await apis.openai.embeddings.create(model="tiny", input=TEXTS)).usage
    assert answer.prompt_eval_count == usage.prompt_tokens == usage.total_tokens == sum(map(len, ids))
    assert (await apis.ollama.embed("tiny")).embeddings == []


async def test_a_large_request_comes_back_in_order(start_apis, embedding_model):
    apis = await start_apis(workers=2, options={"threads": 2, "step_tokens": 512})
    texts = [str(number) * (number % 7) for number in range(700)]
    close(await through_openai(apis, texts, encoding_format="float"), reference_vectors(embedding_model, texts))
    assert all(worker.batches for worker in apis.cluster.workers)


async def test_a_long_input_is_refused_or_cut_as_each_api_has_it(apis, embedding_model):
    huge, problem = TOO_LONG * 1000, f"input 1 has {CONTEXT + 1} tokens, and the model reads {CONTEXT}"
    with pytest.raises(openai.BadRequestError, match=problem) as refusal:
        await through_openai(apis, ["fine", TOO_LONG])
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(ollama.ResponseError, match=problem):
        await apis.ollama.embed("tiny", ["fine", TOO_LONG], truncate=False)
    with pytest.raises(KvbatonError, match=f"input 0 has {len(huge)} characters"):
        await apis.grpc.embed(huge)
    assert not apis.cluster.workers[0].batches

    whole, start = reference_vectors(embedding_model, [huge, "xxx"])[:, None]
    close(await through_openai(apis, TOO_LONG[1:]), whole)
    close((await apis.grpc.embed(huge, truncate=True)).vectors, whole)
    close((await apis.ollama.embed("tiny", huge)).embeddings, unit(whole))
    close(await through_openai(apis, huge, extra_body={"truncate_prompt_tokens": -1}), whole)
    close(await through_openai(apis, huge, extra_body={"truncate_prompt_tokens": 5}), start)


async def test_bad_requests_name_their_fault(apis):
    for fields, status, words in (
        ({"input": None}, 400, "input"),
        ({"input": []}, 400, f"from 1 to {MAX_INPUTS} inputs (got 0)"),
        ({"input": ["a"] * (MAX_INPUTS + 1)}, 400, f"(got {MAX_INPUTS + 1})"),
        ({"input": ["a", [1]]}, 400, "all texts or all lists"),
        ({"input": [[1], []]}, 400, "input 1 has no tokens"),
        ({"input": [[9906, 1917]]}, 400, "check_embedding_ctx_length=False"),
        ({"input": [-1]}, 400, "token id -1"),
        *(({"input": given}, 400, "input should be") for given in (5, [1.5], [[True]], [10**30], {"a": 1}, [[["a"]]])),
        ({"dimensions": 0}, 400, f"from 1 to {DIMENSIONS}"),
        ({"dimensions": DIMENSIONS + 1}, 400, f"from 1 to {DIMENSIONS}"),
        ({"encoding_format": "int8"}, 400, "encoding_format"),
        ({"truncate_prompt_tokens": 1}, 400, "2 special tokens"),
        ({"model": "another"}, 404, "another"),
    ):
        answer = await apis.http.post("/v1/embeddings", json={"input": "a"} | fields)
        assert answer.status_code == status and words in answer.json()["error"]["message"], fields
    for given in (None, b"bytes", [], float("nan")):
        with pytest.raises(KvbatonError, match="input 1 should be a text or a list of token ids"):
            await apis.grpc.embed(["a", given])
    assert not apis.cluster.workers[0].batches


async def test_an_answer_that_a_message_cannot_hold_is_refused_before_the_work(apis):
    form = apis.cluster.workers[0].record.embedding
    assert RawEmbedRequest(["a"] * 3, dimensions=4, most_values=12).width(form) == 4
    with pytest.raises(KvbatonError, match="one message holds 3 vectors of 4 values"):
        RawEmbedRequest(["a"] * 4, dimensions=4, most_values=12).width(form)


async def test_beside_a_chat_model_each_call_finds_a_model_for_its_task(start_cluster, embedding_model):
    cluster = await start_cluster("decode", others={"vectors": (embedding_model, {"task": "embed"})})
    await add_embedding_worker(cluster, of="vectors")
    assert (await cluster.client.embed("a text")).model == "vectors"
    assert (await cluster.client.generate("a text", max_tokens=1).result()).usage.completion_tokens == 1
    with pytest.raises(KvbatonError, match="vectors"):
        await cluster.client.embed("a text", model="tiny")
    with pytest.raises(KvbatonError, match="tiny"):
        await cluster.client.generate("a text", model="vectors").result()
