"""A model under other names, and with a chat template from wherever it is kept."""

import asyncio
import json
import shutil

import httpx
import pytest

from kvbaton import Client, KvbatonError, Model
from kvbaton.bench.cluster import checkpoint_name
from kvbaton.cluster.credentials import Credentials
from kvbaton.cluster.launch.preflight import prepare_release
from kvbaton.cluster.sizing.machine import Machine
from kvbaton_core.chat_templates import read_chat_templates
from kvbaton_core.errors import SetupError
from kvbaton_core.settings import Settings
from tests.support.engines import GREEDY, B, prompt_of
from tests.support.served import refusal

QUESTION = {"q": {"type": "noul", "instructions": "Is it?"}}
CHAT = [{"role": "user", "content": "Hi"}]
PLAIN = "plain é\n{% for message in messages %}\n{{ message.content }}\n{% endfor %}\n"
TOOLS = (
    "tools {{ tools | tojson }}{% for message in messages %}{{ message.content }}{% for call in message.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}{% endfor %}"
)
NAMED = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": TOOLS}]


async def test_each_name_is_answered_and_the_first_is_reported(start_cluster):
    cluster = await start_cluster("decode", served_model_name=["team/big:70b", "gpt-4o", "small:latest"])
    client, listed = cluster.client, [Model("team/big:70b", ["gpt-4o", "small:latest"], 2048)]
    with Client(client.address) as blocking:
        assert await client.list_models() == await asyncio.to_thread(blocking.list_models) == listed
    assert (await client.status())["model"] == "team/big:70b"
    assert (await client.decide("Hi", QUESTION, model="gpt-4o")).model == "team/big:70b"
    async with httpx.AsyncClient(base_url=f"http://{cluster.router.record.http}", trust_env=False) as http:
        for name in ("team/big:70b", "gpt-4o", "gpt-4o:latest", "small"):
            answer = await http.post("/v1/chat/completions", json={"model": name, "messages": CHAT, "max_tokens": 1})
            assert answer.json()["model"] == "team/big:70b"
        assert (await http.get("/v1/models")).json()["data"][0]["id"] == "team/big:70b"
        assert [model["name"] for model in (await http.get("/api/tags")).json()["models"]] == ["team/big:70b"]
    with pytest.raises(KvbatonError, match="serves team/big:70b, not 'tiny'"):
        await client.chat("Hi", model="tiny").result()


async def test_another_name_keeps_the_cache_and_what_calibrations_and_profiles_go_by(start_cluster):
    cluster, prompt, seen = await start_cluster("decode"), prompt_of(4 * B + 1, "renamed"), []
    cluster.settings = cluster.settings.model_copy(update={"served_model_name": ["other"]})
    for client in (cluster.client, cluster.client_with(router=await cluster.add_router())):
        cached = (await client.generate(prompt, max_tokens=1, **GREEDY).result()).usage.cached_tokens
        decisions = await client.decide("Hi", QUESTION)
        seen.append((decisions.model, cached, checkpoint_name(await client.status())))
        seen.append(decisions.model_fingerprint)
    assert seen == [("tiny", 0, "tiny"), seen[1], ("other", 4 * B, "tiny"), seen[1]]


async def prompts(cluster):
    """The text that the model gets for a chat without tools, and for one with."""
    client = cluster.client
    return [await client.detokenize(await client.tokenize(CHAT, tools=tools)) for tools in (None, [{"name": "look"}])]


@pytest.mark.parametrize(
    ("files", "with_tools"),
    [
        ({"chat_template.jinja": "\ufeff" + PLAIN.replace("\n", "\r\n"), "chat_template.json": "stale"}, "plain"),
        ({"chat_template.json": PLAIN}, "plain"),
        ({"processor_config.json": PLAIN}, "plain"),
        ({"tokenizer_config.json": PLAIN, "chat_template.json": "for images"}, "plain"),
        ({"tokenizer_config.json": NAMED}, "tools"),
        ({"tokenizer_config.json": PLAIN, "additional_chat_templates/tool_use.jinja": TOOLS}, "tools"),
        ({"additional_chat_templates/chat.jinja": PLAIN}, "plain"),
    ],
)
async def test_a_checkpoints_template_is_found_wherever_it_is(start_cluster, tiny_model, tmp_path, files, with_tools):
    folder = shutil.copytree(tiny_model, tmp_path / "model", ignore=shutil.ignore_patterns("*.jinja"))
    (folder / "additional_chat_templates").mkdir()
    for name, template in files.items():
        path = folder / name
        others = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(others | {"chat_template": template}) if path.suffix == ".json" else template)
    without, with_ = await prompts(await start_cluster("decode", model=folder))
    assert (without, with_.split()[0]) == ("plain é\nHi\n", with_tools)


async def test_a_given_template_replaces_the_checkpoints(start_cluster, tmp_path):
    (tmp_path / "mine.jinja").write_text(PLAIN)
    cluster = await start_cluster("decode", chat_template=str(tmp_path / "mine.jinja"))
    assert (await prompts(cluster))[0] == "plain é\nHi\n"


def test_a_release_carries_the_templates_text_however_it_is_saved_and_only_routers_go_by_it(tiny_model, tmp_path):
    def release(name, content):
        (tmp_path / name).write_bytes(content)
        settings = Settings(model=str(tiny_model), cluster="one", chat_template=str(tmp_path / name))
        credentials = Credentials("secret", {}, None, None)
        return prepare_release(settings, credentials, [Machine(cores=1, free_memory=0)], print)

    alike = [
        release("clean.jinja", PLAIN.encode()),
        release("windows.txt", PLAIN.replace("\n", "\r\n").encode("utf-8-sig")),
        release("powershell.jinja", PLAIN.encode("utf-16")),
        release("chat_template.json", json.dumps({"chat_template": PLAIN}).encode("utf-8-sig")),
    ]
    assert {each.chat_template for each in alike} == {PLAIN}
    edited = release("clean.jinja", b"{% generation %}{{ messages }}{% endgeneration %}")
    assert [len({each.version(kind) for each in (*alike, edited)}) for kind in ("router", "decode")] == [2, 1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.jinja", None, "cannot read chat_template .*missing.jinja: No such file"),
        ("blank.jinja", b"\xef\xbb\xbf \r\n", "is empty"),
        ("binary.jinja", b"\x80\x81", "is not text"),
        ("open.jinja", b"\n{% for message in messages %}", "is not valid Jinja, line 2: Unexpected end of template"),
        ("filter.jinja", b"{{ messages | shout }}", "No filter named 'shout'"),
        ("ollama.tmpl", b"{{ range .Messages }}{{ .Content }}{{ end }}", "is not valid Jinja, line 1"),
        ("prose.txt", b"Answer the messages kindly.", "never reads `messages`"),
        ("config.json", b'{"model_type": "llama"}', "has no template under the key chat_template"),
        ("cut.json", b'{"chat_template": "{{ messages }}', "is not valid JSON"),
    ],
)
def test_a_file_that_is_no_template_is_refused_with_the_cause(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SetupError, match=message):
        read_chat_templates(tmp_path / name)


def test_serve_check_takes_the_flags_and_refuses_a_template_in_one_line(tiny_model, tmp_path):
    flags = ["--served-model-name", "a", "--cors-origins", "*", "--stored-responses", "1MB"]
    flags += ["--stored-response-seconds", "2h", "--chat-template", tmp_path]
    line = refusal("--check", "--model", tiny_model, *flags)
    assert line == f"error: cannot read chat_template {tmp_path}: Is a directory"
