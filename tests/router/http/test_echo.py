"""`echo` with `logprobs`: the prompt's log probabilities in a text completion, as evaluation tools ask for them."""

import openai
import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support.engines import B, prompt_of
from tests.support.models import BOS, VOCAB_SIZE, save_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of /v1/completions

SCORED = {"model": "tiny", "echo": True, "logprobs": 2, "temperature": 0, "extra_body": {"ignore_eos": True}}
FIELDS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")


def assert_as_transformers(choice, tokens, reference):
    rows = reference.logprobs(tokens)
    own = [row[token] for row, token in zip(rows, tokens[1:], strict=True)]
    assert choice.logprobs.token_logprobs == pytest.approx([None, *own], abs=1e-3)
    first, *tops = choice.logprobs.top_logprobs
    assert first is None
    for top, row, chosen in zip(tops, rows, own, strict=True):
        assert sorted(top.values()) == pytest.approx(sorted({*sorted(row)[-2:], chosen}), abs=1e-3)


@pytest.mark.parametrize("placement", ["split", "colocated"])
async def test_the_values_are_transformers_cached_or_not(start_apis, reference, placement):
    apis, prompt = await start_apis(placement=placement), prompt_of(150, "echo")
    for _ in range(2):
        answer = await apis.openai.completions.create(prompt=prompt, max_tokens=3, n=2, **SCORED)
        for choice in answer.choices:
            assert_as_transformers(choice, prompt + reference.greedy(prompt, 3), reference)
        assert (answer.usage.prompt_tokens_details.cached_tokens, answer.timings["placement"]) == (0, placement)
        await apis.cluster.index_catches_up()

    plain = await apis.openai.completions.create(model="tiny", prompt=prompt, max_tokens=3)
    assert plain.usage.prompt_tokens_details.cached_tokens == 150 // B * B


@pytest.mark.parametrize("max_tokens", [0, 3])
@pytest.mark.parametrize("prompts", [["naïve ☃ " * 20, "b"], [[7], prompt_of(140, "stream")]], ids=["text", "ids"])
async def test_a_streamed_batch_adds_up_to_the_whole_one(apis, prompts, max_tokens):
    request = {"prompt": prompts, "max_tokens": max_tokens, "n": 2} | SCORED
    whole = await apis.openai.completions.create(**request)
    stream = await apis.openai.completions.create(stream=True, stream_options={"include_usage": True}, **request)
    *chunks, last = [chunk async for chunk in stream]

    assert (last.usage, whole.usage.completion_tokens) == (whole.usage, 4 * max_tokens)
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        tokens, chosen, tops, offsets = (
            [each for part in parts if part.logprobs for each in getattr(part.logprobs, name)] for name in FIELDS
        )
        assert (tokens, offsets) == (choice.logprobs.tokens, choice.logprobs.text_offset)
        assert chosen == pytest.approx(choice.logprobs.token_logprobs, abs=1e-4)
        assert [top and top.keys() for top in tops] == [top and top.keys() for top in choice.logprobs.top_logprobs]


@pytest.mark.parametrize(
    ("prompt", "text", "offsets"),
    [
        ("aé☃b", "aé☃b", [0, 0, 1, 2, 2, 3, 3, 3]),  # the tokenizer adds a first token, which has no text
        ("<s>ab", "<s>ab", [0, 3, 4]),
        ([BOS, *"aé".encode(), 0x80, 0xE2, ord("b")], "<s>aé\ufffd\ufffdb", [0, 3, 4, 5, 5, 6, 7]),
    ],
)
async def test_offsets_point_into_the_echoed_text_and_carry_on_into_the_answer(apis, prompt, text, offsets):
    answer = await apis.openai.completions.create(prompt=prompt, max_tokens=2, logit_bias={ord("z"): 100}, **SCORED)
    (choice,) = answer.choices
    assert (choice.text, choice.logprobs.text_offset) == (text + "zz", [*offsets, len(text), len(text) + 1])
    assert (choice.logprobs.tokens[0], choice.logprobs.tokens[-3:]) == ("<s>", ["b", "z", "z"])


async def test_a_sentencepiece_model_keeps_its_spaces_and_the_prompt_as_it_was_sent(start_apis, tmp_path):
    words = ["<s>", "▁the", "the", "▁café", "▁sea"]
    words += [f"filler{number}" for number in range(VOCAB_SIZE - len(words))]
    tokenizer = Tokenizer(models.Unigram([(word, -1.0) for word in words], unk_id=len(words) - 1))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>").save_pretrained(save_tiny_model(tmp_path))
    apis, prompt = await start_apis(model=tmp_path), "the cafe\u0301 seathe"

    (choice,) = (
        await apis.openai.completions.create(prompt=prompt, max_tokens=2, logit_bias={1: 100}, **SCORED)
    ).choices
    assert choice.text == prompt + " the the"
    assert choice.logprobs.tokens == ["<s>", " the", " café", " sea", "the", " the", " the"]
    assert choice.logprobs.text_offset[:3] + choice.logprobs.text_offset[4:] == [0, 0, 3, 13, 16, 20]


@pytest.mark.parametrize("max_tokens", [0, 1])
async def test_a_prompt_may_leave_room_for_just_one_token(apis, reference, max_tokens):
    prompt = prompt_of(apis.cluster.dispatcher.model.context_len - 1, "full")
    answer = await apis.openai.completions.create(prompt=[prompt], max_tokens=max_tokens, **SCORED)
    assert_as_transformers(answer.choices[0], prompt + reference.greedy(prompt, max_tokens), reference)
    assert (answer.choices[0].finish_reason, answer.usage.total_tokens) == ("length", len(prompt) + max_tokens)
    with pytest.raises(openai.BadRequestError, match=f"{len(prompt) + 1} tokens"):
        await apis.openai.completions.create(prompt=[*prompt, 1], max_tokens=max_tokens, **SCORED)


async def test_vllms_field_gives_ids_and_ranks_with_no_echo(apis, reference):
    best = reference.greedy([5], 1)[0]
    prompt = [5, best, int(reference.logits([5, best])[-1].argmin())]
    body = {"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 1}
    (choice,) = (await apis.http.post("/v1/completions", json=body)).json()["choices"]

    first, second, third = choice["prompt_logprobs"]
    assert (choice["text"], choice["logprobs"], first) == ("", None, None)
    assert [(name, entry["rank"]) for name, entry in second.items()] == [(str(best), 1)]
    assert [entry["rank"] for entry in third.values()] == [None, 1]
    assert third[str(prompt[2])]["logprob"] == pytest.approx(reference.logprobs(prompt)[1].min(), abs=1e-3)


async def test_a_whole_answer_too_large_to_put_together_is_refused_before_any_work(apis):
    with pytest.raises(openai.BadRequestError, match="5376000 prompt log probabilities, and the limit is 4000000"):
        await apis.openai.completions.create(prompt=[1] * 2000, n=128, **SCORED | {"logprobs": 20})
    assert [worker.loop.stats.steps for worker in apis.cluster.workers] == [0, 0]


async def test_bad_options_beside_echo_are_named(apis):
    for given, named in (
        ({"n": 10**400}, "n should be"),
        ({"n": "two"}, "n should be"),
        ({"logprobs": 10**9}, "logprobs should be"),
        ({"max_tokens": 0, "min_tokens": 1}, "_tokens"),
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [2**32 - 1, 1]}, "ids go from 0"),
    ):
        answer = await apis.http.post("/v1/completions", json={"prompt": "a", "echo": True, "logprobs": 1} | given)
        assert (answer.status_code, named in answer.text) == (400, True), answer.text


async def test_a_choice_names_the_stop_string_that_ended_it(apis):
    apis.recite("one, two. three")
    request = {"model": "tiny", "stop": ["!", ". t"], "max_tokens": 20}
    (whole,) = (await apis.openai.completions.create(prompt="count", **request)).choices
    assert (whole.text, whole.stop_reason) == ("one, two", ". t")

    for stop, expected in (([","], ","), (["!"], None)):
        apis.recite("one, two")
        messages = [{"role": "user", "content": f"count {stop}"}]
        stream = await apis.openai.chat.completions.create(messages=messages, stream=True, **request | {"stop": stop})
        *_, last = [chunk.choices[0] async for chunk in stream]
        assert (last.finish_reason, last.stop_reason) == ("stop", expected)
