"""The `openai` and `anthropic` packages use a split cluster."""

import anthropic
import openai
import pytest

pytestmark = pytest.mark.clients

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
WEATHER = [{"role": "user", "content": "What is the weather in Oslo?"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}


def test_openai_streams_and_calls_a_tool(base_url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{base_url}/v1", api_key="none", http_client=direct) as client:
        ask = {"model": client.models.list().data[0].id, "max_tokens": 40, "temperature": 0}
        whole = client.chat.completions.create(**ask, messages=QUESTION)
        with client.chat.completions.stream(**ask, messages=QUESTION) as stream:
            assert stream.get_final_completion().choices[0].message.content == whole.choices[0].message.content
        assert ("Paris" in whole.choices[0].message.content, whole.timings["placement"]) == (True, "split")

        named = {"type": "function", "function": {"name": "weather"}}
        ask["tools"] = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
        message = client.chat.completions.create(**ask, messages=WEATHER, tool_choice=named).choices[0].message
        (call,) = message.tool_calls
        assert "Oslo" in call.function.arguments
        result = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
        after = client.chat.completions.create(**ask, messages=[*WEATHER, message, result])
        assert after.usage.prompt_tokens_details.cached_tokens > 0


def test_anthropic_streams_counts_and_calls_a_tool(base_url):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=base_url, api_key="none", http_client=direct) as client:
        model = client.models.list().data[0].id
        ask = {"model": model, "max_tokens": 40, "extra_body": {"temperature": 0}}
        whole = client.messages.create(**ask, messages=QUESTION)
        with client.messages.stream(**ask, messages=QUESTION) as stream:
            assert "".join(stream.text_stream) == whole.content[0].text
        assert ("Paris" in whole.content[0].text, whole.timings["placement"]) == (True, "split")

        tools = [{"name": "weather", "input_schema": CITY}]
        named = {"type": "tool", "name": "weather"}
        with client.messages.stream(**ask, messages=WEATHER, tools=tools, tool_choice=named) as stream:
            message = stream.get_final_message()
        (call,) = message.content
        assert (message.stop_reason, call.input) == ("tool_use", {"city": "Oslo"})
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
        messages = [*WEATHER, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        usage = client.messages.create(**ask, messages=messages, tools=tools).usage
        count = client.messages.count_tokens(model=model, messages=messages, tools=tools)
        assert 0 < usage.cache_read_input_tokens == count.input_tokens - usage.input_tokens
