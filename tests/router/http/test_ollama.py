"""The official `ollama` package against a split cluster."""

import json

import ollama
import pytest

from tests.support.engines import B

HI = [{"role": "user", "content": "hi there, and a little more"}]


async def test_chat_streams_by_default_whatever_the_content_type_and_counts_the_whole_prompt(apis):
    endings = []
    for _ in range(2):
        apis.recite("héllo")
        body = json.dumps({"model": "tiny:latest", "messages": HI, "options": {"num_predict": -1, "temperature": 0}})
        response = await apis.http.post("/api/chat", content=body, headers={"content-type": "text/plain"})
        *lines, last = map(json.loads, response.text.splitlines())
        assert response.headers["content-type"] == "application/x-ndjson"
        assert [(line["message"]["content"], line["done"]) for line in lines] == [(each, False) for each in "héllo"]
        endings.append(last)

    assert [(each["prompt_eval_count"], each["prompt_eval_cached_count"]) for each in endings] == [(46, 0), (46, 2 * B)]
    assert (last["done"], last["done_reason"], last["model"], last["eval_count"]) == (True, "stop", "tiny:latest", 7)
    assert last["prompt_eval_duration"] == pytest.approx(last["timings"]["prompt_ms"] * 1e6)
    assert last["eval_duration"] == pytest.approx(last["timings"]["predicted_ms"] * 1e6)
    assert last["total_duration"] > max(last["prompt_eval_duration"], last["eval_duration"]) > last["load_duration"]


async def test_options_reach_the_sampler(apis):
    sampling = {"seed": 7, "temperature": 1.5, "top_k": 30, "top_p": 0.95, "min_p": 0.01, "presence_penalty": 0.5}
    options = sampling | {"repeat_penalty": 1.4, "num_predict": 20, "num_ctx": 512, "mirostat": 0}
    expected = await apis.grpc.chat(HI, repetition_penalty=1.4, max_tokens=20, **sampling).result()
    stream = await apis.ollama.chat("tiny", HI, options=options, stream=True, keep_alive="5m")
    *parts, last = [part async for part in stream]
    assert ("".join(part.message.content for part in parts), last.done_reason) == (expected.text, "length")

    apis.recite("one. two")
    stopped = await apis.ollama.generate("tiny", "x", options={"stop": ["."], "num_predict": 1_000_000})
    assert (stopped.response, stopped.done_reason) == ("one", "stop")


async def test_a_last_message_from_the_assistant_is_carried_on(apis):
    greedy = {"temperature": 0, "num_predict": 6}
    carried = await apis.ollama.chat("tiny", [*HI, {"role": "assistant", "content": "So"}], options=greedy)
    raw = await apis.ollama.generate("tiny", f"user: {HI[0]['content']}</s>assistant: So", raw=True, options=greedy)
    assert (carried.message.content, carried.prompt_eval_count) == (raw.response, raw.prompt_eval_count)


async def test_what_front_ends_ask_before_they_chat(apis):
    assert [(await apis.http.head(path)).status_code for path in ("/", "/api/tags")] == [200, 200]
    assert (await apis.http.get("/api/version")).json()["version"].count(".") == 2
    (listed,), (running,) = (await apis.ollama.list()).models, (await apis.ollama.ps()).models
    assert (listed.model, running.model, running.context_length) == ("tiny:latest", "tiny:latest", 2048)
    assert listed.size == apis.cluster.dispatcher.model.checkpoint.weight_files[0].stat().st_size
    shown = await apis.ollama.show(listed.model)
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools"], 2048)
    assert (await apis.ollama.pull("tiny")).status == "success"

    loaded = [await apis.ollama.generate("tiny"), await apis.ollama.chat("tiny", [], keep_alive=0)]
    assert [(each.done, each.done_reason) for each in loaded] == [(True, "load")] * 2
    assert apis.cluster.workers[0].loop.stats.steps == 0
    for call in (apis.ollama.show, apis.ollama.pull, apis.ollama.generate):
        with pytest.raises(ollama.ResponseError, match="serves tiny") as refusal:
            await call("llama9")
        assert refusal.value.status_code == 404
