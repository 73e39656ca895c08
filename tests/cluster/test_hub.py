"""Finding and fetching a model, against a hub that is gated, slow, silent or down."""

import json
import re
from dataclasses import replace

import pytest
from huggingface_hub import constants
from safetensors.torch import load, save

from kvbaton.cluster.hub import ModelSource, describe, open_checkpoint
from kvbaton_core.chat_templates import find_chat_templates
from kvbaton_core.checkpoint import WEIGHT_INDEX, Checkpoint
from kvbaton_core.errors import SetupError
from tests.support.engines import GREEDY, prompt_of
from tests.support.mock_hub import COMMIT, NAME, WEIGHTS, MockHub
from tests.support.served import refusal


@pytest.fixture
def hub(tiny_model, monkeypatch):
    with MockHub(tiny_model) as hub:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield hub


@pytest.fixture
def source(hub, tmp_path):
    return ModelSource(NAME, cache=str(tmp_path / "cache"))


def fetch(source, progress=print):
    return open_checkpoint(describe(source, progress).source, NAME, progress)


def test_a_model_is_described_without_its_weights_and_pinned_to_a_commit(hub, source):
    model = describe(replace(source, revision="v1"), print)
    assert (model.source.revision, model.weight_bytes, hub.downloads) == (COMMIT, len(hub.files[WEIGHTS]), [])


def test_an_unknown_revision_is_named(source):
    with pytest.raises(SetupError, match=f"{NAME} has no revision v2"):
        describe(replace(source, revision="v2"), print)


@pytest.mark.parametrize(("token", "message"), [(None, "no token is set"), ("hf_other", "the token has no access")])
def test_a_gated_model_is_refused_before_the_download(hub, source, token, message):
    hub.token = "hf_right"
    with pytest.raises(SetupError, match=f"is gated, and {message}"):
        describe(replace(source, token=token), print)
    assert hub.downloads == []
    assert fetch(replace(source, token="hf_right")).weight_files[0].read_bytes() == hub.files[WEIGHTS]


def test_a_hub_that_is_down_or_silent_is_an_error_and_not_a_wait(hub, source, monkeypatch):
    hub.status = 503
    with pytest.raises(SetupError, match="the hub answered 503"):
        describe(source, print)
    hub.answering.clear()
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.2)
    with pytest.raises(SetupError, match="cannot be downloaded: timed out"):
        describe(source, print)


def test_a_slow_download_reports_its_progress(hub, source, monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1024)
    hub.weights_seconds, said = 2.5, []
    fetch(source, said.append)
    shares = [int(found[1]) for line in said if (found := re.match(r"Downloaded .*\((\d+)%\)", line))]
    assert shares and shares == sorted(shares) and shares[0] >= 10


def test_too_little_disk_is_found_before_the_download(hub, source):
    hub.weights_size = 10**16
    with pytest.raises(SetupError, match=r"needs 10000000\.0 GB of disk and .* GB is free; set model_cache"):
        fetch(source)
    assert hub.downloads == []


def test_a_cache_that_cannot_be_written_is_named(source, tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(SetupError, match=f"cannot keep {NAME} in {tmp_path}.*set model_cache"):
        fetch(source)


def test_too_little_memory_is_found_before_the_download(hub, tmp_path):
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0", "KVBATON_TOKEN_SOURCE": "env:MINE"}
    hub.token = env["MINE"] = "hf_right"
    assert "too little" in refusal("--model", NAME, "--engine", "builtin", "--kv-cache", "1000TB", env=env)
    assert hub.downloads == []


def test_a_cached_model_needs_no_hub_and_offline_never_asks(hub, source, tiny_model):
    with pytest.raises(SetupError, match=f"offline is set, and {NAME} is not whole in {source.cache}"):
        fetch(replace(source, offline=True))
    fetch(source)
    hub.status = 500
    for again in (source, replace(source, offline=True)):
        assert fetch(again).weights_hash == Checkpoint.open(tiny_model).weights_hash
    assert len(hub.downloads) == 1


def test_a_router_gets_no_weights(hub, source):
    checkpoint = open_checkpoint(describe(source, print).source, NAME, print, weights_hash="given")
    assert (checkpoint.weights_hash, (checkpoint.folder / "tokenizer.json").exists()) == ("given", True)
    assert hub.downloads == []


def test_a_folder_has_no_revision(tiny_model):
    with pytest.raises(SetupError, match="is a folder and has none"):
        describe(ModelSource(str(tiny_model), revision="v1"), print)


def shard(hub, names):
    """Spreads the hub's weights over files of these names, beside a second copy that the index leaves out."""
    hub.files["consolidated.safetensors"] = whole = hub.files.pop(WEIGHTS)
    tensors = load(whole)
    files = {tensor: names[number % len(names)] for number, tensor in enumerate(sorted(tensors))}
    hub.files |= {name: save({key: tensors[key] for key in files if files[key] == name}) for name in names}
    hub.files[WEIGHT_INDEX] = json.dumps({"weight_map": files}).encode()
    hub.weights_size = len(hub.files.get(WEIGHTS, b""))


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors-00001-of-00002.safetensors", "model.safetensors-00002-of-00002.safetensors"],
        ["layers [0].safetensors", "parts/outside.safetensors"],
        [WEIGHTS, "mtp.safetensors"],
    ],
)
async def test_the_weights_are_the_files_that_the_index_names(hub, source, start_cluster, reference, names):
    shard(hub, names)
    assert describe(source, print).weight_bytes == sum(len(hub.files[name]) for name in names)
    folder = fetch(source).folder
    assert {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")} == set(names)
    assert fetch(replace(source, offline=True)).weight_files == [folder / name for name in names]
    client, prompt = (await start_cluster("decode", model=folder)).client, prompt_of(20, "shards")
    answer = await client.generate(prompt, max_tokens=4, **GREEDY).result()
    assert answer.choices[0].token_ids == reference.greedy(prompt, 4)

    (folder / names[1]).unlink()  # as after an interrupted download
    with pytest.raises(SetupError, match=f"has no {names[1]}"):
        Checkpoint.open(folder)
    assert all(path.exists() for path in fetch(source).weight_files)


def test_an_index_that_is_left_over_beside_merged_weights_is_passed_over(hub, source):
    hub.files[WEIGHT_INDEX] = json.dumps({"weight_map": {"a": "model-00001-of-00002.safetensors"}}).encode()
    assert [path.name for path in fetch(source).weight_files] == [WEIGHTS]


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({}, "has no weights: neither model.safetensors nor"),
        ({"a": "gone.safetensors"}, "has no gone.safetensors, which its model.safetensors.index.json names"),
        ({"a": "../other.safetensors"}, "outside the model's folder"),
        (["a"], "should give a file's name for each tensor"),
    ],
)
def test_an_index_that_leads_to_no_weights_is_refused_before_the_download(hub, source, weight_map, message):
    del hub.files[WEIGHTS]
    hub.files[WEIGHT_INDEX] = json.dumps({"weight_map": weight_map}).encode()
    with pytest.raises(SetupError, match=message):
        describe(source, print)


def test_every_template_is_downloaded_and_a_cache_that_lacks_one_still_serves(hub, source):
    del hub.files["chat_template.jinja"]
    hub.files["chat_template.json"] = b'{"chat_template": "plain"}'
    hub.files["additional_chat_templates/tool_use.jinja"] = b"tools"
    folder, templates, said = fetch(source).folder, {"default": "plain", "tool_use": "tools"}, []
    assert find_chat_templates(folder) == templates

    (folder / "chat_template.json").unlink()  # as the last release left its cache
    assert fetch(replace(source, offline=True), said.append).folder == folder
    assert f"Warning: a chat template of {NAME} is not in the cache" in said[0]
    assert find_chat_templates(fetch(source).folder) == templates
