"""When the server takes calls: from its start, through unloading, loading and updating its model, to its end."""

import asyncio
import contextlib
import gc
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn, Protocol, TypeVar

from loguru import logger

from tokenloom_common.config import Deployment
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.concurrency.tasks import first_of
from tokenloom_router.errors import RequestError, UnavailableError
from tokenloom_router.runtime import updates
from tokenloom_router.runtime.gate import Gate
from tokenloom_router.runtime.link import Link
from tokenloom_router.runtime.service import Service
from tokenloom_router.runtime.shards.hosts import Hosts
from tokenloom_router.runtime.shards.supervisor import ShardSupervisor
from tokenloom_router.runtime.updates import Version
from tokenloom_router.scheduler.scheduler import Scheduler

T = TypeVar("T")

_STOPPING = "the server is stopping"
_UNLOADED = "the model is unloaded"
_RESTARTING = "the shards are restarting"
# New calls wait out a short restart. In a long one, as when a host is away, they are better off on another replica.
_OUTAGE_SECONDS = 30


class Listeners(Protocol):
    gate: Gate

    async def announce(self, ready: bool) -> None: ...

    def turn_away(self) -> None: ...


class Lifecycle:
    def __init__(
        self, settings: Settings, hosts: Hosts, link: Link, listeners: Listeners, on_model: Callable[[Service], None]
    ) -> None:
        """`on_model` is told of each service that is about to get the engine."""
        self._settings = settings
        self._hosts = hosts
        self._link = link
        self._listeners = listeners
        self._on_model = on_model
        self._version: Version | None = None
        self._started = self._offering = self._switching = False
        self._stopping = asyncio.Event()
        self._giving_up: asyncio.TimerHandle | None = None
        self._changing = asyncio.Lock()  # Admin calls take effect one at a time, in order.
        self._tasks: set[asyncio.Task[Any]] = set()
        self._driver: asyncio.Task[NoReturn] | None = None  # It keeps the shards running under the engine.
        self._fatal: asyncio.Future[NoReturn] = asyncio.get_running_loop().create_future()
        self.supervisor = ShardSupervisor(settings, hosts, self._announce)

    @property
    def _service(self) -> Service:
        assert self._version
        return self._version.service

    def begin(self, service: Service) -> None:
        """Once the shards have first started. `run` must follow."""
        self._version = Version.of(service)
        self.supervisor.weights = self._version.weights
        self._drive(service).add_done_callback(self._end_if_failed)

    async def run(self) -> NoReturn:
        try:
            await self._fatal
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def offer(self) -> None:
        self._started, self._offering, self._service.refusal = True, True, None
        await self._announce()

    async def set_loaded(self, loaded: bool) -> None:
        await self._change(self._load if loaded else self._unload)
        if loaded and not self.supervisor.up:
            raise UnavailableError(_RESTARTING)

    async def update(self, source: str, revision: str) -> Deployment:
        withdrawn = asyncio.Event()
        try:
            return await self._change(lambda: self._update(source, revision, withdrawn))
        finally:
            withdrawn.set()

    async def drain(self) -> None:
        delay, grace = self._settings.drain_delay, self._settings.graceful_termination_timeout
        self._stopping.set()
        logger.info(f"Stopping: taking requests for {delay:g} s, then waiting up to {grace:g} s")
        await self._announce()
        # Balancers learn of it a little later than the server does.
        await asyncio.sleep(delay)
        self._listeners.turn_away()
        await self._empty(_STOPPING)

    def abort(self, reason: str = _STOPPING) -> None:
        self._offering = False
        self._listeners.gate.close(reason)
        if self._version:
            self._service.fail_all(UnavailableError(reason))

    async def _change(self, change: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """It goes on if its caller leaves."""
        if not self._started or self._stopping.is_set():
            raise UnavailableError("the server is starting or stopping")

        async def in_turn() -> T:
            async with self._changing:
                return await change()

        (task := self._start_task(in_turn())).add_done_callback(self._end_if_failed)
        await asyncio.wait([task])
        if task.cancelled() or isinstance(task.exception(), FatalError):
            raise UnavailableError(_STOPPING)
        return task.result()

    async def _unload(self) -> None:
        if self._driver:
            self._offering = False
            await self._announce()
            await self._empty(_UNLOADED)
            await self._halt(unload=True)
            self._service.engine.recover()
            logger.info("Unloaded the model")

    async def _load(self) -> None:
        if not self._driver:
            try:
                await self.supervisor.start(self._service.deployment.limits)
            except FatalError as error:
                raise UnavailableError(f"the model cannot be loaded: {error}") from None
            self._drive(self._service).add_done_callback(self._end_if_failed)
            await self.offer()
            logger.info("Loaded the model")

    async def _update(self, source: str, revision: str, withdrawn: asyncio.Event) -> Deployment:
        async def unless_withdrawn(work: Coroutine[Any, Any, T]) -> T:
            await first_of(task := asyncio.ensure_future(work), withdrawn.wait(), self._stopping.wait())
            if task.cancelled():
                raise UnavailableError("the update was called off, and the old weights still serve")
            return task.result()

        if not self._driver:
            raise UnavailableError(_UNLOADED)
        gc.collect()  # Earlier models' tokenizers hang in cycles, and are far larger than the collector can see.
        old, gate = self._version, self._listeners.gate
        assert old
        async with old.service.adapters.frozen() as adapter_bytes:
            try:
                preparing = updates.prepare(self._hosts, self._link, old, source, revision, adapter_bytes)
                if (new := await unless_withdrawn(preparing)).weights == old.weights:
                    self._version = Version(old.service, old.weights, new.revision)
                    return old.service.deployment
                logger.info("The new weights are ready; new requests now wait for the open ones to end")
                with gate.paused(old.service.deployment.limits.max_concurrent_requests):
                    await unless_withdrawn(gate.until_weights_unused())
                    await self._switch(old, new)
            except RequestError as error:
                logger.warning(f"The model was not updated: {error}")
                raise
            finally:
                self._hosts.tell(wire.Order(settle=True, weights=self.supervisor.weights))
        deployment = new.service.deployment
        logger.bind(source=deployment.source, fingerprint=deployment.fingerprint).info("Updated the model")
        return deployment

    async def _switch(self, old: Version, new: Version) -> None:
        """The server stays ready, since its callers only wait, unless it also has to wait for a host."""
        self._switching = True
        try:
            try:
                await self._halt()
                self._select(new)
                await self.supervisor.start(new.service.deployment.limits)
                driver = self._drive(new.service)
                await first_of(asyncio.shield(driver), updates.try_out(new.service))
            except (FatalError, RequestError) as error:
                await self._halt()
                self._select(old)
                self._drive(old.service).add_done_callback(self._end_if_failed)
                with contextlib.suppress(RequestError):
                    await updates.try_out(old.service)  # Only to wait until its shards are back.
                raise updates.refusal(error) from None
            driver.add_done_callback(self._end_if_failed)
            self._version = new
            self._listeners.gate.replace(new.service)
        finally:
            self._switching = False
            await self._announce()

    def _select(self, version: Version) -> None:
        service, self.supervisor.weights = version.service, version.weights
        service.engine.switch(Scheduler.of(service.deployment), service.deployment.steps_in_flight)
        self._on_model(service)

    def _drive(self, service: Service) -> asyncio.Task[NoReturn]:
        self._driver = self._start_task(self.supervisor.run(service.engine, service.deployment.limits))
        return self._driver

    async def _halt(self, unload: bool = False) -> None:
        driver, self._driver = self._driver, None
        if driver:
            driver.cancel()
            await asyncio.wait([driver])
        await self.supervisor.stop(unload)

    def _start_task(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _end_if_failed(self, task: asyncio.Task[Any]) -> None:
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, RequestError) and not self._fatal.done():
            self._fatal.set_exception(error)

    async def _empty(self, reason: str) -> None:
        self._listeners.gate.close(reason)
        if self._version:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._settings.graceful_termination_timeout):
                    await self._service.admission.empty.wait()
        self.abort(reason)

    async def _announce(self) -> None:
        gate, wanted = self._listeners.gate, self._offering and not self._stopping.is_set()
        up = self.supervisor.up or (self._switching and not self._hosts.absent)
        if self._giving_up and (up or not wanted):
            self._giving_up.cancel()
            self._giving_up = None
        if wanted and up:
            gate.open(self._service)
        elif wanted and not self._giving_up:
            self._giving_up = asyncio.get_running_loop().call_later(_OUTAGE_SECONDS, gate.close, _RESTARTING)
        await self._listeners.announce(wanted and up)
