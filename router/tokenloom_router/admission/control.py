"""Decides which calls may generate, and keeps count of those that have not ended."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from tokenloom_router.admission.caller import Caller
from tokenloom_router.admission.deadlines import ConcurrencyLimits
from tokenloom_router.admission.slots import QueueSlots
from tokenloom_router.errors import OverloadedError, UnavailableError

_POLL_SECONDS = 0.01


class AdmissionControl:
    def __init__(self, slots: int, waited_ahead: Callable[[str, int], float]) -> None:
        self._slots = QueueSlots("the queue", slots)
        self._waited_ahead = waited_ahead
        self._limits = ConcurrencyLimits()
        self._most_unread = 2 * slots  # With the overdraft, this many can end in one step.
        self._unread: dict[int, Caller] = {}  # Oldest first.
        self._calls = 0
        self.empty = asyncio.Event()
        self.empty.set()

    async def wait_if_paused(self, caller: Caller) -> None:
        """Calls that have waited for new weights all come at once, and must not be refused for that."""
        while caller.was_paused and self._slots.overdrawn:  # noqa: ASYNC110 (Only an update pays for polling.)
            await asyncio.sleep(_POLL_SECONDS)

    @contextmanager
    def enter(self, caller: Caller, choices: int, priority: int) -> Iterator[Callable[[], None]]:
        """Yields a function that gives the slots back early, for a stream that has only its reader to wait for."""
        with ExitStack() as slots:
            slots.enter_context(self._within_deadline(caller, choices, priority))
            slots.enter_context(self._slots.take(choices, caller.tenant, priority, owed=caller.was_paused))

            def step_aside() -> None:
                slots.close()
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
        tenant, held = caller.tenant, self._slots.held(caller.tenant)
        given = math.inf if caller.deadline is None else max(0.001, caller.deadline - caller.arrived_at)
        if 2 * (waited := self._waited_ahead(tenant, priority)) > given:
            problem = f"the queue is {waited:.1f} s long, over half of the time until the call's deadline"
            raise OverloadedError(problem, waited - given / 2)
        if not self._limits.allows(tenant, self._slots.held(tenant, priority), given):
            raise OverloadedError(
                f"with {held} requests open, this tenant's calls have been missing their deadlines", 1
            )
        try:
            yield
        finally:
            if not (now := self._slots.held(tenant)):
                self._limits.forget(tenant)
            elif caller.generations and caller.deadline is not None:
                self._limits.learn(tenant, max(held, now) + choices, given, time.monotonic() - caller.arrived_at)

    def _keep_unread(self, caller: Caller) -> None:
        self._unread[id(caller)] = caller
        if len(self._unread) > self._most_unread:
            for generation in self._unread.pop(next(iter(self._unread))).generations:
                generation.abandon(UnavailableError("the stream was left unread for too long, and its end is gone"))
