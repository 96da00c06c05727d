"""POST /v1/completions."""

from dataclasses import replace

from tokenloom_router.api.http.route import Call
from tokenloom_router.api.openai import shapes
from tokenloom_router.api.openai.bodies import CompletionRequest
from tokenloom_router.api.openai.writer import Writer
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.generation import Generation
from tokenloom_router.scheduler.sequence import Token, Update
from tokenloom_router.service import Service


async def complete(call: Call) -> str | None:
    body: CompletionRequest = call.body
    service, limits = call.service, call.service.deployment.limits
    if (count := len(body.prompts())) > (most := limits.max_concurrent_requests):
        raise InvalidArgumentError("prompt", f"may hold at most {most} prompts, but holds {count}")
    if (body.best_of or 0) * count > most:
        raise InvalidArgumentError("best_of", f"may be at most {most // count}, but is {body.best_of}")
    async with service.generate(call.caller, body.raw_requests(service.can_infill), body.stream) as generations:
        # Each choice repeats its prompt's logprobs, so a cheap request could ask for a huge reply.
        for request in (generation.request for generation in generations):
            if request.prompt_logprobs and body.n > (most := limits.max_total_tokens // max(1, len(request.input))):
                raise InvalidArgumentError("n", f"may be at most {most} for this prompt with echo and logprobs")
        writer = _CompletionWriter(service, body, generations)
        return await (writer.stream(call.emit) if body.stream else writer.whole())


class _CompletionWriter(Writer):
    def __init__(self, service: Service, body: CompletionRequest, generations: list[Generation]) -> None:
        super().__init__(service, body, generations, "cmpl", "text_completion")
        self._body = body
        self._prompts = body.prompts()
        self._offsets: dict[int, int] = {}  # For each choice, the length of its tokens' text so far.

    def _kept(self, choices: list[Update]) -> list[Update]:
        if len(choices) == self._n:
            return choices
        best = sorted(choices, key=lambda choice: -choice.mean_logprob)[: self._n]
        return [replace(choice, choice=rank) for rank, choice in enumerate(best)]

    def _choice(self, at: int, update: Update, first: bool) -> shapes.CompletionChoice:
        common, text, tokens = self._common(at, update), update.text, update.tokens
        if self._body.echo and first:
            text, tokens = self._echo(at) + text, self._generations[at].prompt_logprobs + tokens
        logprobs = None if self._body.logprobs is None else self._logprobs(common["index"], tokens)
        return {**common, "text": text, "logprobs": logprobs}

    def _echo(self, at: int) -> str:
        prompt, body = self._prompts[at], self._body
        if isinstance(prompt, str) and body.truncate_prompt_tokens is None and body.truncation_side is None:
            return prompt
        return self._service.decode(self._generations[at].request.input)

    def _logprobs(self, index: int, tokens: list[Token]) -> shapes.CompletionLogprobs:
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
            offsets.append(self._offsets.setdefault(index, 0))
            self._offsets[index] += len(text)
        return {
            "tokens": texts,
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [alternatives(token) for token in tokens],
            "text_offset": offsets,
        }
