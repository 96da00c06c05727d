"""The router process. The launcher starts it."""

import asyncio
import gc
import signal
from typing import NoReturn

import uvloop

from tokenloom_common.child import STOP_AT_ONCE, Launcher
from tokenloom_common.config import BLOCK_TOKENS, Conduct, Deployment, Listen, Serving
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.adapters import Adapters
from tokenloom_router.engine import Engine
from tokenloom_router.errors import InvalidArgumentError, UnavailableError
from tokenloom_router.fleet.hosts import Hosts
from tokenloom_router.fleet.leader import Leader
from tokenloom_router.lifecycle import Lifecycle
from tokenloom_router.link import Link
from tokenloom_router.listeners import Listeners
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.service import Service
from tokenloom_router.tasks import first_of


class Router:
    def __init__(self, link: Link, conduct: Conduct, listen: Listen) -> None:
        self._link = link
        self._hosts = Hosts(conduct.cluster.hosts if conduct.cluster else 1)
        self._leader = conduct.cluster and Leader(conduct.cluster, self._hosts, conduct.step_timeout)
        self._listeners: Listeners = Listeners(listen, lambda loaded: self._lifecycle.set_loaded(loaded))
        self._lifecycle: Lifecycle = Lifecycle(conduct, self._hosts, self._listeners)

    async def run(self) -> None:
        terminated, interrupted = asyncio.Event(), asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
        asyncio.get_running_loop().add_signal_handler(STOP_AT_ONCE, interrupted.set)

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
        keeper = self._lifecycle.keeper
        if self._leader:
            service = await self._make_service()
            await self._leader.open(service.deployment)
            await keeper.start(service.deployment.limits)
        else:  # The shards load while the launcher checks the files.
            _, service = await asyncio.gather(keeper.start(), self._make_service())
        await first_of(self._lifecycle.run(service), self._offer(service))

    async def _make_service(self) -> Service:
        deployment = await self._link.receive(Deployment)
        limits, metrics = deployment.limits, self._listeners.metrics
        scheduler = Scheduler(
            limits.max_batch_total_tokens // BLOCK_TOKENS,
            limits.max_batch_prefill_tokens,
            limits.max_concurrent_requests,
            deployment.window,
            paged=not deployment.fallback,
            doubling_depth=deployment.doubling_depth,
            speculation=deployment.speculation,
        )
        metrics.watch(deployment.names[0], scheduler, lambda: self._lifecycle.keeper.restarts)
        engine = Engine(scheduler, metrics, deployment.steps_in_flight)
        return await asyncio.to_thread(Service, deployment, engine, Adapters(engine.residency, self._link))

    async def _offer(self, service: Service) -> None:
        for adapter in service.deployment.adapters:
            try:
                await service.adapters.add(adapter)
            except InvalidArgumentError as error:
                raise FatalError(f"--lora-adapters: {adapter.name!r} {error.problem}") from None
            except UnavailableError:  # Told to stop meanwhile.
                break
        else:
            await self._lifecycle.offer(service)
            self._link.send(Serving())
        await asyncio.Future()


async def _route(launcher: Launcher) -> None:
    link = Link(launcher)
    await Router(link, await link.receive(Conduct), await link.receive(Listen)).run()


def main(launcher: Launcher) -> None:
    # A step makes a few objects for each stream. By default, every large step would start several collections.
    gc.set_threshold(20_000)
    uvloop.run(_route(launcher))
