"""The page, the figures that it polls, and `/metrics`."""

import asyncio
from importlib.resources import files
from typing import Any, Protocol

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.datastructures import Headers
from starlette.types import Scope

from kvbaton_core.errors import KvbatonError
from router.insight.history import History
from router.insight.metrics import Metrics
from router.insight.models import other_models
from router.insight.overview import SHOWN_REQUESTS, Recent, overview
from router.insight.record import unpack_records
from router.insight.tallies import unpack_tallies

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
    "vary": "accept",
}
_FILES = {
    f"/ui/{file.name}": (file.read_bytes(), _TYPES[suffix])
    for file in files(__package__).joinpath("static").iterdir()
    if (suffix := file.name.rpartition(".")[2]) in _TYPES
}
_FILES["/"] = _FILES.pop("/ui/index.html")


class ReadStatus(Protocol):
    async def __call__(self, name: str = "", counts: dict[str, int] | None = None) -> dict[str, Any]:
        """Returns the status of the model with this name or adapter. It reads the counts, unless it is given them."""


def page_file(scope: Scope) -> Response | None:
    """Returns the dashboard's static file for this request, or None if it is for something else.

    The files hold nothing about the cluster, and need no key: the page is where a browser's user gives one.
    Ollama's clients probe `/` too, and unlike a browser they do not ask for HTML.
    """
    path = scope["path"]
    if path not in _FILES or scope["method"] != "GET":
        return None
    if path == "/" and "text/html" not in Headers(scope=scope).get("accept", ""):
        return None
    content, media_type = _FILES[path]
    return Response(content, media_type=media_type, headers=_HEADERS)


def insight_routes(history: History, read_status: ReadStatus) -> APIRouter:
    routes = APIRouter()

    @routes.get("/metrics")
    async def metrics() -> Response:
        status = await read_status("", counts := await history.counts())
        others = await asyncio.gather(*(read_status(name, counts) for name in other_models(status)))
        text = await asyncio.to_thread(Metrics(status, counts, others).text)  # many models would hold up the streams
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})

    @routes.get("/ui/live")
    async def live(request: Request, model: str = "") -> Response:
        status, tenant = await read_status(model), request.state.tenant
        try:
            records = await history.recent(tenant, SHOWN_REQUESTS, status["model"])
            tallies = await history.tallies(tenant, status["model"])
        except KvbatonError:  # the status says that the registry is out of reach
            records, tallies = [], []
        recent = Recent(unpack_records(records), unpack_tallies(tallies), bool(tenant), SHOWN_REQUESTS)
        figures = await asyncio.to_thread(overview, status, recent)  # long prompts would hold up the streams
        return _json(figures | {"status": status, "own_only": recent.own_only})

    @routes.get("/ui/timings/{request_id}")
    async def timings(request: Request, request_id: str, model: str = "") -> Response:
        records = unpack_records(await history.recent(request.state.tenant, SHOWN_REQUESTS, model))
        return _json(next((record.timings for record in records if record.id == request_id), None))

    return routes


def _json(document: object) -> Response:
    return Response(to_json(document), media_type="application/json", headers={"cache-control": "no-store"})
