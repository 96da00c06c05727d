"""The loop that joins the scheduler to the shards."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn, Protocol

from loguru import logger

from tokenloom_common.detokenizer import Vocabulary
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.concurrency.throttle import Throttle
from tokenloom_router.errors import RequestError
from tokenloom_router.output.choice import Update
from tokenloom_router.output.generation import Generation
from tokenloom_router.runtime.loaded_adapters import LoadedAdapters
from tokenloom_router.runtime.masks import SlowMasks, compute_masks
from tokenloom_router.scheduler.beams import BeamSearch
from tokenloom_router.scheduler.scheduler import Events, Scheduler
from tokenloom_router.scheduler.sequence import Sequence
from tokenloom_router.telemetry.metrics import Metrics

# Of a core: what one tenant's inputs, grammars and replies may take while a lighter tenant is using the server.
_SHARE, _SHARE_BESIDE_SHARDS = 0.8, 0.25


class StepStream(Protocol):
    async def send(self, step: wire.Step) -> None: ...

    async def receive(self) -> wire.Result:
        """The answer to the oldest step that has none yet."""


class Engine:
    """It outlives the shards: `run` ends when they fail, and after `recover` it goes on with new ones."""

    def __init__(self, scheduler: Scheduler, metrics: Metrics, steps_in_flight: int = 1, on_cpu: bool = True) -> None:
        self.throttle = Throttle(_SHARE_BESIDE_SHARDS if on_cpu else _SHARE)
        self.scheduler = scheduler
        self._metrics = metrics
        self.completed_steps = 0  # Those in which the served model computed tokens.
        self._ids = itertools.count(1)
        self._generations: dict[int, Generation] = {}  # By sequence.
        self._sequences: dict[Generation, list[Sequence]] = {}
        self._searches: dict[Generation, BeamSearch] = {}
        self._work = asyncio.Event()
        self._steps_in_flight = steps_in_flight
        self._in_flight: deque[wire.Step] = deque()
        self._began = 0.0  # When the shards could begin the oldest of those.
        self._slow_masks = SlowMasks(self._mask_done, self.throttle)
        self.loaded_adapters = LoadedAdapters(self._work.set)

    @contextmanager
    def generate(self, generation: Generation, vocabulary: Vocabulary) -> Iterator[list[Sequence]]:
        """Leaving the block releases the request, however it ended: done, failed, cancelled or disconnected."""
        for ending in filter(None, (choice.ending for choice in generation.outputs)):
            generation.deliver(ending)
        if generation.request.beams and not generation.ended:
            search = self._searches[generation] = BeamSearch(generation.outputs, vocabulary, self._ids)
            self._enter(generation, search.start_round())
        else:
            self._enter(generation, [Sequence(next(self._ids), one) for one in generation.outputs if not one.ending])
        try:
            yield self._sequences[generation]
        finally:
            self._searches.pop(generation, None)
            self._leave(generation)

    def _enter(self, generation: Generation, sequences: list[Sequence]) -> None:
        self._sequences[generation] = sequences
        for sequence in sequences:
            self._generations[sequence.id] = generation
            self.scheduler.add(sequence)
        self._work.set()

    def _leave(self, generation: Generation) -> None:
        for sequence in self._sequences.pop(generation):
            del self._generations[sequence.id]
            self._release(sequence)

    def waited_ahead(self, tenant: str, priority: int) -> float:
        """For how long the first request that a new one would queue behind has waited to start."""
        ahead = itertools.takewhile(lambda one: one.request.priority <= priority, self.scheduler.line_of(tenant))
        return next(filter(None, (self._generations[one.id].seconds_unstarted for one in ahead)), 0)

    async def run(self, shards: StepStream) -> NoReturn:
        while True:
            while not self._in_flight and self.scheduler.idle and self.loaded_adapters.settled:
                self._work.clear()
                await self._work.wait()
            step = await self.step(shards)
            # Nothing could run for want of a slow mask. `_work` is set if anything has changed since that was planned.
            if (
                not (step.spans or step.encode or self._in_flight)
                and self._slow_masks.pending
                and self.loaded_adapters.settled
            ):
                await self._work.wait()

    async def step(self, shards: StepStream) -> wire.Step:
        """Sends what can be planned, and takes the oldest step's answer. Returns that step."""
        if not self._in_flight:
            self._in_flight.append(step := self.loaded_adapters.next_change() or self._plan())
            self._began = time.monotonic()
            await shards.send(step)
        if self._steps_in_flight > 1 and self._can_go_ahead:
            self._in_flight.append(step := self._plan())
            await shards.send(step)
        result = await shards.receive()
        step = self._in_flight.popleft()
        if step.HasField("load") or step.unload:
            self.loaded_adapters.confirm(step)
            return step
        # Readers wake only at the next await, by which time the shards have their next step.
        events = self.scheduler.commit(step, result)
        began, self._began = self._began, time.monotonic()
        if step.spans and not step.draft:
            self.completed_steps += 1
            logger.debug("A step of {} sequences took {:.4f} s", len(step.spans), self._began - began)
            self.scheduler.record_time(step, self._began - began)
            self._metrics.count_step(len(step.spans), self._began - began)
        self._deliver(events)
        return step

    @property
    def _can_go_ahead(self) -> bool:
        """A change of adapters goes alone, so that a crash in it is laid on no request."""
        return bool(self._in_flight[0].spans) and self.loaded_adapters.settled and self.scheduler.can_plan_ahead

    def recover(self, out_of_memory: bool = False) -> bool:
        """The shards have ended. Returns whether a request or an adapter turned out to be the cause."""
        steps, self._in_flight = self._in_flight, deque()
        blamed = self.scheduler.restart(steps, out_of_memory)
        self._deliver(blamed)
        return self.loaded_adapters.restart(steps[0] if steps else wire.Step()) or bool(blamed)

    def switch(self, scheduler: Scheduler, steps_in_flight: int) -> None:
        """To another model's, while no shards run and no request needs them."""
        self.recover()
        self.scheduler, self._steps_in_flight = scheduler, steps_in_flight

    def fail_all(self, error: RequestError) -> None:
        for generation in list(self._sequences):
            self._fail(generation, error)
        self.loaded_adapters.fail_loads(error)

    def _plan(self) -> wire.Step:
        self._work.clear()
        quick = {}
        for sequence, matcher in self.scheduler.unmasked.items():
            if matcher.slow or sequence.held:
                token = sequence.held.id if sequence.held else None
                self._slow_masks.start(sequence, sequence.request.tenant, matcher, token)
            else:
                quick[sequence] = matcher
        self._deliver(list(compute_masks(quick).items()))
        step = self.scheduler.plan()
        for admit in step.admit:
            self._generations[admit.sequence].start()
        return step

    def _mask_done(self, sequence: Sequence, error: RequestError | None) -> None:
        if error:
            self._deliver([(sequence, error)])
        elif sequence.held:
            self._deliver(self.scheduler.commit_held(sequence))
        self._work.set()

    def _deliver(self, events: Events) -> None:
        for sequence, event in events:
            generation = self._generations[sequence.id]
            if isinstance(event, RequestError):
                self._fail(generation, event)
            elif not (search := self._searches.get(generation)):
                self._send(generation, event)
            elif search.accept(sequence, event):
                self._end_round(generation, search)

    def _end_round(self, generation: Generation, search: BeamSearch) -> None:
        if search.advance():
            self._leave(generation)
            self._enter(generation, search.start_round())
            return
        try:
            for update in search.updates():
                self._send(generation, update)
        except RequestError as error:
            self._fail(generation, error)

    def _send(self, generation: Generation, update: Update) -> None:
        self._metrics.count_tokens(generation, len(update.tokens), first=generation.answer())
        self._metrics.count_gap(generation.gap_before(update))
        generation.deliver(update)

    def _fail(self, generation: Generation, error: RequestError) -> None:
        for sequence in self._sequences[generation]:
            self._release(sequence)
        generation.fail(error)

    def _release(self, sequence: Sequence) -> None:
        self._slow_masks.cancel(sequence)
        self.scheduler.release(sequence)
        self._work.set()  # The shards must be told, even if every other sequence is waiting for a mask.
