"""Decides which calls may generate, and keeps count of those that have not ended."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tokenloom_router.caller import Caller
from tokenloom_router.errors import OverloadedError, UnavailableError
from tokenloom_router.places import Places


class Intake:
    def __init__(self, places: int, waited_ahead: Callable[[str, int], float]) -> None:
        self._places = Places("the queue", places)
        self._waited_ahead = waited_ahead
        self._most_unread = places
        self._unread: dict[int, Caller] = {}  # Oldest first.
        self._calls = 0
        self.empty = asyncio.Event()
        self.empty.set()

    @contextmanager
    def enter(self, caller: Caller, choices: int, priority: int) -> Iterator[Callable[[], None]]:
        """Yields a function that gives the places back early, for a stream that has only its reader to wait for."""
        if caller.deadline is not None:
            # Work on a request that then misses its deadline is lost to everyone, so half must be left for the work.
            waited, left = self._waited_ahead(caller.tenant, priority), caller.deadline - time.monotonic()
            if 2 * waited > left > 0:
                problem = f"the queue is {waited:.1f} s long, over half of the time until the call's deadline"
                raise OverloadedError(problem, waited - left / 2)
        with ExitStack() as places:
            places.enter_context(self._places.take(choices, caller.tenant, priority))

            def step_aside() -> None:
                places.close()
                self._keep_unread(caller)

            self._calls += 1
            self.empty.clear()
            try:
                yield step_aside
            finally:
                self._unread.pop(id(caller), None)
                self._calls -= 1
                if not self._calls:
                    self.empty.set()

    def _keep_unread(self, caller: Caller) -> None:
        self._unread[id(caller)] = caller
        if len(self._unread) > self._most_unread:
            for generation in self._unread.pop(next(iter(self._unread))).generations:
                generation.abandon(UnavailableError("the stream was left unread for too long, and its end is gone"))
