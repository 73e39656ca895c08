"""Codex CLI and the OpenAI Agents SDK, which both speak the Responses API."""

import json
import os
import subprocess
import sys

import pytest
import torch
import transformers
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

from tests.support.checkout import ROOT
from tests.support.models import EOS, REAL_MODEL, TINY, byte_tokenizer
from tests.support.programs import KVBATON, need_program
from tests.support.served import Served

pytestmark = pytest.mark.clients

CALL = '<tool_call>\n{"name": "exec_command", "arguments": {"cmd": "echo baton-$((6 * 7))"}}\n</tool_call>'
TEMPLATE = (
    "{% macro mark(before) %}{{ '!' if before and 'baton-42' in before.content else '?' }}{% endmacro %}"
    "{% for message in messages %}{{ message.role }}{{ mark(loop.previtem) }}{{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant{{ mark(messages[-1]) }}{% endif %}"
)
CODEX_CONFIG = """
model = "{model}"
model_provider = "kvbaton"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.kvbaton]
name = "kvbaton"
base_url = "{url}/v1"
"""
AGENT = """
import asyncio, json
from typing import Literal
from agents import Agent, ModelSettings, Runner, function_tool

@function_tool
def exec_command(cmd: str) -> str:
    return "baton-42"

@function_tool
def weather(city: Literal["Oslo", "Bern"]) -> str:
    return "Rain"

async def main():
    agent = AGENT
    whole = await Runner.run(agent, "What is the weather in Oslo?")
    streamed = Runner.run_streamed(agent, "What is the weather in Oslo?")
    async for _ in streamed.stream_events():
        pass
    print(json.dumps([[[item.type for item in run.new_items], run.final_output] for run in (whole, streamed)]))

asyncio.run(main())
"""
ASSERT_IDLE = """
import asyncio, sys
from kvbaton import AsyncClient
from tests.support.waiting import assert_idle

async def main():
    async with AsyncClient(sys.argv[1]) as client:
        await assert_idle(client)

asyncio.run(main())
"""
TURN = ["tool_call_item", "tool_call_output_item", "message_output_item"]


def save_scripted_model(folder):
    """Saves a model with a long context that calls a tool, and says "Done." once it has been shown the result.

    Its layer adds nothing, so each token follows from the last alone, and the template picks the prompt's last.
    """
    tokenizer = byte_tokenizer()
    # These are in the vocabulary proper, since a strict tool's grammar would not take an added token for text.
    ((spelled, _),) = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(CALL)
    call, done = len(tokenizer), len(tokenizer) + 1
    tokenizer.backend_tokenizer.model = BPE(tokenizer.get_vocab() | {spelled: call, "Done.": done}, [])
    tokenizer.chat_template = TEMPLATE
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "vocab_size": 288}
    config = transformers.LlamaConfig(**TINY | sizes | {"max_position_embeddings": 65536})
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter.fill_(float("norm" in name))
    for axis, (token, following) in enumerate({ord("?"): call, call: EOS, ord("!"): done, done: EOS}.items()):
        model.model.embed_tokens.weight[token, axis] = 1
        model.lm_head.weight[following, axis] = 10
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Isolated(Served):
    """A cluster in a network namespace that has only loopback."""

    def __init__(self, model, **settings):
        need_program("ip")
        start = ["sh", "-ec", 'ip link set lo up; exec "$@"', "sh", KVBATON]
        super().__init__(model, [need_program("unshare"), "--map-root-user", "--net", *start], **settings)

    @property
    def enter(self):
        """What to put before a command that is to run in the namespace."""
        return [need_program("nsenter"), f"--target={self.process.pid}", "--user", "--net", "--preserve-credentials"]

    async def _assert_idle(self):
        run([*self.enter, sys.executable, "-c", ASSERT_IDLE, self.address], ROOT, os.environ)


def run(command, folder, env):
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), **env}
    done = subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_agent(python, agent, url, folder, **env):
    env |= {"OPENAI_BASE_URL": f"{url}/v1", "OPENAI_API_KEY": "none", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
    return json.loads(run([*python, "-c", AGENT.replace("AGENT", agent)], folder, env))


@pytest.fixture(scope="module")
def isolated(clients_python, redis_url, tmp_path_factory):
    model = save_scripted_model(tmp_path_factory.mktemp("scripted"))
    names = "scripted,gpt-5.6-luna"  # the second is the SDK's default, for which it sets verbosity and reasoning
    with Isolated(model, redis_url=redis_url, placement="split", kv_cache="64MiB", served_model_name=names) as served:
        served.wait_for("kvbaton is ready")
        assert [link["ifname"] for link in json.loads(run([*served.enter, "ip", "-json", "link"], ROOT, {}))] == ["lo"]
        yield served


def test_codex_runs_a_command_and_completes_its_turn(isolated, tmp_path):
    need_program("node")
    (tmp_path / ".codex").mkdir()
    config = CODEX_CONFIG.format(model="scripted", url=f"http://{isolated.http_address}")
    (tmp_path / ".codex/config.toml").write_text(config)
    codex = [*isolated.enter, ROOT / ".venv-clients/node_modules/.bin/codex", "exec", "--json", "--skip-git-repo-check"]
    *events, end = map(json.loads, run([*codex, "Work it out."], tmp_path, {}).splitlines())

    items = {event["item"]["type"]: event["item"] for event in events if event["type"] == "item.completed"}
    assert items["command_execution"]["aggregated_output"].strip().endswith("baton-42")
    assert (items["agent_message"]["text"], end["type"]) == ("Done.", "turn.completed")
    assert end["usage"]["cached_input_tokens"] > 0.4 * end["usage"]["input_tokens"]  # the second of two requests


def test_an_agent_with_the_sdk_s_defaults_calls_its_tool(isolated, clients_python, tmp_path):
    agent, url = 'Agent("Helper", tools=[exec_command])', f"http://{isolated.http_address}"
    runs = run_agent([*isolated.enter, clients_python], agent, url, tmp_path)
    assert runs == 2 * [[TURN, "Done."]]


def test_an_agent_runs_on_a_real_model(base_url, clients_python, tmp_path):
    """SmolLM2 is too small to choose a tool, or to be sure to stop, so it is made to."""
    settings = 'model_settings=ModelSettings(tool_choice="weather"), tool_use_behavior="stop_on_first_tool"'
    agent = f'Agent("Helper", tools=[weather], {settings})'
    runs = run_agent([clients_python], agent, base_url, tmp_path, OPENAI_DEFAULT_MODEL=REAL_MODEL)
    assert runs == 2 * [[TURN[:2], "Rain"]]
