"""Bounds the router's time in sending messages. One costs more than all else that it does for a token."""

import asyncio
import time
from collections.abc import Callable

# At about 90 µs each, a quarter of a core. A second's worth may be sent at once.
_MESSAGES_PER_SECOND = 2500
_LEAST_HOLD, _MOST_HOLD = 0.01, 0.1


class Pacer:
    """Beyond the rate, streams gather their tokens until each can send one message."""

    def __init__(self) -> None:
        self._paid_until = 0.0  # Each message takes its share of a second, from a second ago at the earliest.
        self._held: list[Callable[[], None]] = []

    def may_send(self) -> bool:
        if self._held or self._paid_until > (now := time.monotonic()):
            return False
        self._paid_until = max(self._paid_until, now - 1) + 1 / _MESSAGES_PER_SECOND
        return True

    def hold(self, send: Callable[[], None]) -> None:
        if not self._held:
            asyncio.get_running_loop().call_later(_LEAST_HOLD, self._wait_for_all)
        self._held.append(send)

    def _wait_for_all(self) -> None:
        """By now a step has shown how many streams there are."""
        seconds = min(len(self._held) / _MESSAGES_PER_SECOND, _MOST_HOLD)
        asyncio.get_running_loop().call_later(max(0, seconds - _LEAST_HOLD), self._send_held)

    def _send_held(self) -> None:
        held, self._held = self._held, []
        self._paid_until = min(self._paid_until + len(held) / _MESSAGES_PER_SECOND, time.monotonic())
        for send in held:
            send()
