from pathlib import Path

import pytest

from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from kvbaton_core.settings_loader import for_embedding, load_settings

FILE = "# my cluster\nversion: 1\nprefill: 2\ndecode: 3\ngrpc_port: 6000\nkv_cache: 2GB\n"


@pytest.fixture
def load(tmp_path):
    def load(content, **flags):
        (tmp_path / "settings.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_settings(tmp_path / "settings.yaml", cluster="same", **flags)

    return load


def test_a_flag_beats_a_variable_beats_the_file_beats_the_default(load, monkeypatch):
    monkeypatch.setenv("KVBATON_PREFILL", "4")
    monkeypatch.setenv("KVBATON_DECODE", "5")
    settings = load(FILE, prefill="0", decode=None)
    assert (settings.prefill, settings.decode, settings.grpc_port, settings.http_port) == (0, 5, 6000, 8000)
    assert settings.kv_cache == 2_000_000_000


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("grpc_port", "GRPC-Port"),
        FILE.replace("6000", '"6000"').replace("2GB", "2 gb") + "model:\n\n",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_settings(load, saved):
    assert load(saved) == load(FILE)


def test_workers_and_a_fixed_ratio_replace_each_other(load):
    moving, fixed = load(FILE, workers="7", min_prefill="4"), load("workers: 7", prefill="2")
    assert (moving.workers, moving.pools) == (7, {"prefill": 4, "decode": 3})
    assert (fixed.workers, fixed.pools) == (None, {"prefill": 2, "decode": 1})
    assert load("workers: 1").pools == {"decode": 1}


@pytest.mark.parametrize(
    ("text", "bounds", "pools"),
    [
        ("decode: 3", None, {"prefill": 1, "decode": 3}),
        ("max_workers: 8", (2, 8), {"prefill": 1, "decode": 1}),
        ("max_workers: 1", (1, 1), {"decode": 1}),
        ("max_workers: 8\nmin_decode: 3", (4, 8), {"prefill": 1, "decode": 3}),
        ("max_workers: 8\ndecode: 3", (4, 8), {"prefill": 1, "decode": 3}),
        ("max_workers: 8\nmin_workers: 5\ndecode_gpus: 2", (5, 8), {"prefill": 2, "decode": 3}),
        ("max_workers: 8\nmin_workers: 1\nworkers: 6", (1, 8), {"prefill": 3, "decode": 3}),
    ],
)
def test_the_least_workers_and_the_starting_size_each_default_to_the_other(load, text, bounds, pools):
    assert (load(text).worker_bounds, load(text).pools) == (bounds, pools)


def test_targets_take_units_and_a_set_step_turns_pacing_off(load):
    settings = load("ttft: 1.5\ntpot: 50 MS")
    assert (settings.ttft, settings.tpot, settings.paced_growth) == (1.5, 0.05, 2)
    assert (load("step_tokens: 64").paced_growth, load("step_tokens: 64\ngap_growth: 3").paced_growth) == (0, 3)


def test_origins_become_what_a_browser_sends(load, monkeypatch):
    monkeypatch.setenv("KVBATON_CORS_ORIGINS", "HTTPS://Chat.Test:443/, http://[::1]:3000,tauri://localhost,*")
    assert load("").cors_origins == ["https://chat.test", "http://[::1]:3000", "tauri://localhost", "*"]


def test_names_keep_their_order_from_a_file_a_variable_or_flags(load, monkeypatch):
    assert load("served_model_name: one").served_model_name == ["one"]
    monkeypatch.setenv("KVBATON_SERVED_MODEL_NAME", "b, a,b")
    assert load("served_model_name: one").served_model_name == ["b", "a"]
    assert load("", served_model_name=("z", "y:8b")).served_model_name == ["z", "y:8b"]


def test_an_empty_file_gives_the_defaults(load):
    assert load("# nothing yet\n") == Settings(cluster="same")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prefil: 2", "unknown setting prefil in .*; did you mean prefill?"),
        ("prefill: 1\nprefill: 2", "sets prefill more than once"),
        ("prefill: -1", r"prefill should be greater than or equal to 0 \(got -1\)"),
        ("prefill: 0\ndecode: 0", "at least one worker"),
        ("transport: pigeon", "transport should be 'auto', 'grpc', 'ray' or 'nixl' .got 'pigeon'."),
        ("workers: 4\ndecode: 1", "workers leaves the ratio to the cluster, and decode fixes it"),
        ("workers: 4\nmin_prefill: 4", r"min_prefill \(4\) and min_decode \(1\) come to more than workers \(4\)"),
        ("workers: 4\ndecode_gpus: 2", "prefill_gpus and decode_gpus differ"),
        ("min_workers: 2", "min_workers is set, but max_workers is not"),
        ("min_workers: 0\nmax_workers: 2", "min_workers should be greater than or equal to 1"),
        ("min_workers: 3\nmax_workers: 2", r"min_workers \(3\) is more than max_workers \(2\)"),
        ("workers: 5\nmax_workers: 4", r"workers is 5, which is more than max_workers \(4\)"),
        ("decode: 1\nmin_workers: 3\nmax_workers: 4", r"come to 2, which is less than min_workers \(3\)"),
        ("min_decode: 2\nmin_workers: 2\nmax_workers: 4", r"come to more than min_workers \(2\)"),
        ("min_workers: 1\nmax_workers: 4\ndecode_gpus: 2", "each pool needs a worker of its own"),
        ("min_decode: 4\nmax_workers: 4", r"come to more than max_workers \(4\)"),
        ("tpot: soon", "tpot should be a time"),
        ("ttft: 0ms", "ttft should be greater"),
        ("gap_growth: 1", "gap_growth should be greater than 1"),
        ("served_model_name: ' '", "served_model_name should not be empty"),
        ('served_model_name: "a\\nb"', "at most 256 printable characters"),
        *(
            (f"cors_origins: ['{origin}']", r"cors_origins.0 should be \* or an origin with no path")
            for origin in (
                "a.test",
                "https://a.test/chat",
                "https://*.a.test",
                "null",
                "http://me@a.test",
                "http://a:99999",
            )
        ),
        ("stored_responses: true", "stored_responses should be a size"),
        ("stored_responses: 0", "stored_responses should be greater than 0"),
        ("stored_response_seconds: never", "stored_response_seconds should be a time"),
        ("version: 2", "version should be less than or equal to 1"),
        ("vllm_args: --enforce-eager", "vllm_args should be names with values"),
        ("- prefill", "name: value"),
        ("model: [", "not valid YAML.*line 1"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(load, content, message):
    with pytest.raises(SetupError, match=message):
        load(content)


def test_a_misspelt_variable_is_refused(monkeypatch):
    monkeypatch.setenv("KVBATON_MODLE", "x")
    with pytest.raises(SetupError, match="did you mean KVBATON_MODEL"):
        load_settings()


def test_every_setting_is_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs" / "settings.md").read_text()
    assert [name for name in Settings.model_fields if f"| `{name}` |" not in manual] == []


MODELS = """
workers: 4
ttft: 1s
kv_host_cache: 1GB
models:
  - model: a
  - {model: a, served-model-name: [twin, alias], prefill: 2, ttft: 5, idle_seconds: 5min}
  - {model: e, task: embed, workers: 2, max_workers: 6}
"""


def test_each_entry_of_models_lies_over_the_top_level(load):
    models = load(MODELS, tpot="20ms").each_model
    assert [(model.names, model.pools, model.workers, model.ttft, model.tpot) for model in models] == [
        (["a"], {"prefill": 2, "decode": 2}, 4, 1, 0.02),
        (["twin", "alias"], {"prefill": 2, "decode": 1}, None, 5, 0.02),
        (["e"], {"prefill": 2}, None, 1, 0.02),
    ]
    assert [(model.idle_seconds, model.has_tiers) for model in models] == [(None, True), (300, True), (None, False)]
    assert len({model.model_id for model in models}) == 3


def test_null_in_an_entry_unsets_what_the_top_level_sets(load):
    entries = "[{model: a}, {model: b, idle_seconds: null, max_workers: null, workers: null, decode: 5, ttft: null}]"
    models = load(f"idle_seconds: 60\nmax_workers: 3\nttft: 7\nmodels: {entries}").each_model
    assert [(it.idle_seconds, it.max_workers, it.ttft) for it in models] == [(60, 3, 7), (None, None, 7)]


def test_a_list_of_one_model_is_the_same_as_that_model(load):
    assert load("models: [{model: a, decode: 3}]").model_dump() == load("model: a\ndecode: 3").model_dump()


def test_an_embedding_model_starts_with_one_prefill_worker(load):
    assert (load("task: embed").pools, load("task: embed\nmax_workers: 3").worker_bounds) == ({"prefill": 1}, (1, 3))
    assert for_embedding(load("max_workers: 3")).worker_bounds == (1, 3)  # as when the checkpoint gives the task


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("models: []", "should be a list of 1 to 64 entries"),
        ("models: {model: a}", "should be a list"),
        ("models: [a]", "entry 1 of models in .* `model: NAME`"),
        ("models: [{model: a}, {decode: 1}]", "entry 2 of models in .* `model: NAME`"),
        ("models: [{model: a, decod: 1}]", "unknown setting decod in entry 1 .* did you mean decode"),
        ("models: [{model: a, decode: 1, decode: 2}]", "entry 1 .* sets decode more than once"),
        ("models: [{model: a, http_port: 1}]", "sets http_port, which all models share"),
        ("models: [{model: a, decode: -1}]", "decode should be greater .* in entry 1 of models"),
        ("models: [{model: a}, {model: a}]", "entries 1 and 2 of models both have the name a"),
        ("models: [{model: Chat}, {model: b, served_model_name: chat}]", "both have the name chat"),
        ("models: [{model: a, lora: b=/x}, {model: 'b:latest'}]", "both have the name b"),
        ("models: [{model: a, task: embed, decode: 1}]", "an embedding model has prefill workers only"),
        ("models: [{model: a, task: embed, lora: b=/x}]", "an embedding model takes no adapters"),
        ("model: b\nmodels: [{model: a}]", "with models, model belongs in an entry"),
        ("lora: b=/x\nmodels: [{model: a}]", "with models, lora belongs in an entry"),
    ],
)
def test_a_bad_list_of_models_is_refused(load, text, message):
    with pytest.raises(SetupError, match=message):
        load(text)
