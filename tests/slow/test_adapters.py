"""Adapters on a live cluster give PEFT's tokens: split, at once, after a loss, and while others come and go."""

import asyncio
import json
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from grpc import StatusCode

from kvbaton import Client, KvbatonError
from kvbaton_core.adapters import WEIGHTS_FILE
from tests.support.adapters import AdaptedReference, save_adapter
from tests.support.commands import kvbaton
from tests.support.engines import GREEDY, prompt_of
from tests.support.served import Served
from tests.support.waiting import soon

pytestmark = pytest.mark.slow
KEY, SECONDS, TOKENS = "k" * 16, 240, 24
OPTIONS = {
    "sql": {},
    "legal": {"r": 4, "use_rslora": True, "target_modules": ["q_proj", "v_proj"], "alpha_pattern": {"v_proj": 4}},
    "later": {"rank_pattern": {"down_proj": 16}, "layers_to_transform": [1]},
}


@pytest.fixture(scope="module")
def folders(tiny_model, tmp_path_factory):
    made = enumerate(OPTIONS.items())
    return {name: save_adapter(tmp_path_factory.mktemp(name), tiny_model, seed, **it) for seed, (name, it) in made}


@pytest.fixture(scope="module")
def made_by(tiny_model, reference, folders):
    """Returns the names of the adapters with which PEFT gives this answer. The base model's is empty."""
    references = {"": reference} | {name: AdaptedReference(tiny_model, folder) for name, folder in folders.items()}

    def gives(reference, prompt, tokens):
        return reference.logprobs(prompt + tokens)[-TOKENS:].argmax(1).tolist() == tokens

    return lambda prompt, answer: [
        name for name, it in references.items() if gives(it, prompt, answer.choices[0].token_ids)
    ]


@pytest.fixture(scope="module")
def served(tiny_model, redis_url, engine_name, folders):
    lora = ",".join(f"{name}={folders[name]}" for name in ("sql", "legal"))
    settings = {"engine": engine_name, "placement": "split", "kv_cache": "16MB", "redis_url": redis_url}
    with Served(tiny_model, lora=lora, api_key=KEY, **settings) as served:
        yield served


@pytest.fixture
def client(served):
    with Client(served.address, api_key=KEY) as client:
        yield client


def lora(served, *arguments):
    return asyncio.run(kvbaton("lora", *arguments, "--address", served.address))


def listed(served):
    return {row["name"]: (row["workers"], row["of"]) for row in json.loads(lora(served, "list", "--json"))}


def ask(client, prompt, model):
    return client.generate(prompt, model=model, max_tokens=TOKENS, timeout=SECONDS, **GREEDY)


def workers(client):
    return {worker["role"]: worker for worker in client.status()["workers"] if worker["state"] == "ready"}


@contextmanager
def traffic(client, prompt, model):
    """Yields a list, and adds one answer after another to it meanwhile."""
    answers, stop = [], threading.Event()

    def keep_asking():
        while not (answers and stop.wait(0.05)):
            answers.append(ask(client, prompt, model).result())

    with ThreadPoolExecutor() as thread:
        asking = thread.submit(keep_asking)
        try:
            yield answers
        finally:
            stop.set()
    asking.result()


def test_adapters_at_once_give_pefts_tokens_and_share_no_kv(client, made_by):
    prompt, names = prompt_of(150, "shared"), ["", "sql", "legal"]
    for name in names:
        answer = ask(client, prompt, name).result()
        assert made_by(prompt, answer) == [name]
        assert (answer.timings.cache_n, answer.timings.recomputed_n, answer.timings.placement) == (0, 0, "split")
    with ThreadPoolExecutor(9) as threads:
        answers = list(threads.map(lambda name: ask(client, prompt, name).result(), names * 3))
    assert [made_by(prompt, answer) for answer in answers] == [[name] for name in names * 3]
    assert all(answer.timings.cache_n for answer in answers)


def test_the_operator_alone_changes_them_under_traffic(served, client, made_by, folders, tmp_path):
    prompt, before = prompt_of(80, "changes"), [worker["pid"] for worker in workers(client).values()]
    damaged = shutil.copytree(folders["later"], tmp_path / "damaged")
    os.truncate(damaged / WEIGHTS_FILE, 1000)
    with traffic(client, prompt, "sql") as meanwhile:
        with pytest.MonkeyPatch.context() as tenant:
            tenant.setenv("RAY_AUTH_TOKEN", KEY)
            tenant.setenv("KVBATON_API_KEY", KEY)
            for command in (["add", f"new={folders['later']}"], ["remove", "sql"], ["list"]):
                with pytest.raises(KvbatonError, match="secret"):
                    lora(served, *command)
        with pytest.raises(KvbatonError, match="the adapter new is refused: cannot read"):
            lora(served, "add", f"new={damaged}")
        for source, said in (("later", "ready"), ("legal", "replaced")):
            assert f"The adapter new is {said} on 2 workers" in lora(served, "add", f"new={folders[source]}")
            assert made_by(prompt, ask(client, prompt, "new").result()) == [source]
        assert "Removed the adapter new" in lora(served, "remove", "new")
        with pytest.raises(KvbatonError) as refusal:
            ask(client, prompt, "new").result()
        assert refusal.value.code is StatusCode.NOT_FOUND
    for answer in {tuple(it.choices[0].token_ids): it for it in meanwhile}.values():
        assert made_by(prompt, answer) == ["sql"]
    assert listed(served) == {"sql": (2, 2), "legal": (2, 2)}
    assert re.search(r"\nlegal +\S+ +4 +2 of 2 ", lora(served, "list"))
    assert [worker["pid"] for worker in workers(client).values()] == before


def test_an_answer_outlives_its_worker_and_the_next_worker_has_the_files_as_they_were(
    served, client, made_by, folders, tmp_path
):
    folder = shutil.copytree(folders["later"], tmp_path / "later")
    lora(served, "add", f"later={folder}")
    shutil.copytree(folders["sql"], folder, dirs_exist_ok=True)
    prompt, lost = prompt_of(90, "loss"), workers(client)["decode"]

    os.kill(lost["pid"], signal.SIGSTOP)  # so that the answer cannot be complete before the kill
    try:
        next(stream := ask(client, prompt, "later"))
    finally:
        os.kill(lost["pid"], signal.SIGKILL)
    answer = stream.result()
    assert (made_by(prompt, answer), answer.timings.migrations) == (["later"], 1)

    served.wait_for(rf"(?s){lost['id']} died.*Started the decode worker")
    new = soon(lambda: (it := workers(client).get("decode")) and it["id"] != lost["id"] and it, SECONDS)
    answer = ask(client, prompt, "later").result()
    assert (made_by(prompt, answer), answer.timings.decode_worker) == (["later"], new["id"])
