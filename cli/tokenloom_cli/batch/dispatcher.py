"""Keeps every replica supplied with rows, and moves the rows of one that fails to the others."""

import asyncio
import math
import time
from contextlib import suppress
from functools import partial

from loguru import logger

from tokenloom_cli.batch.job import Job, OtherFingerprintError
from tokenloom_cli.batch.options import Options
from tokenloom_cli.batch.replica import Info, OverloadedError, Replica, UnavailableError
from tokenloom_cli.batch.work_queue import WorkQueue
from tokenloom_common.errors import FatalError

_ATTEMPTS = 5
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 5
_RAMP_SECONDS = 1
_WATCH_SECONDS = 10


class Dispatcher:
    def __init__(self, job: Job, replicas: list[Replica], options: Options) -> None:
        self.job, self.options = job, options
        self.queue = WorkQueue(job.positions, len(replicas))
        self._feeders = [_Feeder(self, number, replica) for number, replica in enumerate(replicas)]
        self._changed = asyncio.Event()
        self._models: dict[str, str] = {}  # What each replica served when it first answered.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            feeding = [tasks.create_task(feeder.run()) for feeder in self._feeders]
            while self.queue.unfinished:
                if all(feeder.is_lost for feeder in self._feeders):
                    problems = "; ".join(f"{one.replica.url}: {one.problem}" for one in self._feeders)
                    raise FatalError(f"no server can go on with the batch. {problems}")
                await self._changed.wait()
            for task in feeding:
                task.cancel()

    def notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def wait_for_change(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(None if math.isinf(seconds) else seconds):
                await self._changed.wait()

    def check_model(self, url: str, info: Info) -> None:
        """Or the quickest replica would decide which weights answer. One whose weights change later is only dropped."""
        self._models.setdefault(url, f"{info.model!r} with the fingerprint {info.fingerprint}")
        if len(set(self._models.values())) > 1 and not self.options.mix_fingerprints:
            served = ", and ".join(f"{url} serves {model}" for url, model in self._models.items())
            raise FatalError(f"every --url must serve the same model (see --mix-fingerprints), but {served}")


class _Feeder:
    """Sends one replica as many rows as it takes."""

    def __init__(self, dispatcher: Dispatcher, number: int, replica: Replica) -> None:
        self._dispatcher, self._number, self.replica = dispatcher, number, replica
        self._job, self._queue, self._options = dispatcher.job, dispatcher.queue, dispatcher.options
        self._open: dict[int, asyncio.Task[bool]] = {}  # By position.
        self._most = 0  # The rows that may be open when all is well.
        self._limit = math.inf  # Lowered by a refusal or a failure. From `_ramp_at` on, it doubles every second.
        self._ramp_at = math.inf
        self._failing_since: float | None = None  # Until it answers a row again.
        self._pause = _FIRST_PAUSE
        self._dropped = False
        self.problem = ""  # Why it gets no rows at present.

    @property
    def is_lost(self) -> bool:
        if self._open or not self.problem or self._failing_since is None:
            return self._dropped
        return self._dropped or time.monotonic() - self._failing_since >= self._options.wait

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._watch())
            await self._connect()
            self._failing_since = None
            while not self._dropped:
                if self.problem:
                    await self._connect()
                elif time.monotonic() >= self._ramp_at:
                    self._limit = 2 * self._limit + 1
                    self._ramp_at = time.monotonic() + _RAMP_SECONDS if self._limit < self._most else math.inf
                elif (position := self._take()) is not None:
                    self._open[position] = attempt = tasks.create_task(self._attempt(position))
                    attempt.add_done_callback(partial(self._settle, position))
                else:
                    await self._dispatcher.wait_for_change(self._ramp_at - time.monotonic())

    def _take(self) -> int | None:
        has_room = len(self._open) < min(self._limit, self._most)
        return self._queue.take(self._number, trusted=self._failing_since is None) if has_room else None

    async def _connect(self) -> None:
        while True:
            if self.problem:
                await asyncio.sleep(self._pause)
                self._pause = min(2 * self._pause, _LONGEST_PAUSE)
            try:
                info = await self.replica.info()
                break
            except UnavailableError as error:
                self._note_failure(str(error))
        self._dispatcher.check_model(self.replica.url, info)
        # Running replicas have other callers, who keep half of the queue.
        share = max(1, info.queue_slots // 2) if self._options.url else info.queue_slots
        self._most = self._options.concurrency or share
        if not self._dropped:
            self.problem = ""

    def _settle(self, position: int, attempt: asyncio.Task[bool]) -> None:
        finished = not (attempt.cancelled() or attempt.exception()) and attempt.result()
        del self._open[position]
        (self._queue.finish if finished else self._queue.put_back)(position)
        self._dispatcher.notify()

    async def _attempt(self, position: int) -> bool:
        """Whether the row has its result."""
        row = self._job.row_at(position)
        try:
            self._job.record(row, await self.replica.send(row, self._job.request_for(row)))
        except OverloadedError as error:
            self._throttle(sum(not one.done() for one in self._open.values()) - 1, error.seconds)
        except OtherFingerprintError as error:
            if not self._dropped:
                logger.warning(f"{self.replica.url} gets no more rows: {error}")
            self._dropped, self.problem = True, str(error)
        except UnavailableError as error:
            self._note_failure(str(error))
            if self._queue.count_break(position) == _ATTEMPTS:
                self._job.give_up(row, f"{_ATTEMPTS} attempts failed, the last with: {error}")
                return True
        else:
            self._failing_since, self._pause = None, _FIRST_PAUSE
            return True
        return False

    def _throttle(self, limit: int, seconds: float) -> None:
        self._limit, self._ramp_at = limit, time.monotonic() + seconds

    def _note_failure(self, problem: str) -> None:
        """Its open rows stay, because a server that is stopping still finishes them."""
        if self._dropped:
            return
        if self._failing_since is None:
            self._failing_since = time.monotonic()
            if not self.problem:
                logger.warning(f"{self.replica.url} is not available, and will be tried again: {problem}")
        self.problem = f"{problem} (see --url and --wait)"
        self._throttle(0, 0)
        self._dispatcher.notify()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self._open and await self.replica.is_silent():
                self._note_failure("it has stopped answering")
                for task in self._open.values():
                    task.cancel()
