"""The loop that joins the scheduler to the shards."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.errors import UnavailableError
from tokenloom_router.formats.masks import compute_masks
from tokenloom_router.generation import Generation
from tokenloom_router.request import LoadedAdapter, Request
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.scheduler.sequence import Sequence


class Engine:
    def __init__(self, scheduler: Scheduler, run_step: Callable[[wire.Step], Awaitable[wire.Result]]) -> None:
        self._scheduler = scheduler
        self._run_step = run_step
        self._ids = itertools.count(1)
        self._generations: dict[int, Generation] = {}  # By sequence.
        self._changes = wire.Step()  # To the adapters, for the next step.
        self._changed = asyncio.Event()  # Set when the shards have made those.
        self._work = asyncio.Event()
        self._stopped: UnavailableError | None = None

    @contextmanager
    def generate(self, request: Request, streamed: bool) -> Iterator[Generation]:
        """Leaving the block releases the request, however it ended: done, failed, cancelled or disconnected."""
        if self._stopped:
            raise self._stopped
        sequences = [Sequence(next(self._ids), request, choice) for choice in range(request.n)]
        generation = Generation(request, sequences, streamed)
        for sequence in sequences:
            self._generations[sequence.id] = generation
            self._scheduler.add(sequence)
        self._work.set()
        try:
            yield generation
        finally:
            for sequence in sequences:
                del self._generations[sequence.id]
                self._scheduler.release(sequence)

    async def load(self, adapter: LoadedAdapter) -> None:
        self._changes.load.add(adapter=adapter.id, folder=adapter.files.folder)
        self._work.set()
        await self._changed.wait()

    def unload(self, adapter: LoadedAdapter) -> None:
        """Every request that used it must have been released."""
        self._changes.unload.append(adapter.id)
        self._work.set()

    async def run(self) -> NoReturn:
        try:
            while True:
                while self._scheduler.idle and not self._changes.ByteSize():
                    self._work.clear()
                    await self._work.wait()
                for sequence, error in compute_masks(self._scheduler.unmasked).items():
                    self._scheduler.release(sequence)
                    self._generations[sequence.id].deliver(error)
                step, changed = self._scheduler.plan(), None
                if self._changes.ByteSize():
                    step.MergeFrom(self._changes)
                    self._changes, self._changed, changed = wire.Step(), asyncio.Event(), self._changed
                for admit in step.admit:
                    self._generations[admit.sequence].start()
                result = await self._run_step(step)
                if changed:
                    changed.set()
                # Readers wake only at the next await, by which time the shards have their next step.
                for sequence, event in self._scheduler.commit(step, result):
                    self._generations[sequence.id].deliver(event)
        finally:
            self._stopped = UnavailableError("the server is stopping")
            for generation in self._generations.values():
                generation.deliver(self._stopped)
