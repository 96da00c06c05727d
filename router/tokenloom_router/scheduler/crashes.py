"""Learns from the steps that crashed the shards: which sequence may be at fault, and how large a step may be."""

from dataclasses import dataclass

from tokenloom_common.wire import shard_pb2 as wire

# Steps until the limit doubles again. A restart is dear, so it takes longer each time that growing has ended in one.
_FIRST_PATIENCE, _MOST_PATIENCE = 100, 100_000


@dataclass
class _Suspicion:
    position: int  # A step that computes the sequence this far clears it.
    isolated: bool
    alone: bool  # Whether it had the last crashed step to itself.


class Crashes:
    """Most crashes are no request's fault. A sequence runs alone only after two, and is blamed after two more."""

    def __init__(self, rows: int) -> None:
        self.rows = self._full_rows = rows
        self._calm_steps, self._patience = 0, _FIRST_PATIENCE
        self._has_shrunk = False
        self._suspects: dict[int, _Suspicion] = {}  # By sequence.

    @property
    def isolated(self) -> list[int]:
        return [id for id, suspicion in self._suspects.items() if suspicion.isolated]

    @property
    def calm(self) -> bool:
        return not self._suspects and self.rows == self._full_rows

    def shrink(self, rows: int) -> bool:
        """Halve the steps after one of so many rows ran out of memory. False if they cannot be made smaller."""
        rows = min(self.rows, rows)
        if rows > 1:
            if self._has_shrunk and self._calm_steps >= self._patience:
                self._patience = min(4 * self._patience, _MOST_PATIENCE)
            self.rows, self._calm_steps, self._has_shrunk = rows // 2, 0, True
        return rows > 1

    def blame(self, step: wire.Step) -> int | None:
        """Note a step that crashed, and return the sequence that is now known to be the cause, if any."""
        alone = len(step.spans) == 1
        for span in step.spans:
            position, earlier = span.start + len(span.tokens), self._suspects.get(span.sequence)
            if earlier and earlier.alone and alone and earlier.position == position:
                self.rows = self._full_rows  # Any lack of memory was its doing.
                return span.sequence
            self._suspects[span.sequence] = _Suspicion(position, alone or earlier is not None, alone)
        return None

    def survived(self, step: wire.Step) -> None:
        for span in step.spans if self._suspects else ():
            suspicion = self._suspects.get(span.sequence)
            if suspicion and span.start + len(span.tokens) >= suspicion.position:
                self.forget(span.sequence)
        self._calm_steps += 1
        if self._calm_steps % self._patience == 0:
            self.rows = min(2 * self.rows, self._full_rows)

    def forget(self, id: int) -> None:
        self._suspects.pop(id, None)
