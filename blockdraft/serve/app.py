"""The routes, and the checks before them."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from blockdraft.serve.access import Access
from blockdraft.serve.errors import ApiError
from blockdraft.serve.exchange import Endpoint, json_response
from blockdraft.serve.prompts import ServedModel
from blockdraft.serve.scheduler import Scheduler

PATHS = "POST to /v1/chat/completions or /v1/completions, or GET /v1/models, /health or /metrics"


@dataclass(frozen=True)
class Guard:
    app: ASGIApp
    check: Callable[[str, Headers], None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            await json_response(error.body(), error.status)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


def make_app(
    model: ServedModel, scheduler: Scheduler, access: Access, max_body_bytes: int
) -> ASGIApp:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    large_bodies = ThreadPoolExecutor(1)
    for path, prepare in (
        ("/v1/chat/completions", model.prepare_chat),
        ("/v1/completions", model.prepare_completion),
    ):
        endpoint = Endpoint(model, prepare, scheduler, max_body_bytes, large_bodies)
        app.router.routes.append(Route(path, endpoint, methods=["POST"]))
    entry = {
        "id": model.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "blockdraft",
        "max_model_len": model.max_length,
    }

    @app.get("/v1/models")
    async def list_models() -> Response:
        return json_response({"object": "list", "data": [entry]})

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Response:
        model.check_name(name)
        return json_response(entry)

    @app.get("/health")
    async def health() -> Response:
        scheduler.check_running()
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(scheduler.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(ApiError)
    async def refuse(_: Request, error: ApiError) -> Response:
        return json_response(error.body(), error.status)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> Response:
        message = f"{HTTPStatus(error.status_code).phrase}. {PATHS}."
        response = await refuse(request, ApiError(message, status=error.status_code))
        response.headers.update(error.headers or {})
        return response

    return guarded(app, access)


def guarded(app: ASGIApp, access: Access) -> ASGIApp:
    """A browser asks without the key whether its page may call, so CORS stands between the two."""
    app = Guard(app, access.check_key)
    if access.origins:
        app = CORSMiddleware(app, access.origins, ("GET", "POST"), allow_headers=("*",))
    return Guard(app, lambda _, headers: access.check_sender(headers))
