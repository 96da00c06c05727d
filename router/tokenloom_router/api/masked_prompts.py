"""The routes from which llm-d gets a request's token ids, masked as they are in the cache events.

llm-d calls them for every request that it routes. It sends no API key, only the password in the URL that it was given.
"""

import base64
import contextlib
import hmac
import json
from collections.abc import Awaitable, Callable

from fastapi import Request, Response
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenloom_router.admission.caller import Caller
from tokenloom_router.api.http.exchange import Uploads
from tokenloom_router.api.openai.bodies import ChatRequest, CompletionRequest
from tokenloom_router.api.openai.routes import PROTOCOL
from tokenloom_router.errors import InvalidArgumentError, RequestError, UnauthenticatedError, each
from tokenloom_router.requests.prompts.tokenizing import Prompts
from tokenloom_router.requests.validation import Validator
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.telemetry.cache_events.masks import Masks

_TENANT = "(cache events)"  # Its work takes turns with the tenants'.


class MaskedPrompts:
    def __init__(self, gate: Gate, secret: str, payload_limit: int) -> None:
        self._gate = gate
        self._secret = secret.strip().encode()
        self._masks = Masks(self._secret)
        self._uploads = Uploads(gate, payload_limit)
        self._routes: dict[str, Callable[[Request, Caller], Awaitable[str]]] = {
            "/kv-events/v1/chat/completions/render": self._chat,
            "/kv-events/v1/completions/render": self._completions,
        }

    def in_front_of(self, app: ASGIApp) -> ASGIApp:
        async def route(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["path"] not in self._routes or scope["method"] != "POST":
                await app(scope, receive, send)
                return
            with contextlib.suppress(ClientDisconnect):
                await (await self._answer(Request(scope, receive)))(scope, receive, send)

        return route

    async def _answer(self, request: Request) -> Response:
        caller = Caller(request.scope["path"], request.headers, statuses=PROTOCOL.statuses)
        try:
            self._check_password(caller)
            caller.tenant = _TENANT
            return Response(await self._routes[caller.route](request, caller), media_type="application/json")
        except RequestError as error:
            self._gate.refuse(caller, error)
            status, headers = PROTOCOL.status_of(error), {"x-request-id": caller.request_id}
            return Response(json.dumps(PROTOCOL.error_body(error, status)), status, headers, "application/json")

    def _check_password(self, caller: Caller) -> None:
        """Whoever can have a text masked can look for it in the events."""
        scheme, _, credentials = caller.headers.get("authorization", "").partition(" ")
        password = b""
        with contextlib.suppress(ValueError):
            password = base64.b64decode(credentials).partition(b":")[2]
        if scheme.lower() != "basic" or not hmac.compare_digest(password, self._secret):
            raise UnauthenticatedError("the password must be --kv-events-secret, as in http://llm-d:SECRET@HOST:PORT")

    async def _chat(self, request: Request, caller: Caller) -> str:
        body: ChatRequest = await self._uploads.read(request, ChatRequest, caller.tenant)
        with body.naming():
            ids = (await self._gate.service.render(caller, body.model, body.chat())).token_ids
        return await self._gate.service.read_input(
            caller.tenant, len(ids), lambda: json.dumps({"token_ids": self._masks.of_prompt(ids)})
        )

    async def _completions(self, request: Request, caller: Caller) -> str:
        body: CompletionRequest = await self._uploads.read(request, CompletionRequest, caller.tenant)
        service = self._gate.service
        if (count := len(body.prompts())) > (most := service.deployment.limits.max_concurrent_requests):
            raise InvalidArgumentError("prompt", f"may hold at most {most} prompts, but holds {count}")

        def work(_: Prompts, validator: Validator) -> str:
            prompts = each(raws, lambda raw: validator.validate(raw).input)
            return json.dumps([{"token_ids": self._masks.of_prompt(ids)} for ids in prompts])

        with body.naming():
            raws = body.raw_requests(service.can_infill)
            return await service.with_text(caller, body.model, "prompt", sum(raw.size for raw in raws), work)
