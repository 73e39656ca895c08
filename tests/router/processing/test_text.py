"""Text in and out of a split cluster."""

import pytest

from kvbaton import KvbatonError
from tests.support.engines import GREEDY, ScriptedModel
from tests.support.models import BOS, EOS, save_tiny_model


@pytest.fixture
def say(start_cluster):
    """The chunks of an answer in which the model writes `text`, a byte to a token."""

    async def say(text, prompt=(1, 2, 3), **sampling):
        cluster = await start_cluster("prefill", "decode")
        for worker in cluster.workers:
            worker.gate.model = ScriptedModel(len(prompt), text.encode())
        return [chunk async for chunk in cluster.client.generate(prompt, temperature=0, **sampling)]

    return say


def joined(chunks, choice=0):
    return "".join(chunk.text for chunk in chunks if chunk.choice == choice)


async def test_an_emoji_split_between_the_two_workers_arrives_whole(say):
    chunks = await say("😀 é")
    assert [chunk.text for chunk in chunks] == ["", "", "", "😀", " ", "", "é", ""]
    assert chunks[-1].timings.placement == "split"


@pytest.mark.parametrize(
    ("stop", "text", "last_token"),
    [
        ("green blue", "red ", ord("e")),
        ("red gr", "", ord("r")),
        ("blue sky", "red green blue", EOS),
        ("r", "", ord("r")),
        (["blue", "d g"], "re", ord("g")),
    ],
)
async def test_stop_strings(say, stop, text, last_token):
    chunks = await say("red green blue", stop=stop)
    assert (joined(chunks), chunks[-1].finish_reason, chunks[-1].token_ids) == (text, "stop", [last_token])


async def test_a_possible_stop_string_is_sent_when_the_length_runs_out(say):
    chunks = await say("red green blue", stop="green blue", max_tokens=9)
    assert (joined(chunks), chunks[-1].finish_reason) == ("red green", "length")


async def test_a_stop_string_does_not_count_within_min_tokens(say):
    assert joined(await say("a.b.c.d", stop=".", min_tokens=4)) == "a.b.c"


async def test_a_stop_token_ends_the_answer_without_its_text(say):
    chunks = await say("red green", stop_token_ids=[ord(" ")])
    assert (joined(chunks), chunks[-1].finish_reason, chunks[-1].usage.completion_tokens) == ("red", "stop", 4)


async def test_only_the_last_chunk_has_usage_and_each_choice_ends_once(say):
    chunks = await say("red green blue", stop="blue", n=3)
    assert [joined(chunks, choice) for choice in range(3)] == ["red green "] * 3
    assert sorted(chunk.choice for chunk in chunks if chunk.finish_reason) == [0, 1, 2]
    assert [bool(chunk.usage and chunk.timings) for chunk in chunks] == [False] * (len(chunks) - 1) + [True]
    assert len({chunk.request_id for chunk in chunks}) == 1


async def test_choices_that_meet_a_stop_string_at_different_places(start_cluster):
    client = (await start_cluster("prefill", "decode")).client
    sampling = {"n": 16, "seed": 1, "temperature": 2, "max_tokens": 30, "logit_bias": dict.fromkeys(b"abc", 100)}
    sampling["top_k"] = 3
    whole = await client.generate("x", **sampling).result()
    cut = await client.generate("x", stop="a", **sampling).result()

    assert [choice.text for choice in cut.choices] == [choice.text.partition("a")[0] for choice in whole.choices]
    lengths = {len(choice.text) for choice in cut.choices}
    assert min(lengths) == 0 and len(lengths) > 2  # some end on the prefill worker's token, and others at several steps


async def test_a_template_that_writes_its_own_bos_gets_no_second_one(start_cluster, reference):
    client = (await start_cluster("prefill", "decode")).client
    ids = [BOS, *b"user: hi", EOS, *b"assistant: "]
    for stream in (
        client.chat("hi", max_tokens=8, **GREEDY),
        client.generate("<s>user: hi</s>assistant: ", max_tokens=8, **GREEDY),
        client.generate("user: hi</s>assistant: ", max_tokens=8, **GREEDY),
        client.generate(ids, max_tokens=8, **GREEDY),
    ):
        answer = await stream.result()
        assert (answer.usage.prompt_tokens, answer.choices[0].token_ids) == (len(ids), reference.greedy(ids, 8))


async def test_a_model_with_no_chat_template_says_so_and_still_generates(start_cluster, tmp_path):
    (save_tiny_model(tmp_path) / "chat_template.jinja").unlink()
    client = (await start_cluster("decode", model=tmp_path)).client
    with pytest.raises(KvbatonError, match="no chat template"):
        await client.chat("hi").result()
    assert (await client.generate("hi", max_tokens=2, **GREEDY).result()).usage.completion_tokens == 2
