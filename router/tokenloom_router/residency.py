"""Keeps the adapters on the shards in line with those that should be there."""

import asyncio
from collections.abc import Callable

from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.errors import InvalidArgumentError, RequestError
from tokenloom_router.request import LoadedAdapter


class Residency:
    """Each change is a step of its own, so a crash in one is not laid on any request."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        self._wanted: dict[int, LoadedAdapter] = {}
        self._held: set[int] = set()
        self._first_loads: dict[int, asyncio.Future[None]] = {}
        self._crashed: set[int] = set()
        self._when_gone: dict[int, Callable[[], None]] = {}

    @property
    def settled(self) -> bool:
        return self._held == self._wanted.keys()

    async def load(self, adapter: LoadedAdapter) -> None:
        self._wanted[adapter.id] = adapter
        loaded = self._first_loads[adapter.id] = asyncio.get_running_loop().create_future()
        self._wake()
        await asyncio.shield(loaded)

    def unload(self, adapter: LoadedAdapter, when_gone: Callable[[], None]) -> None:
        """No request may still use it. `when_gone` is called when no shard can be reading its files."""
        del self._wanted[adapter.id]
        self._when_gone[adapter.id] = when_gone
        self._report_gone()
        self._wake()

    def next_change(self) -> wire.Step | None:
        if unwanted := self._held - self._wanted.keys():
            return wire.Step(unload=unwanted)
        if missing := self._wanted.keys() - self._held:
            self._held.add(id := min(missing))
            return wire.Step(load=[wire.LoadAdapter(adapter=id, folder=self._wanted[id].files.folder)])
        return None

    def confirm(self, step: wire.Step) -> None:
        for load in step.load:
            if loaded := self._first_loads.pop(load.adapter, None):
                loaded.set_result(None)
        if step.unload:
            self._held.difference_update(step.unload)
            self._report_gone()

    def restart(self, unanswered: wire.Step) -> bool:
        """Returns whether a new adapter was refused, for crashing the shards a second time."""
        self._held.clear()
        self._report_gone()
        for id in (load.adapter for load in unanswered.load if load.adapter in self._first_loads):
            if id in self._crashed:
                self._fail_load(id, InvalidArgumentError("source", "crashes the shards"))
                return True
            self._crashed.add(id)
        return False

    def fail_loads(self, error: RequestError) -> None:
        for id in list(self._first_loads):
            self._fail_load(id, error)

    def _fail_load(self, id: int, error: RequestError) -> None:
        del self._wanted[id]
        self._first_loads.pop(id).set_exception(error)

    def _report_gone(self) -> None:
        for id in self._when_gone.keys() - self._held:
            self._when_gone.pop(id)()
