"""The adapters that requests can name."""

import asyncio
import itertools
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tokenloom_common.config import Adapter, AdapterAnswer, DiscardAdapter, PrepareAdapter
from tokenloom_router.admission.slots import QueueSlots
from tokenloom_router.errors import InvalidArgumentError, NameTakenError, RequestError, UnknownModelError
from tokenloom_router.requests.request import LoadedAdapter
from tokenloom_router.runtime.link import Link
from tokenloom_router.runtime.loaded_adapters import LoadedAdapters

_WAITING_LOADS = 16


class Adapters:
    """An adapter stays on the shards for as long as its name, or any request, holds it."""

    def __init__(self, loaded_adapters: LoadedAdapters, launcher: Link) -> None:
        self._loaded = loaded_adapters
        self._launcher = launcher
        self._ids = itertools.count(1)
        self._holders: Counter[LoadedAdapter] = Counter()
        self._waiting = QueueSlots("the queue for adapters", _WAITING_LOADS)
        self._loading = asyncio.Lock()
        self.by_name: dict[str, LoadedAdapter] = {}

    async def add(self, contents: Adapter) -> LoadedAdapter:
        adapter = LoadedAdapter(next(self._ids), contents)
        try:
            await self._loaded.load(adapter)
        except RequestError:
            self._discard(contents)
            raise
        self.by_name[contents.name] = adapter
        self._holders[adapter] += 1
        return adapter

    async def load(self, name: str, source: str) -> LoadedAdapter:
        # Shielded: the launcher's answer must be read, and what it prepared must not be lost.
        return await asyncio.shield(self._load(name, source))

    @asynccontextmanager
    async def frozen(self) -> AsyncIterator[int]:
        """No load begins in the block. Yields the bytes that adapters have taken."""
        async with self._loading:
            yield sum(adapter.contents.memory for adapter in self._holders)

    def unload(self, name: str) -> None:
        if name not in self.by_name:
            raise UnknownModelError(f"no adapter is named {name[:200]!r}")
        self._let_go(self.by_name.pop(name))

    @contextmanager
    def hold(self, name: str) -> Iterator[LoadedAdapter | None]:
        adapter = self.by_name.get(name)
        if adapter:
            self._holders[adapter] += 1
        try:
            yield adapter
        finally:
            if adapter:
                self._let_go(adapter)

    async def _load(self, name: str, source: str) -> LoadedAdapter:
        with self._waiting.take(1):
            async with self._loading:
                if name in self.by_name:
                    raise NameTakenError(f"an adapter is already named {name!r}; unload it first")
                self._launcher.send(PrepareAdapter(name, source))
                answer = await self._launcher.receive(AdapterAnswer)
                if answer.adapter is None:
                    raise InvalidArgumentError(answer.field, answer.refusal)
                return await self.add(answer.adapter)

    def _let_go(self, adapter: LoadedAdapter) -> None:
        self._holders[adapter] -= 1
        if not self._holders[adapter]:
            del self._holders[adapter]
            self._loaded.unload(adapter, lambda: self._discard(adapter.contents))

    def _discard(self, contents: Adapter) -> None:
        self._launcher.send(DiscardAdapter(contents.name, contents.memory))
