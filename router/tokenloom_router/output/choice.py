"""One choice of one request, as its caller sees it, and the decision to end it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from tokenloom_common.detokenizer import Vocabulary
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.errors import GenerationError, InvalidArgumentError
from tokenloom_router.output.stops import StopMatcher
from tokenloom_router.output.thinking import Thinking
from tokenloom_router.requests.grammars.matcher import Matcher, Schema
from tokenloom_router.requests.request import Request
from tokenloom_router.syntax.parts import Parts, joined
from tokenloom_router.syntax.spelling import ToolCall


class Finish(Enum):
    LENGTH = auto()
    EOS_TOKEN = auto()
    STOP_SEQUENCE = auto()
    STOP_TOKEN = auto()
    FORMAT_COMPLETE = auto()
    TOOL_CALLS = auto()


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Update:
    """A part of one choice's output."""

    choice: int
    text: str
    tokens: list[Token]
    finish: Finish | None = None
    stop: str | None = None
    calls: list[ToolCall] = field(default_factory=list)
    reasoning: str = ""
    vector: bytes = b""  # In float32, for a text that is pooled.

    @property
    def mean_logprob(self) -> float:
        return sum(token.logprob or 0 for token in self.tokens) / max(1, len(self.tokens))

    @staticmethod
    def join(parts: list["Update"]) -> "Update":
        last = parts[-1]
        text, tokens = "".join(part.text for part in parts), [token for part in parts for token in part.tokens]
        calls = joined(call for part in parts for call in part.calls)
        reasoning = "".join(part.reasoning for part in parts)
        return Update(last.choice, text, tokens, last.finish, last.stop, calls, reasoning, last.vector)


class Choice:
    def __init__(self, request: Request, index: int) -> None:
        self.request = request
        self.index = index
        self.generated = 0
        self.ending: Update | None = None  # Its only update, if it had ended before it was resumed.
        self.cached_tokens: int | None = None  # Of the caller's tokens, those found cached when first admitted.
        # The prompt's tokens that have their logprobs so far. One choice scores them for the whole request.
        self.scored = [Token(request.prompt[0])] if request.prompt_logprobs and index == 0 else None
        self.matcher = None
        if request.grammar:  # A ban may leave a text only its unusual spellings.
            bans = request.decoding.bad_words or request.decoding.no_repeat_ngram_size
            avoids = bans or any(bias < 0 for _, bias in request.decoding.sampling.logit_bias)
            self.matcher = Matcher(request.grammar, request.decoding.end_ids, forces=not avoids)
        self._stops = StopMatcher(request.stop, request.include_stop)
        self._reader, self.thinking, self._calls_begun = None, None, 0
        if reading := request.reading:
            self._reader = reading.reader(b"%b %d" % (request.digest, index))
            self.thinking = Thinking(reading, self._reader)
        source = request.grammar_source
        # A strict tool's call might get past its grammar in a form that only the reader knows, so calls always are.
        self._checked = {one.tool: one for one in source.schemas if one.tool or not one.exact} if source else {}
        self._updates: list[Update] = []  # Kept only for those checks.

    @property
    def mask(self) -> bytes | None:
        """The tokens that may come next. Empty allows all, and None is not known yet."""
        mask = self.matcher.mask if self.matcher else b""
        return (self.thinking.mask or mask) if self.thinking and mask is not None else mask

    def to_validate(self) -> list[tuple[Schema, str]]:
        """Once it has ended, the texts that must match schemas. A reply that was cut short is no success anyway."""
        if not self._updates or (whole := Update.join(self._updates)).finish in (Finish.LENGTH, Finish.STOP_SEQUENCE):
            return []
        texts = [(call.name, call.arguments) for call in whole.calls] or [("", whole.text)]
        return [(self._checked[name], text) for name, text in texts if name in self._checked]

    @property
    def resumed(self) -> list[int]:
        """The tokens that the caller already has."""
        return self.request.resumed[self.index] if self.index < len(self.request.resumed) else []

    @property
    def unscored(self) -> int:
        return 0 if self.scored is None else len(self.request.prompt) - len(self.scored)

    def restart_scoring(self) -> None:
        """For a prompt that must be computed again from its start."""
        if self.scored and self.unscored:
            del self.scored[1:]

    def replay(self, vocabulary: Vocabulary) -> None:
        """Take the `resumed` tokens as if they were being generated."""
        detokenizer = self.request.detokenizer(vocabulary)
        for id in self.resumed:
            if self.ending:
                raise InvalidArgumentError("resume", f"goes on after choice {self.index} has ended")
            try:
                update = self._append(wire.Token(id=id, text=detokenizer.add(id)))
            except InvalidArgumentError:
                raise InvalidArgumentError("resume", f"does not follow the grammar in choice {self.index}") from None
            if update.finish:
                self.ending = Update(self.index, "", [], update.finish, update.stop)

    def accept(self, result: wire.SpanResult) -> Iterator[Update]:
        """One update for each sampled token, up to the one that ends the choice. May raise a RequestError."""
        if result.all_banned:
            raise InvalidArgumentError(self._banning_field(), "leaves no token that may come next")
        if result.error:
            raise GenerationError(result.error)
        if self.scored is not None:
            self.scored += map(_with_logprobs, result.scored)
        for token in result.sampled:
            yield (update := self._append(token))
            if update.finish:
                return

    def _banning_field(self) -> str:
        request = self.request
        if request.decoding.no_repeat_ngram_size:
            return "no_repeat_ngram_size"
        if request.grammar and not request.decoding.bad_words and self.generated >= request.decoding.min_new_tokens:
            return request.grammar.field
        return "bad_words" if request.decoding.bad_words else "min_new_tokens"

    def _append(self, token: wire.Token) -> Update:
        self.generated += 1
        request, id, finish, generated = self.request, token.id, None, self.generated
        if id in request.stop_token_ids:
            finish = Finish.STOP_TOKEN
        elif id in request.eos_token_ids:
            finish = Finish.EOS_TOKEN
        text = "" if finish and not request.include_stop else token.text
        if self.matcher and not finish and self.matcher.advance(id):
            finish = Finish.FORMAT_COMPLETE
        if not finish and generated == request.max_new_tokens:
            finish = Finish.LENGTH
        # Thoughts and calls are taken out first, since stop strings apply to the answer alone.
        parts, finish = self._take_apart(id, text, finish)
        text, calls = parts.text, parts.calls
        text, stop = self._stops.add(text, armed=generated >= request.decoding.min_new_tokens)
        if stop is not None:
            calls = [call for call in calls if call.index < self._calls_begun]
            finish = Finish.TOOL_CALLS if self._calls_begun else Finish.STOP_SEQUENCE
        elif finish or calls:
            text += self._stops.flush()
        for call in calls:
            self._calls_begun += bool(call.id)
        tokens = [_with_logprobs(token) if request.decoding.logprobs else Token(id)]
        update = Update(self.index, text, tokens, finish, stop, calls, parts.reasoning)
        if self._checked:
            self._updates.append(update)
        return update

    def _take_apart(self, id: int, text: str, finish: Finish | None) -> tuple[Parts, Finish | None]:
        reader, reading = self._reader, self.request.reading
        if not (reader and reading and self.thinking):
            return Parts(text=text), finish
        special = id in reading.vocabulary.special_ids and finish not in (Finish.EOS_TOKEN, Finish.STOP_TOKEN)
        parts = reader.add(text, id if special else None)
        self.thinking.count(id, parts)
        if finish:
            last = reader.finish(cut=finish is Finish.LENGTH)
            parts = Parts(parts.reasoning + last.reasoning, parts.text + last.text, joined(parts.calls + last.calls))
        if reading.single_call and reader.called:
            return replace(parts, calls=[call for call in parts.calls if not call.index]), Finish.TOOL_CALLS
        return parts, Finish.TOOL_CALLS if reader.called and finish not in (None, Finish.LENGTH) else finish


def _with_logprobs(token: wire.Token) -> Token:
    return Token(token.id, token.logprob, tuple(zip(token.top_ids, token.top_logprobs, strict=True)))
