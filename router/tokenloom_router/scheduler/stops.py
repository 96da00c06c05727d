"""Finds stop strings in text that arrives in pieces."""


class StopMatcher:
    def __init__(self, stops: tuple[str, ...], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""

    def add(self, text: str, armed: bool = True) -> tuple[str, str | None]:
        """The text that is now safe to release, and the stop that ended it, if any.

        The stop that is completed first wins, so the result does not depend on how the text was cut into
        tokens. A stop that is completed while not `armed` is ordinary text.
        """
        if not self._stops:
            return text, None
        known, text = len(self._held), self._held + text
        if armed:
            starts = ((text.find(stop, max(0, known - len(stop) + 1)), stop) for stop in self._stops)
            matches = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
            if matches:
                end, start, stop = min(matches)
                self._held = ""
                return text[: end if self._include_stop else start], stop
        cut = min(_unfinished_start(text, stop) for stop in self._stops)
        self._held = text[cut:]
        return text[:cut], None

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _unfinished_start(text: str, stop: str) -> int:
    """Where the longest ending of `text` that `stop` could still complete begins."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
