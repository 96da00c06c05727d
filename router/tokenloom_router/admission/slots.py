"""Bounds on work in progress. They refuse at once, and never wait."""

import math
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from tokenloom_common.config import DEFAULT_TENANT
from tokenloom_router.errors import OverloadedError

# An input above this many bytes or characters is costly enough to be kept apart from the others.
LARGE_INPUT = 64 << 10


class QueueSlots:
    """When they are all taken, a tenant still gets its equal share, on an overdraft of as many again.

    Those over their share are refused until the overdraft is repaid, so nothing that was admitted is thrown out.
    In the overdraft's first half, only its slots of the same or a better priority count against a tenant's share.
    That half also lets a request of any size in while half of the slots are free, or a large one would never be.
    """

    def __init__(self, name: str, count: int) -> None:
        self._name = name
        self._count = count
        self._held: dict[str, Counter[int]] = {}  # By tenant, and then by priority.
        self._stay = 0.0  # For how many seconds a slot has lately been held.
        self.taken = 0

    @contextmanager
    def take(self, count: int, tenant: str = DEFAULT_TENANT, priority: int = 0, owed: bool = False) -> Iterator[None]:
        """Slots that are `owed` may use the whole overdraft."""
        excess = self.taken + count - self._count
        roomy = excess <= (self._count if owed else 0) or (2 * self.taken <= self._count and count <= self._count)
        if not roomy and (excess > self._count or not self._within_share(count, excess, tenant, priority)):
            state = "is full" if self.taken >= self._count else f"has no room for {count} more"
            problem = f"{self._name} {state}: it has {self._count} slots, and {self.taken} are in use"
            raise OverloadedError(problem, self._stay * excess / self._count)
        self._change(count, tenant, priority)
        start = time.monotonic()
        try:
            yield
        finally:
            self._change(-count, tenant, priority)
            self._stay += (time.monotonic() - start - self._stay) / 16

    @property
    def overdrawn(self) -> bool:
        return self.taken > self._count

    def held(self, tenant: str, up_to_priority: float = math.inf) -> int:
        return sum(held for level, held in self._held.get(tenant, {}).items() if level <= up_to_priority)

    def _within_share(self, count: int, excess: int, tenant: str, priority: int) -> bool:
        ahead = self.held(tenant, priority if 2 * excess <= self._count else math.inf)
        return ahead + count <= max(1, self._count // (len(self._held) + (tenant not in self._held)))

    def _change(self, count: int, tenant: str, priority: int) -> None:
        self.taken += count
        held = self._held.setdefault(tenant, Counter())
        held[priority] += count
        if not held[priority]:
            del held[priority]
        if not held:
            del self._held[tenant]
