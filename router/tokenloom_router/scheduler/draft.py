"""The guesses at one sequence's next tokens."""

from tokenloom_router.formats.matcher import Matcher
from tokenloom_router.scheduler.record import Record

_MATCH_LENGTHS = 8, 4, 2


class Draft:
    def __init__(self) -> None:
        self.guesses: list[int] = []
        self.masks: list[bytes] = []  # Under a grammar, the one that follows each guess.
        self.wanted = 0  # How many guesses the next step should have.
        self.computed = 0  # Tokens whose KV the draft model has.
        self.barred = False
        self.record = Record()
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

    def add(self, guess: int, matcher: Matcher | None, end_ids: list[int]) -> None:
        """A guess that would end the sequence is left out, since nothing is drawn after it. So are all later ones."""
        if matcher and not self.guesses:
            self._ahead = matcher.copy()
        if guess in end_ids or (self._ahead and not self._ahead.look_past(guess)):
            self.wanted = len(self.guesses)
            return
        self.guesses.append(guess)
        if self._ahead and self._ahead.mask:
            self.masks.append(self._ahead.mask)

    def clear(self, known: int) -> None:
        """The draft model's KV stays good for at most the `known` first tokens."""
        self.guesses, self.masks, self.wanted, self._ahead = [], [], 0, None
        self.computed = min(self.computed, known)
