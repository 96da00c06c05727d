"""The link to the launcher, for an event loop."""

import asyncio
import threading
from collections import defaultdict
from typing import Any, TypeVar

from tokenloom_common.child import Launcher

T = TypeVar("T")


class Link:
    """Each kind of message has its own inbox, so several tasks can wait at once."""

    def __init__(self, launcher: Launcher) -> None:
        self.send = launcher.send
        self._inboxes: defaultdict[type, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)
        threading.Thread(target=self._sort, args=(launcher, asyncio.get_running_loop()), daemon=True).start()

    async def receive(self, kind: type[T]) -> T:
        message: T = await self._inboxes[kind].get()
        return message

    def _sort(self, launcher: Launcher, loop: asyncio.AbstractEventLoop) -> None:
        while True:
            message = launcher.receive(object)
            if not loop.is_closed():
                loop.call_soon_threadsafe(lambda one: self._inboxes[type(one)].put_nowait(one), message)
