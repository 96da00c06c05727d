"""What a draft token costs on this machine, learnt from the times of steps."""

from collections import deque

_FEW_ROWS, _MANY_ROWS = 2, 16
_REMEMBERED = 32
_RANGE = 4, 64


class StepTimes:
    """A step of few rows takes as long as reading the weights. One of many takes as long as computing its rows.

    Their ratio differs tenfold between machines. Other work only ever slows a step, so the quickest recent ones count.
    """

    def __init__(self, guess: float) -> None:
        self.cheap_rows = guess  # Computing this many takes about as long as reading the weights once.
        self._reading: deque[float] = deque(maxlen=_REMEMBERED)
        self._each_row: deque[float] = deque(maxlen=_REMEMBERED)

    def add(self, rows: int, seconds: float) -> None:
        if rows <= _FEW_ROWS:
            self._reading.append(seconds)
        elif rows >= _MANY_ROWS:
            self._each_row.append(seconds / rows)
        if self._reading and self._each_row and (each_row := min(self._each_row)):
            self.cheap_rows = min(max(min(self._reading) / each_row, _RANGE[0]), _RANGE[1])
