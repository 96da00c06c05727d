"""Decides which calls may generate, and keeps count of those that have not ended."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tokenloom_router.caller import Caller
from tokenloom_router.deadlines import Ceilings
from tokenloom_router.errors import OverloadedError, UnavailableError
from tokenloom_router.places import Places


class Intake:
    def __init__(self, places: int, waited_ahead: Callable[[str, int], float]) -> None:
        self._places = Places("the queue", places)
        self._waited_ahead = waited_ahead
        self._ceilings = Ceilings()
        self._most_unread = 2 * places  # With the overdraft, this many can end in one step.
        self._unread: dict[int, Caller] = {}  # Oldest first.
        self._calls = 0
        self.empty = asyncio.Event()
        self.empty.set()

    @contextmanager
    def enter(self, caller: Caller, choices: int, priority: int) -> Iterator[Callable[[], None]]:
        """Yields a function that gives the places back early, for a stream that has only its reader to wait for."""
        with ExitStack() as places:
            places.enter_context(self._within_deadline(caller, choices, priority))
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

    @contextmanager
    def _within_deadline(self, caller: Caller, choices: int, priority: int) -> Iterator[None]:
        """Work on a request that then misses its deadline is lost to everyone."""
        tenant, held = caller.tenant, self._places.held(caller.tenant)
        given = math.inf if caller.deadline is None else max(0.001, caller.deadline - caller.arrived_at)
        if 2 * (waited := self._waited_ahead(tenant, priority)) > given:
            problem = f"the queue is {waited:.1f} s long, over half of the time until the call's deadline"
            raise OverloadedError(problem, waited - given / 2)
        if not self._ceilings.allows(tenant, self._places.held(tenant, priority), given):
            raise OverloadedError(
                f"with {held} requests open, this tenant's calls have been missing their deadlines", 1
            )
        try:
            yield
        finally:
            if not (now := self._places.held(tenant)):
                self._ceilings.forget(tenant)
            elif caller.generations and caller.deadline is not None:
                self._ceilings.learn(tenant, max(held, now) + choices, given, time.monotonic() - caller.arrived_at)

    def _keep_unread(self, caller: Caller) -> None:
        self._unread[id(caller)] = caller
        if len(self._unread) > self._most_unread:
            for generation in self._unread.pop(next(iter(self._unread))).generations:
                generation.abandon(UnavailableError("the stream was left unread for too long, and its end is gone"))
