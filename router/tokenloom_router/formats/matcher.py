"""Holds one choice to a grammar, token by token."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from llguidance import LLMatcher

from tokenloom_router.errors import GenerationError


class Format(NamedTuple):
    lark: str  # A grammar in llguidance's syntax.
    field: str  # Of the request: the one to blame.


@dataclass(frozen=True)
class Grammar:
    start: LLMatcher  # Never advanced, so every request that has this grammar can copy it.
    first_mask: bytes
    may_be_empty: bool


class Matcher:
    def __init__(self, grammar: Grammar, end_ids: Collection[int]) -> None:
        self._grammar = grammar
        self._end_ids = end_ids
        self._state: LLMatcher | None = None
        self.complete = False  # Whether nothing more can follow.
        self.mask = self._with_ends(grammar.first_mask) if grammar.may_be_empty else grammar.first_mask

    def advance(self, token: int) -> None:
        state = self._state = self._state or self._grammar.start.deep_copy()
        state.consume_token(token)
        mask = b"" if state.is_stopped() else state.compute_bitmask()
        if state.is_error():
            raise GenerationError(f"the format is too complex to go on with: {state.get_error().splitlines()[0]:.200}")
        self.complete = state.is_stopped()
        self.mask = self._with_ends(mask) if not self.complete and state.is_accepting() else mask

    def _with_ends(self, mask: bytes) -> bytes:
        """The grammar knows no real EOS token, since each request has its own."""
        bits = bytearray(mask)
        for id in self._end_ids:
            bits[id // 8] |= 1 << id % 8
        return bytes(bits)
