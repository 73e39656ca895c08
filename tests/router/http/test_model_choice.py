"""Every API answers with the model or the adapter that a request names, and lists them all."""

import asyncio
from dataclasses import replace

import openai
import pytest

from kvbaton import KvbatonError
from kvbaton_core.adapters import Adapter
from kvbaton_core.decisions.calibration import read_calibrations
from kvbaton_core.errors import SetupError
from router.decisions.decider import Decider
from router.decisions.plan import RawDecisionRequest
from tests.router.decisions.test_calibration import CALIBRATION, save
from tests.support.adapters import save_adapter
from tests.support.chat_models import QWEN, save_chat_model
from tests.support.decisions import TEAM
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "Hi"}]
GREEDY = {"temperature": 0, "max_tokens": 6}
OTHER_TEMPLATE = "Other " + QWEN
SPELLINGS = {"": "tiny", "Legal:latest": "legal", "second": "other"}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    other = save_chat_model(tmp_path_factory.mktemp("other"), OTHER_TEMPLATE, seed=1, max_position_embeddings=200)
    adapter = Adapter.open("legal", save_adapter(tmp_path_factory.mktemp("legal"), tiny_model))
    return other, adapter


@pytest.fixture
async def apis(start_apis, folders, tiny_model):
    other, adapter = folders
    vectors = tiny_model, {"task": "embed", "idle_seconds": 60}
    others = {"other": (other, {"served_model_name": ["other", "second"]}), "vectors": vectors}
    apis = await start_apis(others=others)
    for worker in apis.cluster.workers:
        await worker.loop.add_adapter(adapter)
        worker.amend(adapters={"legal": adapter.hash})
    known = apis.cluster.dispatcher.model.directory.workers.values()
    await eventually(lambda: all(each.record.adapters for each in known))
    await apis.cluster.add_worker("decode", of="other")
    return apis


async def test_each_api_answers_with_the_named_model_or_adapter(apis):
    texts, prompts = {}, {}
    for asked, name in SPELLINGS.items():
        own = await apis.grpc.chat(HI, model=asked, **GREEDY).result()
        texts[name], prompts[name] = own.text, await apis.grpc.tokenize(HI, model=asked)
        chat = await apis.openai.chat.completions.create(model=asked, messages=HI, **GREEDY)
        echoed = {"model": asked, "prompt": prompts[name], "echo": True}
        completion = (await apis.http.post("/v1/completions", json=echoed | GREEDY)).json()
        response = await apis.openai.responses.create(model=asked, input=HI, temperature=0, max_output_tokens=6)
        message = await apis.anthropic.messages.create(
            model=asked, messages=HI, max_tokens=6, extra_body={"temperature": 0}
        )
        ollama = await apis.ollama.generate(name, "Hi", options={"temperature": 0, "num_predict": 6})
        assert {completion["model"], *(each.model for each in (chat, response, message, ollama))} == {name}
        answers = chat.choices[0].message.content, response.output_text, message.content[0].text, ollama.response
        assert set(answers) == {own.text}

        prompt = await apis.grpc.detokenize(prompts[name], model=asked)
        assert completion["choices"][0]["text"] == prompt + own.text
        over_http = await apis.http.post("/detokenize", json={"model": asked, "tokens": prompts[name]})
        assert over_http.json() == {"prompt": prompt}
        counts = [
            own.usage.prompt_tokens,
            (await apis.http.post("/tokenize", json={"model": asked, "messages": HI})).json()["count"],
            (await apis.anthropic.messages.count_tokens(model=asked, messages=HI)).input_tokens,
            (await apis.openai.responses.input_tokens.count(model=asked, input=HI)).input_tokens,
        ]
        assert set(counts) == {len(prompts[name])}
    assert len(set(texts.values())) == 3
    assert prompts["tiny"] == prompts["legal"] != prompts["other"]
    lengths = [len(await apis.grpc.tokenize("<think>", model=name, add_special_tokens=False)) for name in texts]
    assert lengths == [7, 7, 1]

    with pytest.raises(openai.BadRequestError, match="the context holds 200"):
        await apis.openai.chat.completions.create(model="other", messages=HI, max_tokens=200)
    with pytest.raises(openai.BadRequestError, match="vectors"):
        await apis.openai.responses.create(model="vectors", input=HI)


async def test_every_list_has_all_models_and_adapters(apis):
    names = ["tiny", "legal", "other", "vectors"]
    cards = (await apis.openai.models.list()).data
    assert [card.id for card in cards] == [card.id for card in (await apis.anthropic.models.list()).data] == names
    assert (cards[1].parent, cards[2].max_model_len) == ("tiny", 200)
    assert [await apis.openai.models.retrieve(asked) for asked in ("Legal:latest", "second")] == cards[1:3]
    assert (await apis.anthropic.models.retrieve("legal")).id == "legal"
    assert [(each.name, each.aliases, each.task, each.parent) for each in await apis.grpc.list_models()] == [
        ("tiny", [], "generate", ""),
        ("legal", [], "generate", "tiny"),
        ("other", ["second"], "generate", ""),
        ("vectors", [], "embed", ""),
    ]

    tags, tagged = (await apis.ollama.list()).models, [f"{name}:latest" for name in names]
    assert ([each.model for each in tags], len({each.digest for each in tags[:3]})) == (tagged, 3)
    assert [each.model for each in (await apis.ollama.ps()).models] == tagged[:3]  # the last is idle
    _, legal, other, vectors = [await apis.ollama.show(name) for name in tagged]
    assert (legal.details.parent_model, other.template, vectors.capabilities) == (
        "tiny:latest",
        OTHER_TEMPLATE,
        ["embedding"],
    )


async def test_a_calibration_is_for_one_model_or_adapter(apis, tmp_path):
    plain = {name: await apis.grpc.decide("x", {"team": TEAM}, model=asked) for asked, name in SPELLINGS.items()}
    assert [each.model for each in plain.values()] == list(plain)
    assert len({tuple(each.answers["team"].probabilities.values()) for each in plain.values()}) == 3
    for name in ("legal", "other"):  # both with the same id and question
        (tmp_path / name).mkdir()
        save(tmp_path / name, model=name, model_fingerprint=plain[name].model_fingerprint)
    calibrations = read_calibrations(map(str, tmp_path.iterdir()))

    async def is_calibrated(calibrations, name, **options):
        raw = RawDecisionRequest("x", {"team": CALIBRATION.question}, name, **options)
        return (await Decider(apis.cluster.dispatcher, calibrations).decide(raw, "")).answers["team"].calibrated

    assert [await is_calibrated(calibrations, name) for name in plain] == [False, True, True]
    outdated = [replace(CALIBRATION, model="legal", model_fingerprint=plain["legal"].model_fingerprint + "0")]
    with pytest.raises(KvbatonError, match="its calibration was made for legal with other weights"):
        await is_calibrated(outdated, "legal")
    assert not await is_calibrated(outdated, "legal", calibrated=False)


async def test_a_decision_keeps_the_adapter_that_its_calibration_was_chosen_for(apis, monkeypatch):
    dispatcher = apis.cluster.dispatcher
    before, stream = await apis.grpc.decide("x", {"team": TEAM}, model="legal"), dispatcher.stream

    def replace_and_stream(*arguments):
        monkeypatch.setattr(type(dispatcher.model.directory.adapters), "current", lambda *_: ("legal", "replaced"))
        return stream(*arguments)

    monkeypatch.setattr(dispatcher, "stream", replace_and_stream)
    after = await apis.grpc.decide("x", {"team": TEAM}, model="legal")
    assert after.answers["team"].probabilities == pytest.approx(before.answers["team"].probabilities, abs=1e-5)


async def test_the_calibration_of_a_model_that_did_not_load_harms_no_other(start_cluster):
    dispatcher = (await start_cluster()).dispatcher
    dispatcher.catalog.missing = {"broken": "broken is not loaded"}
    Decider(dispatcher, [replace(CALIBRATION, model="broken", model_fingerprint="its own")])
    with pytest.raises(SetupError, match="made for tiny with other weights"):
        Decider(dispatcher, [replace(CALIBRATION, model="tiny", model_fingerprint="outdated")])


async def test_ollama_loads_an_idle_model_and_reports_the_wait(start_apis, tiny_model):
    apis = await start_apis(others={"idle": (tiny_model, {"idle_seconds": 60})})
    model = apis.cluster.dispatcher.find("idle")
    await apis.ollama.generate("idle", keep_alive=0)
    assert not model.take_use()
    asks = apis.ollama.generate("idle"), apis.ollama.chat("idle", HI, options={"num_predict": 1})
    waiting = asyncio.gather(*asks)
    await eventually(lambda: model.active_requests == 2)
    await apis.cluster.add_worker("decode", of="idle")
    loaded, answer = await waiting
    assert loaded.done_reason == "load"
    assert 0 < answer.load_duration < answer.total_duration
