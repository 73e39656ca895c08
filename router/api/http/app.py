"""The HTTP front door."""

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from kvbaton_core.errors import KvbatonError
from router.api.http.dashboard import ReadStatus, insight_routes
from router.api.http.decision_routes import decision_routes
from router.api.http.errors import HttpError, error_response, router_failure
from router.api.http.ollama_routes import ollama_routes
from router.api.http.openai_routes import openai_routes
from router.api.http.token_routes import token_routes
from router.decisions.decider import Decider
from router.lifecycle.dispatcher import Dispatcher


def create_app(dispatcher: Dispatcher, decider: Decider, read_status: ReadStatus) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from elsewhere

    @app.get("/health")
    async def health() -> JSONResponse:
        if unavailable_reason := dispatcher.unavailable_reason():
            return JSONResponse({"status": "unavailable", "reason": unavailable_reason.message}, status_code=503)
        return JSONResponse({"status": "ok"})

    for routes in (openai_routes, ollama_routes, token_routes):
        app.include_router(routes(dispatcher))
    app.include_router(decision_routes(decider))
    app.include_router(insight_routes(dispatcher.history, read_status))
    for kind in (KvbatonError, HTTPException, Exception):
        app.add_exception_handler(kind, _explain)
    return app


async def _explain(request: Request, error: Exception) -> JSONResponse:
    path = request.scope["path"]
    if isinstance(error, HTTPException):
        response = error_response(path, HttpError(error.status_code, f"{request.method} {path[:200]} is not supported"))
        response.headers.update(error.headers or {})
        return response
    return error_response(path, error if isinstance(error, KvbatonError) else router_failure())
