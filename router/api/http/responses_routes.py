"""The routes of OpenAI's Responses API."""

from fastapi import APIRouter

from router.lifecycle.dispatcher import Dispatcher


def responses_routes(dispatcher: Dispatcher) -> APIRouter:
    return APIRouter(prefix="/v1/responses")
