"""POST /v1/completions."""

from dataclasses import dataclass, replace

from tokenloom_common.detokenizer import Detokenizer, Vocabulary
from tokenloom_router.api.http.route import Call
from tokenloom_router.api.openai import shapes
from tokenloom_router.api.openai.bodies import CompletionRequest
from tokenloom_router.api.openai.writer import Writer
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.output.choice import Token, Update
from tokenloom_router.output.generation import Generation


async def complete(call: Call) -> str | None:
    body: CompletionRequest = call.body
    service, limits = call.service, call.service.deployment.limits
    if (count := len(body.prompts())) > (most := limits.max_concurrent_requests):
        raise InvalidArgumentError("prompt", f"may hold at most {most} prompts, but holds {count}")
    if (body.best_of or 0) * count > most:
        raise InvalidArgumentError("best_of", f"may be at most {most // count}, but is {body.best_of}")
    async with call.generate(body.raw_requests(service.can_infill), body.stream) as generations:
        # Each choice repeats its prompt's logprobs, so a cheap request could ask for a huge reply.
        for request in (generation.request for generation in generations):
            if request.prompt_logprobs and body.n > (most := limits.max_total_tokens // max(1, len(request.input))):
                raise InvalidArgumentError("n", f"may be at most {most} for this prompt with echo and logprobs")
        writer = _CompletionWriter(call, generations)
        return await (writer.stream() if body.stream else writer.whole())


@dataclass
class _Cursor:
    """Follows a text token by token."""

    detokenizer: Detokenizer
    length: int = 0

    def advance(self, id: int) -> int:
        """Returns where the token's text starts. The parts of one character all start where it does."""
        start = self.length + self.detokenizer.breaks_character(id)
        self.length += len(self.detokenizer.add(id))
        return start


class _CompletionWriter(Writer):
    def __init__(self, call: Call, generations: list[Generation]) -> None:
        super().__init__(call, generations, "cmpl", "text_completion")
        body: CompletionRequest = call.body
        self._body = body
        self._prompts = body.prompts()
        self._echoes = body.echo
        self._echoed: dict[int, tuple[str, list[int]]] = {}  # By prompt.
        self._cursors: dict[int, _Cursor] = {}  # By choice.

    def _kept(self, choices: list[Update]) -> list[Update]:
        if len(choices) == self._n:
            return choices
        best = sorted(choices, key=lambda choice: -choice.mean_logprob)[: self._n]
        return [replace(choice, choice=rank) for rank, choice in enumerate(best)]

    def _choice(self, at: int, update: Update, first: bool) -> shapes.CompletionChoice:
        common, generation, vocabulary = self._common(at, update), self._generations[at], self._service.vocabulary
        if self._echoes and at not in self._echoed:
            self._echoed[at] = self._echo(at)
        echo, offsets = self._echoed[at] if self._echoes and first else ("", [])
        if self._body.logprobs is None:
            return {**common, "text": echo + update.text, "logprobs": None}
        if first:
            self._cursors[common["index"]] = _Cursor(generation.request.detokenizer(vocabulary), len(echo))
        tokens = (generation.prompt_logprobs if first else []) + update.tokens
        logprobs: shapes.CompletionLogprobs = {
            "tokens": [vocabulary.text(token.id) for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [_alternatives(vocabulary, token) for token in tokens],
            "text_offset": offsets + [self._cursors[common["index"]].advance(token.id) for token in update.tokens],
        }
        return {**common, "text": echo + update.text, "logprobs": logprobs}

    def _echo(self, at: int) -> tuple[str, list[int]]:
        """The prompt's text, and with logprobs where each of its tokens starts."""
        prompt, prompts, request = self._prompts[at], self._service.prompts, self._generations[at].request
        if isinstance(prompt, str) and not request.truncated:
            special = self._body.add_special_tokens is not False
            # A text with no tokens at all is given to the model as BOS.
            return prompt, (prompts.starts(prompt, special) or [0]) if request.prompt_logprobs else []
        text = prompts.decode(request.input, skip_special_tokens=False)
        cursor = _Cursor(Detokenizer(prompts.vocabulary, (), skip_special_tokens=False))
        return text, list(map(cursor.advance, request.input)) if request.prompt_logprobs else []


def _alternatives(vocabulary: Vocabulary, token: Token) -> dict[str, float] | None:
    """The token itself is under its text. So is each other one, unless that would not tell it apart."""
    if token.logprob is None:
        return None
    own, entries = vocabulary.text(token.id), dict[str, float]()
    for id, logprob in token.top:
        key = vocabulary.text(id)
        if id != token.id and key.encode() != (piece := vocabulary.piece(id)):  # A part of a character.
            key = "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
        if id != token.id and (key == own or key in entries):
            key = f"token_id:{id}"
        entries[key] = logprob
    return entries | {own: token.logprob}
