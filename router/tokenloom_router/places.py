"""A bound on work in progress."""

from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom_router.errors import OverloadedError

# An input above this many bytes or characters is costly enough to be kept apart from the others.
LARGE_INPUT = 64 << 10


class Places:
    """Refuses at once, and never waits."""

    def __init__(self, name: str, count: int) -> None:
        self._name = name
        self._count = count
        self._taken = 0

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self._taken + count > self._count:
            raise OverloadedError(f"{self._name} is full: {self._taken} of its {self._count} places are taken")
        self._taken += count
        try:
            yield
        finally:
            self._taken -= count
