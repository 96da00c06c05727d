"""One choice of one request, and the decision to end it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.request import Request
from tokenloom_router.scheduler.blocks import block_key
from tokenloom_router.scheduler.stops import StopMatcher


class Finish(Enum):
    LENGTH = auto()
    EOS_TOKEN = auto()
    STOP_SEQUENCE = auto()
    STOP_TOKEN = auto()


class Token(NamedTuple):
    id: int
    logprob: float | None = None
    top: tuple[tuple[int, float], ...] = ()


@dataclass
class Update:
    """A part of one choice's output."""

    choice: int
    text: str
    tokens: list[Token]
    finish: Finish | None = None
    stop: str | None = None

    @staticmethod
    def join(parts: list["Update"]) -> "Update":
        last = parts[-1]
        text, tokens = "".join(part.text for part in parts), [token for part in parts for token in part.tokens]
        return Update(last.choice, text, tokens, last.finish, last.stop)


class Sequence:
    def __init__(self, id: int, request: Request, choice: int) -> None:
        self.id = id
        self.request = request
        self.choice = choice
        self.tokens = list(request.prompt)
        self.computed = 0  # Tokens whose KV exists, or will when the step in flight ends.
        self.blocks: list[int] = []
        self.source_blocks: list[int] = []
        self.passed = 0  # How many of the first blocks are behind the window, and back in the pool.
        self.cached_tokens: int | None = None  # Of the caller's tokens, those found cached when first admitted.
        # The prompt's tokens that have their logprobs so far. One choice scores them for the whole request.
        self.scored = [Token(self.tokens[0])] if request.prompt_logprobs and choice == 0 else None
        # All but its own tokens that decides what a block holds.
        self._root_key = block_key(request.adapter.files.digest.encode() if request.adapter else b"", request.source)
        self._keys: list[bytes] = []
        self._stops = StopMatcher(request.stop, request.include_stop)

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unscored(self) -> int:
        return 0 if self.scored is None else len(self.request.prompt) - len(self.scored)

    @property
    def held_blocks(self) -> list[int]:
        return self.source_blocks + self.blocks[self.passed :]

    @property
    def missing_blocks(self) -> int:
        return -(-len(self.tokens) // BLOCK_TOKENS) - len(self.blocks)

    def key(self, block: int) -> bytes:
        while len(self._keys) <= block:
            start = len(self._keys) * BLOCK_TOKENS
            parent = self._keys[-1] if start else self._root_key
            self._keys.append(block_key(parent, self.tokens[start : start + BLOCK_TOKENS]))
        return self._keys[block]

    def source_keys(self) -> list[bytes]:
        """An encoder reads both ways, so each of these blocks depends on the whole source."""
        return [block_key(self._root_key, [start]) for start in range(0, len(self.request.source), BLOCK_TOKENS)]

    def accept(self, result: wire.SpanResult) -> Update | None:
        """Take a span's result. Returns nothing in the middle of a prompt."""
        if self.scored is not None:
            self.scored += map(_with_logprobs, result.scored)
        if result.sampled:
            return self._append(result.sampled[0])
        return None if self.remaining else Update(self.choice, "", [], Finish.LENGTH)

    def _append(self, token: wire.Token) -> Update:
        request = self.request
        self.tokens.append(token.id)
        finish = None
        if token.id in request.stop_token_ids:
            finish = Finish.STOP_TOKEN
        elif token.id in request.eos_token_ids:
            finish = Finish.EOS_TOKEN
        text = "" if finish and not request.include_stop else token.text
        text, stop = self._stops.add(text, armed=self.generated >= request.decoding.min_new_tokens)
        if stop is not None:
            finish = Finish.STOP_SEQUENCE
        elif not finish and self.generated == request.max_new_tokens:
            finish = Finish.LENGTH
        if finish:
            text += self._stops.flush()
        tokens = [_with_logprobs(token) if request.decoding.logprobs else Token(token.id)]
        return Update(self.choice, text, tokens, finish, stop)


def _with_logprobs(token: wire.Token) -> Token:
    return Token(token.id, token.logprob, tuple(zip(token.top_ids, token.top_logprobs, strict=True)))
