"""The HTTP routes, and what they share."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenloom_router import errors
from tokenloom_router.api import openai
from tokenloom_router.places import LARGE_INPUT, Places
from tokenloom_router.service import Gate


class _TooLargeError(errors.InvalidArgumentError):
    pass


class _TooSlowError(errors.InvalidArgumentError):
    pass


# A body takes no place in the queue until it is whole. These two bound what stalled uploads can hold.
_LARGE_UPLOADS = 32
_UPLOAD_SECONDS = 60
_STATUSES = {
    errors.InvalidArgumentError: 400,
    errors.UnknownModelError: 404,
    _TooSlowError: 408,
    _TooLargeError: 413,
    errors.OverloadedError: 429,
    errors.GenerationError: 500,
    errors.UnavailableError: 503,
}
_EVENT_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


def make_app(gate: Gate, payload_limit: int) -> FastAPI:
    app = FastAPI(openapi_url=None)
    large_uploads = Places("the queue for large bodies", _LARGE_UPLOADS)

    @app.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if gate.ready else 503)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return _Reply(
            lambda: _read_json(request, payload_limit, large_uploads),
            lambda body, emit: openai.complete(gate.service, body, emit),
        )

    @app.exception_handler(HTTPException)
    async def no_route(request: Request, error: HTTPException) -> Response:
        problem = errors.RequestError(f"{error.detail}: the routes are GET /health and POST /v1/completions")
        return JSONResponse(openai.error_body(problem, error.status_code), error.status_code, error.headers)

    return app


async def _read_json(request: Request, limit: int, large_uploads: Places) -> Any:
    body = bytearray()
    try:
        async with asyncio.timeout(_UPLOAD_SECONDS), AsyncExitStack() as held:
            async for chunk in request.stream():
                if len(body) <= LARGE_INPUT < len(body) + len(chunk):
                    held.enter_context(large_uploads.take(1))
                body += chunk
                if len(body) > limit:
                    raise _TooLargeError("body", f"may have at most {limit} bytes")
    except TimeoutError:
        raise _TooSlowError("body", f"must arrive within {_UPLOAD_SECONDS} s") from None
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise errors.InvalidArgumentError("body", f"is not valid JSON: {error}") from None


class _Reply(Response):
    """Runs a handler that returns a JSON body or emits server-sent events, and cancels it if the client hangs up."""

    def __init__(
        self, read: Callable[[], Awaitable[Any]], handle: Callable[[Any, openai.Emit], Awaitable[bytes | None]]
    ) -> None:
        super().__init__()
        self._read = read
        self._handle = handle

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streaming = False

        async def emit(data: str) -> None:
            nonlocal streaming
            if not streaming:
                streaming = True
                await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
            await send({"type": "http.response.body", "body": f"data: {data}\n\n".encode(), "more_body": True})

        try:
            body = await _unless_disconnected(self._handle(await self._read(), emit), receive)
            response = Response(body, media_type="application/json")
        except ClientDisconnect:
            return
        except errors.RequestError as error:
            status = _STATUSES[type(error)]
            problem = openai.error_body(error, status)
            retry = {"retry-after": str(error.retry_after_seconds)} if isinstance(error, errors.OverloadedError) else {}
            response = JSONResponse(problem, status, retry)
            if streaming:
                await emit(json.dumps(problem))
        await (send({"type": "http.response.body"}) if streaming else response(scope, receive, send))


async def _unless_disconnected(work: Awaitable[bytes | None], receive: Receive) -> bytes | None:
    # The body has been read, so the only message that can still arrive is the disconnect.
    task, hang_up = asyncio.ensure_future(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([task, hang_up], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hang_up.cancel()
