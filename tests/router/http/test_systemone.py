"""`/v1/systemone`, through the TypeSafe SDK."""

import asyncio

import httpx2
import pytest
from backports import zstd
from typesafe_sdk import AsyncTypeSafeClient, Choice, Noul, Score, TypeSafeAPIError

from kvbaton_core.rpc.network import MAX_MESSAGE_BYTES
from tests.support.decisions import SPAM, TEAM, URGENCY
from tests.support.waiting import eventually

PATH = "/v1/systemone"


@pytest.fixture
async def sdk(apis):
    direct = httpx2.AsyncClient(trust_env=False)
    address = f"http://{apis.cluster.router.record.http}"
    async with AsyncTypeSafeClient(api_key="none", base_url=address, http_client=direct, timeout=60) as client:
        yield client


async def test_the_sdk_gets_what_grpc_does_for_a_compressed_request_with_objects_in_it(apis, sdk):
    state, levels = {"subject": "Charged twice", "body": "Please help. " * 90}, ["later", {"when": "now"}]
    sides, teams = {"true": "An advert"}, TEAM["criteria"]
    questions = {"spam": Noul(criteria=sides), "team": Choice(criteria=teams), "urgency": Score(criteria=levels)}
    reply = await sdk.system_one(state, questions)
    expected = (await apis.grpc.decide(state, {id_: each.model_dump() for id_, each in questions.items()})).answers

    assert reply.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert reply.nouls["spam"].noul == pytest.approx(expected["spam"].noul, abs=1e-4)
    assert reply.choices["team"].probabilities == pytest.approx(expected["team"].probabilities, abs=1e-4)
    assert reply.choices["team"].choice == expected["team"].choice
    assert reply.scores["urgency"].score == pytest.approx(expected["urgency"].score, abs=1e-4)
    assert reply.scores["urgency"].legend == dict(enumerate(levels))
    assert (reply.model, reply.usage.output_tokens, len(reply.request_id)) == ("tiny", 0, 24)


async def test_the_sdk_lists_the_model_and_is_told_of_a_wrong_one(sdk):
    assert [model.name for model in (await sdk.models.list()).models] == ["tiny"]
    with pytest.raises(TypeSafeAPIError, match="this cluster serves tiny") as refusal:
        await sdk.system_one("x", {"spam": SPAM}, model="other")
    assert (refusal.value.status, len(refusal.value.headers["x-typesafe-request-id"])) == (404, 24)


async def test_a_bad_request_is_told_the_cause_and_the_limit(apis):
    def asking(question):
        return {"questions": {"q": question}}

    for change, message in [
        ({"state": None}, "state: Field required"),
        ({"state": 7}, "state should be text, an object or an array"),
        ({"assets": {"a": {}}}, "assets is not supported"),
        ({"questions": {}}, "from 1 to 64 questions (got 0)"),
        ({"questions": [SPAM]}, "questions should be an object"),
        (
            {"questions": dict.fromkeys(map(str, range(64)), URGENCY | {"criteria": [*"abcde"]}), "rotations": 5},
            "320 prompts",
        ),
        ({"questions": dict.fromkeys(map(str, range(64)), SPAM), "state": "x" * 200_000}, "the limit is 8388608"),
        (asking({"type": "box"}), "question q: type should be noul, choice or score"),
        (asking({"type": ["noul"]}), "type should be"),
        (asking({"type": "noul"}), "needs instructions or criteria"),
        (asking(SPAM | {"instruction": "x"}), "did you mean instructions"),
        (asking(SPAM | {"criteria": {"yes": "x"}}), "true, false or both"),
        (asking(TEAM | {"criteria": ["a", "b"]}), "should be an object of names"),
        (asking(TEAM | {"criteria": {" ": None}}), "an option's name needs"),
        (asking(TEAM | {"criteria": dict.fromkeys(map(str, range(256)))}), "from 1 to 255 options (got 256)"),
        (asking(URGENCY | {"criteria": ["x"] * 11}), "from 1 to 10 levels (got 11)"),
        (asking(URGENCY | {"criteria": ["x", None]}), "level 1 has no description"),
    ]:
        reply = await apis.http.post(PATH, json={"state": "x"} | asking(SPAM) | change)
        assert reply.status_code == 400
        assert message in reply.json()["error"]["message"]
    for body, status in ((b"not zstd", 400), (zstd.compress(bytes(MAX_MESSAGE_BYTES + 1)), 413)):
        assert (await apis.http.post(PATH, content=body, headers={"content-encoding": "zstd"})).status_code == status


async def test_closing_the_socket_stops_the_work(apis):
    gate = apis.cluster.workers[0].gate
    gate.allow(0)
    call = asyncio.create_task(apis.http.post(PATH, json={"state": "x", "questions": {"a": SPAM, "b": TEAM}}))
    await eventually(lambda: gate.waiting)
    call.cancel()
    await eventually(lambda: not apis.cluster.dispatcher.active_requests)
