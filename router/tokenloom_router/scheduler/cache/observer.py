"""What the scheduler tells of its prefix cache."""

from typing import Protocol

from tokenloom_router.scheduler.sequence import Sequence


class CacheObserver(Protocol):
    """It is called while a step is planned or committed, so it must not wait for anything."""

    def stored(self, sequence: Sequence, block: int) -> None:
        """The sequence's block at this position can now be shared, under the key `sequence.tables.key(block)`."""

    def evicted(self, key: bytes) -> None:
        """The key may be of any cache group, though only the first group's blocks are reported as stored."""

    def cleared(self) -> None: ...
