"""The HTTP ports' applications."""

import functools
from collections.abc import Awaitable, Callable, Collection

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_common.settings import Settings
from tokenloom_router.admission.caller import NO_ROUTE, Caller, NoRouteError
from tokenloom_router.admission.origins import ForbiddenError, Origins
from tokenloom_router.admission.slots import QueueSlots
from tokenloom_router.api.anthropic import routes as anthropic
from tokenloom_router.api.cohere import routes as cohere
from tokenloom_router.api.http import openapi
from tokenloom_router.api.http.body import Json
from tokenloom_router.api.http.exchange import Exchange, Uploads
from tokenloom_router.api.http.route import Route
from tokenloom_router.api.openai import routes as openai
from tokenloom_router.api.tei import routes as tei
from tokenloom_router.api.tgi import headers as tgi_headers
from tokenloom_router.api.tgi import routes as tgi
from tokenloom_router.errors import RequestError, UnauthenticatedError
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.telemetry.metrics import Metrics

_ROUTES = (*openai.ROUTES, *anthropic.ROUTES, *cohere.ROUTES, *tgi.ROUTES, *tei.ROUTES)
_PROBES = ("/health", "/health/ready", "/ping", "/")


class _App(FastAPI):
    def openapi(self) -> Json:
        return _document()


@functools.cache
def _document() -> Json:
    return openapi.document(_ROUTES, _PROBES)


def make_app(gate: Gate, metrics: Metrics, settings: Settings, origins: Origins, connections: int) -> ASGIApp:
    app = _App(title="Tokenloom", redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    uploads = Uploads(gate, settings.payload_limit)
    # A connection that is being answered never makes room. Even with the overdraft, an eighth is left for probes.
    answering = QueueSlots("the HTTP port, under this limit of open files,", connections * 7 // 16)

    def endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            pooling = gate.pooling if route.path == "/" else None
            chosen = tei.AT_ROOT[pooling.tasks[-1]] if pooling else route
            return Exchange(chosen, gate, uploads, answering, settings.event_ids)

        return answer

    # Of two routes with one path, the first names the methods in a 405.
    for route in _ROUTES:
        app.router.add_route(route.path, endpoint(route), ["POST" if route.body else "GET"])

    def own_tenant(request: Request) -> list[str] | None:
        if not gate.access.authenticates:  # A caller could name any tenant as its own.
            return []
        try:
            return [gate.access.tenant_of(_caller_of(request, "/metrics"))]
        except UnauthenticatedError:
            return None

    _add_open_routes(app, gate, metrics, own_tenant)
    if settings.cors_allow_origin:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_allow_origin,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["retry-after", "x-request-id", *tgi_headers.NAMES],
        )
    return _guarded(app, gate, origins)


def make_metrics_app(gate: Gate, metrics: Metrics, origins: Origins) -> ASGIApp:
    app = FastAPI(openapi_url=None)
    _add_open_routes(app, gate, metrics, lambda _: metrics.tenants)
    return _guarded(app, gate, origins)


def _guarded(app: FastAPI, gate: Gate, origins: Origins) -> ASGIApp:
    """Refuses, and logs, the requests that may not reach a route or have none."""
    hint = "/docs lists the routes" if app.openapi_url else "this port has only /metrics and the probes"

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        response = _refuse(gate, request, NoRouteError(f"{error.detail}: {hint}"), error.status_code)
        response.headers.update(error.headers or {})
        return response

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope)
        answer: ASGIApp = app
        try:
            origins.check(request.headers)
        except ForbiddenError as error:
            answer = _refuse(gate, request, error, 403)
        await answer(scope, receive, send)

    return guard


def _refuse(gate: Gate, request: Request, error: RequestError, status: int) -> Response:
    caller, path = _caller_of(request, NO_ROUTE), request.scope["path"]
    caller.statuses, caller.refusal = {RequestError: status}, {"method": request.method, "path": path}
    gate.refuse(caller, error)
    protocol = openai.PROTOCOL if path.startswith("/v1") else tgi.PROTOCOL
    protocol = anthropic.PROTOCOL if path.startswith("/v1/messages") else protocol
    return JSONResponse(protocol.error_body(error, status), status, {"x-request-id": caller.request_id})


def _caller_of(request: Request, route: str) -> Caller:
    return Caller(route, request.headers, certified_name=request.state.certified_name)


def _add_open_routes(
    app: FastAPI, gate: Gate, metrics: Metrics, tenants: Callable[[Request], Collection[str] | None]
) -> None:
    """Those that need no key. `tenants` gives the names that a scrape may see."""

    async def ready(request: Request) -> Response:
        return Response(status_code=200 if gate.ready else 503)

    async def live(request: Request) -> Response:
        return Response()

    async def scrape(request: Request) -> Response:
        return Response(metrics.render(tenants(request)), media_type=CONTENT_TYPE_LATEST)

    for path, answer in {**dict.fromkeys(_PROBES, ready), "/health/live": live, "/metrics": scrape}.items():
        app.router.add_route(path, answer, ["GET"])
