"""The guesses at one sequence's next tokens, and how its earlier ones have fared."""

from tokenloom_router.formats.matcher import Matcher

# Each token halves the weight of the record in about this many more. Misses fade too, so guessing is tried again.
_FADING = 0.5 ** (1 / 14)
_MOST_SLOWING = 8  # Each draft in a row that misses at once slows the fading, so that trying again costs ever less.
_FIRST_CHANCE = 0.7
_MATCH_LENGTHS = 8, 4, 2


class Draft:
    def __init__(self) -> None:
        self.guesses: list[int] = []
        self.masks: list[bytes] = []  # Under a grammar, the one that follows each guess.
        self.wanted = 0  # How many guesses the next step should have.
        self.computed = 0  # Tokens whose KV the draft model has.
        self.barred = False
        self._hits = self._tries = 0.0
        self._slowing = 1
        self._ahead: Matcher | None = None
        self._text = ""  # The sequence, with a character for each token, which `str` can search at C's speed.

    def best_length(self, cost: float, most: int) -> int:
        """The number of guesses that gives the most tokens for the time, if each costs this part of a plain step."""
        chance = (self._hits + _FIRST_CHANCE) / (self._tries + 1)
        length, tokens = 0, 1.0
        while length < most and (gain := chance ** (length + 1)) > cost * tokens / (1 + length * cost):
            length, tokens = length + 1, tokens + gain
        return length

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

    def record(self, guesses: int, standing: int) -> None:
        if guesses:
            self._slowing = 1 if standing else min(self._slowing + 1, _MOST_SLOWING)
        fading = _FADING ** ((standing + 1) / self._slowing)
        self._hits = self._hits * fading + standing
        self._tries = self._tries * fading + standing + (standing < guesses)

    def clear(self, known: int) -> None:
        """The draft model's KV stays good for at most the `known` first tokens."""
        self.guesses, self.masks, self.wanted, self._ahead = [], [], 0, None
        self.computed = min(self.computed, known)
