"""The tiny model's weights are random, so any JSON that it writes is the grammar's doing."""

import asyncio
import json
from decimal import Decimal
from typing import Annotated, Literal

import jsonschema
import openai
import pydantic
import pytest
from grpc import StatusCode

from kvbaton import KvbatonError
from router.processing.grammars import checker
from tests.router.processing.test_schemas import ZOD_3_EMAIL
from tests.support.waiting import eventually

HI = [{"role": "user", "content": "hi"}]
DECIMAL = r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"  # as pydantic 2.12 writes it


class Depth(pydantic.BaseModel):
    metres: int = pydantic.Field(ge=1, le=99)


class River(pydantic.BaseModel):
    name: str = pydantic.Field(pattern="^[a-z]{4,8}$")
    sea: Literal["North", "Black"]
    depths: list[Depth] = pydantic.Field(min_length=1, max_length=2)


SCHEMA = River.model_json_schema()


async def test_every_api_enforces_a_schema_across_the_handoff(apis):
    grpc = await apis.grpc.chat(HI, json_schema=SCHEMA, seed=1, temperature=1, n=3).result()
    rivers = [River.model_validate_json(choice.text, extra="forbid") for choice in grpc.choices]
    assert (len({river.name for river in rivers}), grpc.timings.placement, grpc.timings.migrations) == (3, "split", 0)
    assert {choice.finish_reason for choice in grpc.choices} == {"stop"}

    parsed = await apis.openai.chat.completions.parse(model="tiny", messages=HI, response_format=River, seed=1)
    assert parsed.choices[0].message.parsed == rivers[0]
    ollama = await apis.ollama.chat("tiny", HI, format=SCHEMA, options={"seed": 1})
    assert ollama.message.content == grpc.text
    River.model_validate_json((await apis.grpc.generate("x", json_schema=SCHEMA).result()).text)


async def test_patterns_with_look_aheads_give_a_valid_price_and_a_call(apis):
    class Item(pydantic.BaseModel):
        price: Annotated[Decimal, pydantic.WithJsonSchema({"type": "string", "pattern": DECIMAL})]

    sampling = {"seed": 0, "n": 16, "logit_bias": {ord('"'): 8}}  # which would end the string before its first digit
    answer = await apis.openai.chat.completions.parse(model="tiny", messages=HI, response_format=Item, **sampling)
    assert len({choice.message.parsed.price for choice in answer.choices}) > 1

    to = {"type": "string", "format": "email", "pattern": ZOD_3_EMAIL, "maxLength": 12}
    mail = {"type": "object", "properties": {"to": to}, "required": ["to"]}
    tools = [{"type": "function", "function": {"name": name, "parameters": mail}} for name in ("mail", "post")]
    answer = await apis.openai.chat.completions.create(
        model="tiny", messages=HI, tools=tools, tool_choice="required", parallel_tool_calls=False, seed=0
    )
    jsonschema.validate(json.loads(answer.choices[0].message.tool_calls[0].function.arguments), mail)


async def test_json_mode_takes_any_object_and_nothing_else(apis):
    json_mode = {"response_format": {"type": "json_object"}, "temperature": 0, "max_tokens": 40}
    apis.recite('{"a": [1,{"b": null}]} and more')
    answer = await apis.openai.chat.completions.create(model="tiny", messages=HI, **json_mode)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ('{"a": [1,{"b": null}]}', "stop")
    apis.recite("[}")
    assert (await apis.ollama.generate("tiny", "x", format="json", options={"temperature": 0})).response == "{}"


async def test_a_schema_holds_when_the_decode_worker_dies(apis):
    decode, sampling = apis.cluster.workers[1], {"json_schema": SCHEMA, "seed": 3, "temperature": 0.9, "n": 2}
    undisturbed = await apis.grpc.chat(HI, **sampling).result()
    decode.gate.allow(12)  # into the name
    stream = apis.grpc.chat(HI, **sampling)
    await eventually(lambda: decode.gate.waiting)
    await decode.stop()
    answer = await stream.result()

    assert (answer.choices, answer.timings.migrations) == (undisturbed.choices, 1)
    for choice in answer.choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)


async def test_a_schema_that_cannot_be_enforced_never_reaches_a_worker(apis, monkeypatch):
    monkeypatch.setattr(checker, "_MEMORY_MIB", 96)
    chain = {f"{link}": {"type": "array", "items": {"$ref": f"#/$defs/{link + 1}"}} for link in range(3)}
    bad = [
        ({"type": "colour"}, "the JSON schema cannot be enforced: Invalid type: colour"),
        ({"type": "string", "pattern": "("}, "unclosed group"),
        ({"$ref": "#/$defs/0", "$defs": chain}, "/$defs/3"),
        ({"$ref": "#"}, "no JSON value matches it"),
        ({"type": "array", "minItems": 10**7}, "too complex to compile within 96 MiB"),
    ]

    async def refusal(schema):
        with pytest.raises(KvbatonError) as error:
            await anext(apis.grpc.chat(HI, json_schema=schema))
        assert error.value.code is StatusCode.INVALID_ARGUMENT
        return error.value.message

    for message, (_, cause) in zip(await asyncio.gather(*(refusal(schema) for schema, _ in bad)), bad, strict=True):
        assert cause in message
    assert "the JSON schema is not valid JSON" in await refusal("{")
    tools = [{"type": "function", "function": {"name": n, "parameters": {"not": {}} if n == "g" else {}}} for n in "fg"]
    with pytest.raises(openai.BadRequestError, match="the parameters of tool g cannot be enforced"):
        await apis.openai.chat.completions.create(
            model="tiny", messages=HI, tools=tools, tool_choice="required", stream=True
        )
    assert [worker.loop.stats.steps for worker in apis.cluster.workers] == [0, 0]


async def test_a_grammar_that_fails_in_mid_answer_is_an_error(apis):
    endless = {"type": "object", "properties": {"a": {"$ref": "#/$defs/a"}}, "required": ["a"]}
    stream = apis.grpc.chat(HI, json_schema=endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    assert (await anext(stream)).text == "{"
    with pytest.raises(KvbatonError, match="the schema cannot be enforced"):
        await stream.result()
    wide = {"type": "object", "properties": {f"p{number}": {"type": "null"} for number in range(700)}}
    with pytest.raises(KvbatonError, match="about 500 optional properties"):
        await apis.grpc.chat(HI, json_schema=wide).result()
