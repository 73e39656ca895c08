"""Calls and thinking through each API of a split cluster."""

import json

import jsonschema
from openai.lib.streaming.chat import ChatCompletionStreamState

HI = [{"role": "user", "content": "hi"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bern"]}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Today's.", "parameters": CITY}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]
OSLO = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
TIME = '<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>'
ANSWER = f"<think>\nHm.\n</think>\n\nOne moment.\n{OSLO}\n{TIME}"
CALLS = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]


def calls_of(choice):
    return [(call.name, call.arguments) for call in choice.tool_calls]


async def test_thinking_text_and_calls_come_apart_at_every_api(start_apis, qwen):
    apis = await start_apis(model=qwen)
    apis.recite(ANSWER)
    grpc = await apis.grpc.chat(HI, tools=TOOLS).result()
    (choice,) = grpc.choices
    assert (choice.reasoning, choice.text, calls_of(choice), choice.finish_reason) == (
        "Hm.",
        "One moment.",
        CALLS,
        "tool_calls",
    )

    whole = await apis.openai.chat.completions.create(model="tiny", messages=HI, tools=TOOLS)
    stream = await apis.openai.chat.completions.create(model="tiny", messages=HI, tools=TOOLS, stream=True)
    state, pieces = ChatCompletionStreamState(), 0
    async for chunk in stream:
        state.handle_chunk(chunk)
        pieces += len(chunk.choices[0].delta.tool_calls or ())
    assert pieces == len(CALLS[0][1] + CALLS[1][1])
    for choice in (whole.choices[0], state.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == (
            "Hm.",
            "One moment.",
            "tool_calls",
        )
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
        assert len({call.id for call in message.tool_calls}) == 2

    apis.recite(ANSWER)
    parts = [part.message async for part in await apis.ollama.chat("tiny", HI, tools=TOOLS, think=True, stream=True)]
    for messages in (parts, [(await apis.ollama.chat("tiny", HI, tools=TOOLS)).message]):
        assert "".join(message.thinking or "" for message in messages) == "Hm."
        assert "".join(message.content for message in messages) == "One moment."
        calls = [call.function for message in messages for call in message.tool_calls or ()]
        assert [(call.name, json.dumps(call.arguments)) for call in calls] == CALLS

    # Each client sends back the message that it got, and all give the model one prompt.
    history = f"user: hi</s>assistant: One moment.{OSLO}{TIME}</s>tool: Rain</s>assistant: "
    result = {"role": "tool", "content": "Rain"}
    apis.recite("Wet.")
    counts = [
        (await apis.grpc.chat([*HI, grpc.message, result]).result()).usage.prompt_tokens,
        (await apis.openai.chat.completions.create(model="tiny", messages=[*HI, message, result])).usage.prompt_tokens,
        (await apis.ollama.chat("tiny", [*HI, messages[0], result])).prompt_eval_count,
    ]
    assert counts == [(await apis.http.post("/tokenize", json={"prompt": history})).json()["count"]] * 3


async def test_a_model_that_would_not_call_is_made_to(start_apis, qwen, llama, tiny_model):
    for model in (qwen, llama, tiny_model):  # the last has neither tools in its template nor tokens for the markers
        apis = await start_apis(model=model)
        sampling = {"tools": TOOLS, "thinking": False, "seed": 0, "n": 8, "logit_bias": {257: 20}}
        required = await apis.grpc.chat(HI, tool_choice="required", **sampling).result()
        assert {(choice.text, choice.finish_reason) for choice in required.choices} == {("", "tool_calls")}
        for call in (call for choice in required.choices for call in choice.tool_calls):
            jsonschema.validate(json.loads(call.arguments), CITY if call.name == "weather" else {"const": {}})
        assert required.timings.placement == "split"

        named = {"type": "function", "function": {"name": "weather"}}
        answer = await apis.openai.chat.completions.create(
            model="tiny", messages=HI, tools=TOOLS, tool_choice=named, reasoning_effort="none"
        )
        (call,) = answer.choices[0].message.tool_calls
        assert (answer.choices[0].message.content, call.function.name) == (None, "weather")
        jsonschema.validate(json.loads(call.function.arguments), CITY)


async def test_a_grammar_leaves_thinking_and_text_free(start_apis, qwen):
    apis = await start_apis(model=qwen)

    async def answer(script, **options):
        apis.recite(script)
        (choice,) = (await apis.grpc.chat(HI, temperature=0, max_tokens=200, **options).result()).choices
        return choice.reasoning, choice.text, calls_of(choice)

    strict = [WEATHER["function"] | {"strict": True}, CLOCK]
    assert await answer('<think>no {</think>\n{"city": "Oslo"}!', json_schema=CITY) == ("no {", '{"city": "Oslo"}', [])
    assert await answer(f"<think>a</think>{OSLO}\n{TIME}", tools=TOOLS, tool_choice="required") == ("a", "", CALLS)
    assert await answer(ANSWER, tools=TOOLS, parallel_tool_calls=False) == ("Hm.", "One moment.", CALLS[:1])
    assert await answer(ANSWER.replace("Oslo", "Oxxo"), tools=strict) == ("Hm.", "One moment.", CALLS)
    assert await answer("Just words.", tools=strict) == ("", "Just words.", [])
    assert await answer(OSLO, tools=TOOLS, json_schema=CITY) == ("", "", CALLS[:1])
    assert await answer('{"city": "Bern"}', tools=TOOLS, json_schema=CITY) == ("", '{"city": "Bern"}', [])
    assert (await answer(OSLO, tools=TOOLS, tool_choice="none"))[2] == []


async def test_a_llama_call_is_the_whole_answer_and_a_cut_one_is_not_lost(start_apis, llama):
    apis = await start_apis(model=llama)
    call = '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}'
    for tools in (TOOLS, [WEATHER["function"] | {"strict": True}]):
        for script, expected in ((call, ("", CALLS[:1])), ('It is {"name": 1}', ('It is {"name": 1}', []))):
            apis.recite(script)
            (choice,) = (await apis.grpc.chat(HI, tools=tools).result()).choices
            assert (choice.text, calls_of(choice)) == expected

    apis.recite(call)
    cut = await apis.ollama.chat("tiny", HI, tools=TOOLS, options={"num_predict": 41})
    assert (cut.message.content, cut.message.tool_calls) == ('{"name": "weather", "arguments": {"city', None)
    assert cut.done_reason == "length"


async def test_a_client_can_have_the_thinking_left_out(start_apis, qwen):
    apis = await start_apis(model=qwen)
    apis.recite("<think>Hm</think>4")
    for options in ({"include_reasoning": False}, {"reasoning": {"exclude": True}, "stream": True}, {}):
        body = (await apis.http.post("/v1/chat/completions", json={"messages": HI} | options)).text
        assert '"content":"4"' in body and ('"reasoning' in body) == (not options)
