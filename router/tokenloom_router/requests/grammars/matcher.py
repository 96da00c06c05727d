"""Holds one choice to a grammar, token by token."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher

from tokenloom_router.errors import InvalidArgumentError

NO_SPELLING = "needs text that the model's vocabulary cannot spell"
# Each draft token needs a mask of its own, outside the masks' budget.
# So a grammar gets drafts only while masks are quick.
_QUICK_SECONDS = 0.002
# Once a mask or a token has taken this much CPU time, its grammar is followed off the event loop.
SLOW_SECONDS = 0.02
_MOST_FORCED_BYTES = 1024  # All the text that must come next is tokenized again for each of its tokens.


class Schema(NamedTuple):
    """A JSON Schema as its caller gave it."""

    field: str
    tool: str  # Empty for the answer's.
    text: str
    exact: bool = False  # Whether its grammar in JSON allows nothing that is invalid.

    def refusal(self, problem: str) -> InvalidArgumentError:
        return InvalidArgumentError(self.field, f"(of the tool {self.tool!r}) {problem}" if self.tool else problem)


class GrammarSource(NamedTuple):
    lark: str  # A grammar in llguidance's syntax.
    field: str  # Of the request: the one to blame, unless a schema is.
    schemas: tuple[Schema, ...] = ()


@dataclass
class Grammar:
    field: str
    start: LLMatcher  # Never advanced, so every request that has this grammar can copy it.
    first_mask: bytes
    may_be_empty: bool
    piece: Callable[[int], bytes]  # A token's text.
    slow: bool = False


class Matcher:
    """`compute_mask` and `advance` usually take microseconds. Under a slow grammar they must run on a thread."""

    def __init__(self, grammar: Grammar, end_ids: Collection[int], forces: bool = True) -> None:
        """If it `forces`, text that must come next can have only the tokens that the tokenizer would give it."""
        self._forces = forces
        self._grammar = grammar
        self._end_ids = end_ids
        self._state: LLMatcher | None = None
        self._consumed: bool | None = None  # What `advance` will return, if `consume` has already done its work.
        self.mask: bytes | None = None
        self.forced: int | None = None  # The only token in the mask, if it spells text that must come next.
        self.seconds = 0.0  # What the last mask took.
        self.waited = 0  # For how many steps the next has been put off.

    @property
    def quick(self) -> bool:
        return self.seconds < _QUICK_SECONDS and not self._grammar.slow

    @property
    def slow(self) -> bool:
        """The first mask never is, since the grammar has it."""
        return self._grammar.slow and self._state is not None

    @property
    def slow_to_advance(self) -> bool:
        return self._grammar.slow and self._consumed is None

    def copy(self) -> "Matcher":
        other = Matcher(self._grammar, self._end_ids, self._forces)
        other._state, other.mask = self._state and self._state.deep_copy(), self.mask
        return other

    def look_past(self, token: int) -> bool:
        """On a copy: advance, and compute the mask. False if the text cannot go on through this token."""
        if not (self.quick and self.mask and self.mask[token // 8] >> token % 8 & 1):
            return False
        start = time.perf_counter()
        try:
            if self.advance(token):
                return False
            self.compute_mask()
        except InvalidArgumentError:
            return False
        self.seconds = time.perf_counter() - start
        return True

    def compute_mask(self) -> None:
        self.mask = self.next_mask()

    def next_mask(self) -> bytes:
        """While `mask` is None nothing else touches the matcher, so any thread may call this."""
        start = time.thread_time()
        if self._state is None:
            self._state = self._grammar.start.deep_copy()
            mask, may_end = self._grammar.first_mask, self._grammar.may_be_empty
        else:
            mask, may_end = self._state.compute_bitmask(), self._state.is_accepting()
            self.forced = None if may_end else self._forced_token(self._state, mask)
            if self.forced is not None:
                mask = (1 << self.forced).to_bytes(len(mask), "little")
        if time.thread_time() - start > SLOW_SECONDS:
            self._grammar.slow = True
        self._check(self._state)
        return self._with_ends(mask) if may_end else mask

    def advance(self, token: int) -> bool:
        """Returns whether the text is complete, so that nothing more can follow."""
        self.mask = None
        if self._consumed is None:
            self.consume(token)
        complete, self._consumed = self._consumed, None
        return bool(complete)

    def consume(self, token: int) -> None:
        """The costly part of `advance`. While `mask` is None, any thread may do it beforehand."""
        start = time.thread_time()
        self._state = self._state or self._grammar.start.deep_copy()
        self._state.consume_token(token)
        if time.thread_time() - start > SLOW_SECONDS:
            self._grammar.slow = True
        self._check(self._state)
        self._consumed = self._state.is_stopped()

    def _forced_token(self, state: LLMatcher, mask: bytes) -> int | None:
        if not 0 < len(state.compute_ff_bytes()) <= _MOST_FORCED_BYTES:
            return None
        allowed = int.from_bytes(mask, "little")
        if allowed.bit_count() == 1:
            return allowed.bit_length() - 1
        tokens = state.compute_ff_tokens() if self._forces else []
        if not (tokens and allowed >> tokens[0] & 1):
            return None
        # Only its fragments are taken from the model. A longer token may be the one that it was trained on.
        length = len(self._grammar.piece(tokens[0]))
        while allowed and len(self._grammar.piece(other := allowed.bit_length() - 1)) <= length:
            allowed ^= 1 << other
        return None if allowed else tokens[0]

    def _check(self, state: LLMatcher) -> None:
        if state.is_error():
            cause = state.get_error().splitlines()[0]
            problem = NO_SPELLING if cause == "NoExtensionBias" else f"is too complex to go on with: {cause:.200}"
            raise InvalidArgumentError(self._grammar.field, problem)

    def _with_ends(self, mask: bytes) -> bytes:
        """The grammar knows no real EOS token, since each request has its own."""
        bits = bytearray(mask)
        for id in self._end_ids:
            bits[id // 8] |= 1 << id % 8
        return bytes(bits)
