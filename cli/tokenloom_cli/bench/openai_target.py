"""Any server with OpenAI's routes."""

import base64
import json
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from tokenloom_cli import http_client
from tokenloom_cli.bench.openai_stream import Transcript, error_message
from tokenloom_cli.bench.options import Options
from tokenloom_cli.bench.target import Chat, Reply, Request, RequestError, Target, Texts
from tokenloom_common.errors import FatalError, one_line

# These count the tokens in every message if asked to. Other servers may refuse the option.
_COUNTING_OWNERS = ("tokenloom", "vllm")
_UNAUTHORIZED = (401, 403)
# What reading a body of another shape raises.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, aiohttp.http.HttpProcessingError)


@asynccontextmanager
async def connect(url: str, options: Options) -> AsyncIterator[Target]:
    base, headers = http_client.root_of(url) + "/v1", http_client.authorization(options.api_key)
    tls = http_client.tls(options.tls_ca, options.tls_identity)
    # A connection for each request: reusing one that the server is just closing would count as its failure.
    connector = aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls)
    async with aiohttp.ClientSession(connector=connector, headers=headers, timeout=aiohttp.ClientTimeout()) as session:
        try:
            target = _OpenAiTarget(session, base, options.model, await _models(session, base, options))
        except _MALFORMED:
            raise FatalError(f"{base}/models does not list models as OpenAI does (see --url)") from None
        yield target


async def _models(session: aiohttp.ClientSession, base: str, options: Options) -> list[dict[str, Any]]:
    timeout = aiohttp.ClientTimeout(total=options.timeout)
    try:
        async with session.get(f"{base}/models", timeout=timeout, allow_redirects=False) as response:
            if response.status == 404 and options.model:
                return []
            if response.status != 200:
                hint = "" if response.status in _UNAUTHORIZED else " (see --url and --model)"
                raise FatalError(f"{base}/models answered {await _refusal(response)}{hint}")
            return list(json.loads(await response.read())["data"])
    except (aiohttp.ClientError, TimeoutError) as error:
        flags = "--url, and for TLS --tls-ca and the flag --tls-identity, whose variable is not used here"
        raise FatalError(f"no server is ready at {base} (see {flags}): {one_line(error)}") from None


async def _refusal(response: aiohttp.ClientResponse) -> str:
    try:
        reason: str | None = error_message(json.loads(await response.read()))
    except _MALFORMED:
        reason = response.reason
    if response.status not in _UNAUTHORIZED:
        hint = ""
    elif "authorization" in response.request_info.headers:
        hint = " (check --api-key)"
    else:
        hint = " (pass this server's key as --api-key; TOKENLOOM_API_KEY is not sent to --url)"
    return f"HTTP {response.status}: {reason}{hint}"


class _OpenAiTarget:
    protocol, task = "openai", "generate"

    def __init__(
        self, session: aiohttp.ClientSession, base: str, model: str | None, models: list[dict[str, Any]]
    ) -> None:
        if not (model or models):
            raise FatalError(f"{base}/models lists no model; name one with --model")
        self._session, self.address = session, base
        self.model: str = model or models[0]["id"]
        entry = next((one for one in models if one["id"] == self.model), models[0] if models else {})
        self.vocab_size: int | None = (entry.get("meta") or {}).get("n_vocab")  # As llama.cpp gives it.
        self._stream_options = {"include_usage": True}
        if entry.get("owned_by") in _COUNTING_OWNERS:
            self._stream_options["continuous_usage_stats"] = True

    async def send(self, request: Request) -> Reply:
        route, body = self._post(request)
        transcript = Transcript()
        try:
            async with self._session.post(self.address + route, json=body, allow_redirects=False) as response:
                if response.status != 200:
                    raise RequestError(await _refusal(response))
                if isinstance(request.prompt, Texts):
                    return Reply([], int(json.loads(await response.read())["usage"]["total_tokens"]), None)
                async for line in response.content:
                    transcript.add(line, time.perf_counter())
            return transcript.reply()
        except aiohttp.ClientError as error:
            raise RequestError(one_line(error)) from None
        except _MALFORMED as error:
            raise RequestError(f"the stream is not in OpenAI's format: {one_line(error)}") from None

    def _post(self, request: Request) -> tuple[str, dict[str, Any]]:
        if isinstance(given := request.prompt, Texts):
            common = {"model": self.model, "truncate_prompt_tokens": -1}
            if given.task == "classify":
                raise RequestError("OpenAI's protocol has no route that classifies; use --address")
            if given.task == "rerank":
                return "/rerank", common | {"query": given.query, "documents": given.texts}
            return "/embeddings", common | {"input": given.texts, "encoding_format": "base64"}
        body: dict[str, Any] = {"model": self.model, "max_tokens": request.max_tokens, **request.sampling}
        body |= {"stream": True, "stream_options": self._stream_options}
        if request.ignore_eos:  # An extension, which the user's own prompts should not depend on.
            body["ignore_eos"] = True
        if isinstance(request.prompt, Chat):
            url = "data:image/jpeg;base64," + base64.b64encode(request.prompt.image).decode()
            image = {"type": "image_url", "image_url": {"url": url}}
            messages = request.prompt.with_image(lambda text: [image, {"type": "text", "text": text}])
            return "/chat/completions", body | {"messages": messages}
        return "/completions", body | {"prompt": request.prompt}
