"""OpenAI's completions protocol."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

from tokenloom_router.api.openai_request import FIELD_NAMES, CompletionRequest
from tokenloom_router.errors import InvalidArgumentError, RequestError, UnknownModelError
from tokenloom_router.generation import Generation
from tokenloom_router.scheduler.sequence import Finish, Token, Update
from tokenloom_router.service import Service

Emit: TypeAlias = Callable[[str], Awaitable[None]]
Json: TypeAlias = dict[str, Any]

_ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}


async def complete(service: Service, body: Any, emit: Emit) -> bytes | None:
    """Return the whole reply, or emit it as events."""
    request = CompletionRequest.parse(body)
    prompts, limit = request.prompts(), service.deployment.limits.max_concurrent_requests
    if len(prompts) > limit:
        raise InvalidArgumentError("prompt", f"may hold at most {limit} prompts, but holds {len(prompts)}")
    raws = [request.raw_request(prompt) for prompt in prompts]
    try:
        async with service.generate(raws, request.stream) as generations:
            _limit_echoes(generations, service.deployment.limits.max_total_tokens)
            completion = _Completion(service, request, generations)
            return await (completion.stream(emit) if request.stream else completion.whole())
    except InvalidArgumentError as error:
        raise InvalidArgumentError(FIELD_NAMES.get(error.field, error.field), error.problem) from None


def _limit_echoes(generations: list[Generation], limit: int) -> None:
    """Each choice repeats its prompt's logprobs, so a cheap request could ask for a huge reply."""
    for request in (generation.request for generation in generations):
        if request.prompt_logprobs and request.n * len(request.input) > limit:
            most = limit // len(request.input)
            raise InvalidArgumentError("n", f"may be at most {most} for this prompt with echo and logprobs")


def error_body(error: RequestError, status: int) -> Json:
    return {
        "error": {
            "message": str(error),
            "type": _ERROR_TYPES.get(status, "invalid_request_error"),
            "param": error.field if isinstance(error, InvalidArgumentError) else None,
            "code": "model_not_found" if isinstance(error, UnknownModelError) else None,
        }
    }


class _Completion:
    def __init__(self, service: Service, request: CompletionRequest, generations: list[Generation]) -> None:
        self._service = service
        self._request = request
        self._generations = generations
        self._prompts = request.prompts()
        self._offsets: dict[int, int] = {}  # For each choice that has begun, the length of its tokens' text.
        adapter = generations[0].request.adapter
        self._header = {
            "id": f"cmpl-{generations[0].id}",
            "object": "text_completion",
            "created": int(time.time()),
            "model": adapter.files.name if adapter else service.deployment.model_id,
            "system_fingerprint": service.fingerprint(adapter),
        }

    async def whole(self) -> bytes:
        updates = [(at, update) for at, one in enumerate(self._generations) for update in await one.choices()]
        # Off the loop: with alternatives, a long reply has a hundred thousand tokens to spell.
        return (await asyncio.to_thread(self._chunk, updates, True)).encode()

    async def stream(self, emit: Emit) -> None:
        options = self._request.stream_options

        async def forward(at: int, generation: Generation) -> None:
            async for update in generation.updates():
                arguments = [(at, update)], bool(options.continuous_usage_stats)
                echoing = self._request.echo and self._index(at, update) not in self._offsets
                await emit(await asyncio.to_thread(self._chunk, *arguments) if echoing else self._chunk(*arguments))

        tasks = [asyncio.create_task(forward(at, generation)) for at, generation in enumerate(self._generations)]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        if options.include_usage:
            await emit(self._chunk([], True))
        await emit("[DONE]")

    def _chunk(self, updates: list[tuple[int, Update]], usage: bool) -> str:
        """`updates` pairs each with the number of its prompt."""
        # Encoded one by one: the encoder holds the GIL, and the event loop can run between its calls.
        choices = ", ".join(json.dumps(self._choice(at, update)) for at, update in updates)
        rest = json.dumps(self._header | {"usage": self._usage() if usage else None})
        return f'{rest.removesuffix("}")}, "choices": [{choices}]}}'

    def _index(self, at: int, update: Update) -> int:
        return at * self._request.n + update.choice

    def _choice(self, at: int, update: Update) -> Json:
        generation, index = self._generations[at], self._index(at, update)
        text, tokens = update.text, update.tokens
        if self._request.echo and index not in self._offsets:
            text, tokens = self._echo(at) + text, generation.prompt_logprobs + tokens
        self._offsets.setdefault(index, 0)
        return {
            "index": index,
            "text": text,
            "logprobs": None if self._request.logprobs is None else self._logprobs(index, tokens),
            "finish_reason": update.finish and ("length" if update.finish is Finish.LENGTH else "stop"),
            "seed": generation.request.decoding.seed,
        }

    def _echo(self, at: int) -> str:
        prompt = self._prompts[at]
        if isinstance(prompt, str) and self._request.truncate_prompt_tokens is None:
            return prompt
        return self._service.decode(self._generations[at].request.input)

    def _logprobs(self, index: int, tokens: list[Token]) -> Json:
        spell = self._service.vocabulary.text

        def alternatives(token: Token) -> dict[str, float] | None:
            if token.logprob is None:
                return None
            entries: dict[str, float] = {}
            for id, logprob in (*token.top, (token.id, token.logprob)):
                entries.setdefault(spell(id), logprob)  # Parts of characters all spell alike; the likeliest stays.
            return entries

        texts, offsets = [spell(token.id) for token in tokens], []
        for text in texts:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [alternatives(token) for token in tokens],
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        prompt = sum(len(generation.request.input) for generation in self._generations)
        generated = sum(generation.generated_tokens for generation in self._generations)
        cached = sum(generation.cached_tokens for generation in self._generations)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": generated,
            "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
        }
