"""One sequence's draft: the tokens that are proposed to come next."""

from collections.abc import Iterator

from tokenloom_router.requests.grammars.matcher import Matcher
from tokenloom_router.scheduler.speculation.acceptance import AcceptanceRate

_MATCH_LENGTHS = 8, 4, 2


class Draft:
    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.masks: list[bytes] = []  # Under a grammar, the one that follows each token.
        self.seconds = 0.0  # What those took.
        self.wanted = 0  # How many tokens the next step should have.
        self.forced = False  # Whether its last draft tokens were those that its grammar forced.
        self.computed = 0  # Tokens whose KV the draft model has.
        self.barred = False  # After a failure that its draft tokens may have caused, it gets no more.
        self.acceptance = AcceptanceRate()
        self._ahead: Matcher | None = None
        self._text = ""  # The sequence, with a character for each token, which `str` can search at C's speed.

    def look_up(self, tokens: list[int]) -> list[int]:
        """What followed the last time that the sequence ended as it does now."""
        text = self._text = self._text + "".join(map(chr, tokens[len(self._text) :]))
        for length in _MATCH_LENGTHS:
            if (at := text.rfind(text[-length:], 0, -1)) >= 0:
                # If that runs into the present, the text is repeating itself with this period.
                return (tokens[at + length : at + length + self.wanted] * self.wanted)[: self.wanted]
        return []

    def forced_tokens(self, matcher: Matcher) -> Iterator[int]:
        """Each must be added before the next is taken."""
        while len(self.tokens) < self.wanted and (token := (self._ahead or matcher).forced) is not None:
            yield token

    def add(self, token: int, matcher: Matcher | None, end_ids: list[int]) -> None:
        """A token that would end the sequence is left out, since nothing is drawn after it. So are all later ones."""
        if matcher and not self.tokens:
            self._ahead = matcher.copy()
        if token in end_ids or (self._ahead and not self._ahead.look_past(token)):
            self.wanted = len(self.tokens)
            return
        self.tokens.append(token)
        if self._ahead and self._ahead.mask:
            self.masks.append(self._ahead.mask)
            self.seconds += self._ahead.seconds

    def clear(self, known: int) -> None:
        """The draft model's KV stays good for at most the `known` first tokens."""
        self.tokens, self.masks, self.seconds, self.wanted, self._ahead = [], [], 0, 0, None
        self.computed = min(self.computed, known)
