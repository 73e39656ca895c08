"""The HTTP front door."""

import contextlib
import socket
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse

from router.dispatcher import Dispatcher


def create_app(dispatcher: Dispatcher) -> FastAPI:
    app = FastAPI(openapi_url=None)  # FastAPI's documentation pages load scripts from elsewhere

    @app.get("/health")
    async def health() -> JSONResponse:
        if obstacle := dispatcher.obstacle():
            return JSONResponse({"status": "unavailable", "reason": obstacle.message}, status_code=503)
        return JSONResponse({"status": "ok"})

    return app


class HttpServer(uvicorn.Server):
    def __init__(self, dispatcher: Dispatcher, listener: socket.socket) -> None:
        super().__init__(uvicorn.Config(create_app(dispatcher), log_config=None, access_log=False, lifespan="off"))
        self._listener = listener

    async def run_until_stopped(self) -> None:
        await self.serve([self._listener])

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Signals are for the process that hosts the router to handle."""
        yield
