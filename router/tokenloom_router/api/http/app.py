"""The HTTP ports' applications."""

import functools
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from tokenloom_common.config import Listen
from tokenloom_router.api.http import openapi
from tokenloom_router.api.http.body import Json
from tokenloom_router.api.http.exchange import Exchange, Uploads
from tokenloom_router.api.http.route import Route
from tokenloom_router.api.openai import routes as openai
from tokenloom_router.api.tgi import routes as tgi
from tokenloom_router.errors import RequestError
from tokenloom_router.gate import Gate
from tokenloom_router.telemetry.metrics import Metrics

_ROUTES = (*openai.ROUTES, *tgi.ROUTES)
_PROBES = ("/health", "/health/ready", "/ping", "/")


class _App(FastAPI):
    def openapi(self) -> Json:
        return _document()


@functools.cache
def _document() -> Json:
    return openapi.document(_ROUTES, _PROBES)


def make_app(gate: Gate, metrics: Metrics, listen: Listen) -> FastAPI:
    app = _App(title="Tokenloom", redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    uploads = Uploads(listen.payload_limit)

    def endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return Exchange(route, gate, uploads)

        return answer

    # Of two routes with one path, the first names the methods in a 405.
    for route in _ROUTES:
        app.router.add_route(route.path, endpoint(route), ["POST" if route.body else "GET"])
    # With authentication on, who the tenants are is not for every caller to see.
    _add_open_routes(app, gate, lambda: metrics.render(tenants=not gate.access.authenticates))

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        protocol = openai.PROTOCOL if request.scope["path"].startswith("/v1") else tgi.PROTOCOL
        problem = protocol.error_body(RequestError(f"{error.detail}: /docs lists the routes"), error.status_code)
        return JSONResponse(problem, error.status_code, error.headers)

    if listen.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=listen.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id"],
        )
    return app


def make_metrics_app(gate: Gate, metrics: Metrics) -> FastAPI:
    app = FastAPI(openapi_url=None)
    _add_open_routes(app, gate, lambda: metrics.render(tenants=True))
    return app


def _add_open_routes(app: FastAPI, gate: Gate, render: Callable[[], bytes]) -> None:
    """Those that need no key."""

    async def ready(request: Request) -> Response:
        return Response(status_code=200 if gate.ready else 503)

    async def live(request: Request) -> Response:
        return Response()

    async def scrape(request: Request) -> Response:
        return Response(render(), media_type=CONTENT_TYPE_LATEST)

    for path, answer in {**dict.fromkeys(_PROBES, ready), "/health/live": live, "/metrics": scrape}.items():
        app.router.add_route(path, answer, ["GET"])
