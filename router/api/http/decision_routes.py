"""`/v1/systemone`, in the shape that the TypeSafe SDK uses."""

from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic_core import to_json
from starlette.types import Receive, Scope, Send

from kvbaton_core.decisions.question import Layout, as_text, parse_questions
from kvbaton_core.errors import KvbatonError
from router.api.http.body import read
from router.api.http.errors import error_response
from router.api.http.priorities import PriorityFields
from router.api.http.reply import until_closed
from router.decisions.decider import Decider
from router.decisions.plan import RawDecisionRequest
from router.errors import HttpError
from router.processing.options import Whole

_REQUEST_ID = "x-typesafe-request-id"
_SDK_DEFAULT_MODEL = "jev-latest"  # taken for the cluster's own, so that the SDK needs only a new address


class _Body(PriorityFields):
    model: str = ""
    state: Any
    questions: Any
    layout: Layout | None = None
    rotations: Whole | None = None
    calibrated: bool | None = None

    def raw_request(self, _: int) -> RawDecisionRequest:
        model = "" if self.model == _SDK_DEFAULT_MODEL else self.model
        state, questions = as_text(self.state, "state"), parse_questions(self.questions)
        return RawDecisionRequest(
            state, questions, model, self.layout, self.rotations, self.calibrated, priority=self.asked_priority()
        )


class _Reply(Response):
    """Runs a decision request and sends its result. A closed socket cancels the work."""

    def __init__(self, decider: Decider, body: _Body, raw: RawDecisionRequest) -> None:
        super().__init__()
        self._decider = decider
        self._body = body
        self._raw = raw

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await until_closed(self._write(scope, receive, send), receive)

    async def _write(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            decisions = await self._decider.decide(self._raw, scope["state"]["tenant"])
        except KvbatonError as error:
            await _refusal(scope, error)(scope, receive, send)
            return
        content = decisions.as_json()
        for question_id, answer in content["answers"].items():
            if "legend" in answer:  # as it was given, which may be with objects
                answer["legend"] = dict(enumerate(self._body.questions[question_id]["criteria"]))
        headers = {_REQUEST_ID: decisions.request_id}
        await Response(to_json(content), headers=headers, media_type="application/json")(scope, receive, send)


def decision_routes(decider: Decider) -> APIRouter:
    routes = APIRouter(prefix="/v1")

    @routes.post("/systemone")
    async def decide(request: Request) -> Response:
        try:
            if request.headers.get("content-type", "").startswith("multipart/"):
                raise HttpError(415, "assets are not supported: the state must be text or JSON")
            return _Reply(decider, *await read(request, _Body, _Body.raw_request))
        except KvbatonError as error:
            return _refusal(request.scope, error)

    return routes


def _refusal(scope: Scope, error: KvbatonError) -> Response:
    response = error_response(scope["path"], error)
    response.headers[_REQUEST_ID] = scope["state"]["id"]
    return response
