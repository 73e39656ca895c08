"""The HTTP front door."""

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
