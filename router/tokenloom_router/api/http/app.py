"""The HTTP port's application."""

import functools
from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tokenloom_common.config import Listen
from tokenloom_router.api.http import openapi
from tokenloom_router.api.http.body import Json
from tokenloom_router.api.http.exchange import Exchange, Uploads
from tokenloom_router.api.http.route import Route
from tokenloom_router.api.openai import routes as openai
from tokenloom_router.api.tgi import routes as tgi
from tokenloom_router.errors import RequestError
from tokenloom_router.service import Gate

_ROUTES = (*openai.ROUTES, *tgi.ROUTES)
_PROBES = ("/health", "/ping", "/")


class _App(FastAPI):
    def openapi(self) -> Json:
        return _document()


@functools.cache
def _document() -> Json:
    return openapi.document(_ROUTES, _PROBES)


def make_app(gate: Gate, listen: Listen) -> FastAPI:
    app = _App(title="Tokenloom", redoc_url=None, swagger_ui_oauth2_redirect_url=None)
    uploads = Uploads(listen.payload_limit)

    async def probe(request: Request) -> Response:
        return Response(status_code=200 if gate.ready else 503)

    def endpoint(route: Route) -> Callable[[Request], Awaitable[Response]]:
        async def answer(request: Request) -> Response:
            return Exchange(route, gate, uploads)

        return answer

    # Of two routes with one path, the first names the methods in a 405.
    for route in _ROUTES:
        app.router.add_route(route.path, endpoint(route), ["POST" if route.body else "GET"])
    for path in _PROBES:
        app.router.add_route(path, probe, ["GET"])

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
            expose_headers=["retry-after"],
        )
    return app
