"""One HTTP request, from its first byte to its last."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import AsyncExitStack, nullcontext
from typing import Any

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from tokenloom_router import errors
from tokenloom_router.admission.caller import Caller
from tokenloom_router.admission.slots import LARGE_INPUT, QueueSlots
from tokenloom_router.api.http.body import Body, loads
from tokenloom_router.api.http.events import Events
from tokenloom_router.api.http.route import Call, Route, TooLargeError, TooSlowError
from tokenloom_router.api.tgi import headers as tgi_headers
from tokenloom_router.runtime.gate import Gate

# A body takes no queue slot until it is whole. These two bound what stalled uploads can hold.
_LARGE_UPLOADS = 32
_UPLOAD_SECONDS = 60
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx gathers the events.
]


class Uploads:
    def __init__(self, gate: Gate, limit: int) -> None:
        self._gate = gate
        self._limit = limit
        self._large = QueueSlots("the queue for large bodies", _LARGE_UPLOADS)

    async def read(self, request: Request, kind: type[Body] | None, tenant: str) -> Any:
        body = bytearray()
        async with AsyncExitStack() as held:
            try:
                async with asyncio.timeout(_UPLOAD_SECONDS):
                    async for chunk in request.stream():
                        if len(body) <= LARGE_INPUT < len(body) + len(chunk):
                            held.enter_context(self._large.take(1, tenant))
                        body += chunk
                        if len(body) > self._limit:
                            raise TooLargeError("body", f"may have at most {self._limit} bytes; see --payload-limit")
            except TimeoutError:
                raise TooSlowError("body", f"must arrive within {_UPLOAD_SECONDS} s") from None
            if kind is None or len(body) <= LARGE_INPUT:
                return kind and kind.parse(loads(body))
            return await self._gate.service.read_input(tenant, len(body), lambda: kind.parse(loads(body)))


class Exchange(Response):
    """Runs a route's handler, and cancels it if the client hangs up."""

    def __init__(self, route: Route, gate: Gate, uploads: Uploads, answering: QueueSlots, event_ids: bool) -> None:
        super().__init__()
        self._route = route
        self._gate = gate
        self._uploads = uploads
        self._answering = answering
        self._event_ids = event_ids

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route, request, streaming = self._route, Request(scope, receive), False
        generates = route.generates and route.body is not None
        caller = Caller(route.path.replace(":path", ""), request.headers, generates, request.state.certified_name)
        caller.statuses = route.protocol.statuses
        call: Call

        async def write(data: bytes) -> None:
            nonlocal streaming
            if not streaming:
                streaming = True
                headers = [*_EVENT_HEADERS, (b"x-request-id", caller.request_id.encode())]
                if route.protocol.tgi_headers:
                    headers += ((key.encode(), value.encode()) for key, value in tgi_headers.of_stream(call).items())
                await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send({"type": "http.response.body", "body": data, "more_body": True})

        async def handle(body: Body | None) -> str | None:
            nonlocal call
            async with self._gate.hold_weights(caller):
                call = Call(self._gate.service, caller, body, request.path_params, events)
                reply = await route.handle(call)
                await events.flush()
                return reply

        events = Events(caller, write, self._event_ids)
        try:
            with self._gate.admit(caller):
                body = await self._uploads.read(request, route.body, caller.tenant)
                with self._answering.take(1, caller.tenant), body.naming() if body else nullcontext():
                    reply = await _unless_disconnected(handle(body), receive)
            timings = tgi_headers.of_reply(call) if generates and route.protocol.tgi_headers and reply else None
            # 204 tells a caller that already has a stream's last event not to ask again.
            response = Response(reply, 200, timings, "application/json") if reply else Response(status_code=204)
        except ClientDisconnect:
            return
        except errors.RequestError as error:
            status = route.protocol.status_of(error)
            problem = json.dumps(route.protocol.error_body(error, status))
            response = Response(problem, status, _hints(error), "application/json")
            events.emit_failure(problem, "error" if route.protocol.named_events else "")
            await events.flush()
        response.headers["x-request-id"] = caller.request_id
        await (send({"type": "http.response.body"}) if streaming else response(scope, receive, send))


def _hints(error: errors.RequestError) -> dict[str, str]:
    if isinstance(error, errors.OverloadedError):
        return {"retry-after": str(error.retry_after_seconds)}
    return {"www-authenticate": "Bearer"} if isinstance(error, errors.UnauthenticatedError) else {}


async def _unless_disconnected(work: Awaitable[str | None], receive: Receive) -> str | None:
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
