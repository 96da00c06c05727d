"""The router process. The launcher starts it."""

import asyncio
import gc
import signal
from collections.abc import Sequence
from typing import NoReturn

import uvloop

from tokenloom_common.child import STOP_AT_ONCE, Parent
from tokenloom_common.config import Adapter, Deployment, Serving
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.api.listeners import Listeners
from tokenloom_router.concurrency.tasks import first_of
from tokenloom_router.errors import InvalidArgumentError, UnavailableError
from tokenloom_router.runtime.adapters import Adapters
from tokenloom_router.runtime.engine import Engine
from tokenloom_router.runtime.lifecycle import Lifecycle
from tokenloom_router.runtime.link import Link
from tokenloom_router.runtime.service import Service
from tokenloom_router.runtime.shards.hosts import Hosts
from tokenloom_router.runtime.shards.leader import Leader
from tokenloom_router.runtime.updates import Version
from tokenloom_router.scheduler.scheduler import Scheduler


class Router:
    def __init__(self, link: Link, settings: Settings) -> None:
        self._link = link
        self._hosts = Hosts(settings.cluster.hosts if settings.cluster else 1)
        self._leader = settings.cluster and Leader(settings.cluster, self._hosts, settings.step_timeout)
        self._listeners: Listeners = Listeners(settings, lambda: self._lifecycle)
        self._lifecycle: Lifecycle = Lifecycle(settings, self._hosts, link, self._listeners, self._watch)

    async def run(self, terminated: asyncio.Event, interrupted: asyncio.Event) -> None:
        """Until one of these is set. The first lets open requests finish."""

        async def drain() -> None:
            await terminated.wait()
            await self._lifecycle.drain()

        await self._listeners.open()
        self._link.send(self._listeners.bound)
        self._hosts.arrive(0, self._link.send)
        try:
            await first_of(self._serve(), self._hear_reports(), drain(), interrupted.wait())
        except FatalError as error:
            self._lifecycle.abort(f"the server has failed: {error}")
            raise
        finally:
            self._lifecycle.abort()
            await self._listeners.close()
            if self._leader:
                await self._leader.close()

    async def _hear_reports(self) -> NoReturn:
        while True:
            self._hosts.report(0, await self._link.receive(wire.Report))

    async def _serve(self) -> None:
        adapters, first = await self._start()
        await first_of(self._lifecycle.run(), self._offer(adapters, first))

    async def _start(self) -> tuple[Adapters, Sequence[Adapter]]:
        """The service is not returned, so that an update can free it."""
        supervisor = self._lifecycle.supervisor
        if self._leader:
            service = await self._make_service()
            await self._leader.open(service.deployment)
            supervisor.weights = Version.of(service).weights  # A host may have outlived a router, and its updates.
            await supervisor.first_start(service.deployment.limits)
        else:  # The shards load while the launcher checks the files.
            _, service = await asyncio.gather(supervisor.first_start(), self._make_service())
        self._lifecycle.begin(service)
        return service.adapters, service.deployment.adapters

    async def _make_service(self) -> Service:
        deployment = await self._link.receive(Deployment)
        scheduler, metrics = Scheduler.of(deployment), self._listeners.metrics
        engine = Engine(scheduler, metrics, deployment.steps_in_flight, on_cpu=deployment.device == "cpu")
        service = await asyncio.to_thread(Service, deployment, engine, Adapters(engine.loaded_adapters, self._link))
        self._watch(service)
        return service

    def _watch(self, service: Service) -> None:
        self._listeners.watch(service, lambda: self._lifecycle.supervisor.restarts)
        if self._leader:
            self._leader.moved_to(service.deployment)

    async def _offer(self, adapters: Adapters, first: Sequence[Adapter]) -> None:
        for adapter in first:
            try:
                await adapters.add(adapter)
            except InvalidArgumentError as error:
                raise FatalError(f"--lora-adapters: {adapter.name!r} {error.problem}") from None
            except UnavailableError:  # Told to stop meanwhile.
                break
        else:
            await self._lifecycle.offer()
            self._link.send(Serving())
        await asyncio.Future()


async def _route(launcher: Parent, settings: Settings) -> None:
    terminated, interrupted = asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    asyncio.get_running_loop().add_signal_handler(STOP_AT_ONCE, interrupted.set)
    await Router(Link(launcher), settings).run(terminated, interrupted)


def main(launcher: Parent, settings: Settings) -> None:
    # A step makes a few objects for each stream. By default, every large step would start several collections.
    gc.set_threshold(20_000)
    uvloop.run(_route(launcher, settings))
