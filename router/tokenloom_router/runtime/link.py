"""The link to the launcher, for an event loop."""

import asyncio
import contextlib
import queue
import threading
from collections import defaultdict
from typing import Any, TypeVar

from tokenloom_common.child import Parent

T = TypeVar("T")


class Link:
    """Each kind of message has its own inbox, so several tasks can wait at once."""

    def __init__(self, launcher: Parent) -> None:
        self._outbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._inboxes: defaultdict[type, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        threading.Thread(target=self._sort, args=(launcher, asyncio.get_running_loop()), daemon=True).start()
        threading.Thread(target=self._deliver, args=(launcher,), daemon=True).start()

    def send(self, message: object) -> None:
        """Returns at once, even if the launcher is busy and does not read. Messages keep their order."""
        self._outbox.put(message)

    async def receive(self, kind: type[T]) -> T:
        message: T = await self._inboxes[kind].get()
        return message

    def latest(self, kind: type[T]) -> T:
        """Of a kind that is known to have arrived. Earlier ones are dropped."""
        inbox = self._inboxes[kind]
        while inbox.qsize() > 1:
            inbox.get_nowait()
        message: T = inbox.get_nowait()
        return message

    def _deliver(self, launcher: Parent) -> None:
        with contextlib.suppress(OSError):  # The launcher is gone, so this process is ending.
            while True:
                launcher.send(self._outbox.get())

    def _sort(self, launcher: Parent, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            message = launcher.receive(object)
            if not loop.is_closed():
                loop.call_soon_threadsafe(lambda one: self._inboxes[type(one)].put_nowait(one), message)
