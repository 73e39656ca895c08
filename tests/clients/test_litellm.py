"""LiteLLM uses a split cluster through its OpenAI, Anthropic and Ollama providers."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.models import REAL_MODEL

pytestmark = [pytest.mark.clients, pytest.mark.parametrize("provider", ["openai", "anthropic", "ollama_chat"])]


@pytest.fixture(scope="module")
def seen(clients_python, base_url):
    local = dict.fromkeys(("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"), "True")
    env = os.environ | local | {"LITELLM_MODE": "PRODUCTION", "HF_HUB_OFFLINE": "1", "NO_PROXY": "*"}
    env["OLLAMA_API_BASE"] = base_url  # it asks for a model's details here, whatever the call's own address
    command = [clients_python, Path(__file__).with_name("litellm_session.py"), base_url, REAL_MODEL]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_whole_and_streamed_answers_are_the_same_through_each_provider(seen, provider):
    expected = seen["openai"]["answers"][0]
    for answer in seen[provider]["answers"]:
        (choice,) = answer["choices"]
        assert "Paris" in choice["message"]["content"]
        assert choice["message"]["content"] == expected["choices"][0]["message"]["content"]
        assert choice["finish_reason"] == "stop"
    assert seen[provider]["answers"][0]["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


def test_a_tool_is_called_and_its_result_is_read(seen, provider):
    for answer in seen[provider]["calls"]:
        (choice,) = answer["choices"]
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], call["function"]["name"]) == ("tool_calls", "weather")
        assert json.loads(call["function"]["arguments"]) == {"city": "Bern"}
    assert "snow" in seen[provider]["after_call"]["choices"][0]["message"]["content"].lower()


def test_a_full_context_is_told_from_other_bad_requests(seen, provider):
    kinds, messages = zip(*seen[provider]["overflows"], strict=True)
    if provider == "ollama_chat":  # LiteLLM looks for a full context in none of this provider's errors
        assert ["maximum context length" in message for message in messages] == [True] * 3
    else:
        assert kinds == ("ContextWindowExceededError",) * 3
