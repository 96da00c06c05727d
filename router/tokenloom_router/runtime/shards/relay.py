"""The process that stands in for the router on another host. It passes orders and reports along."""

import asyncio
import signal
import time
from typing import Any, NoReturn

import grpc
import uvloop
from loguru import logger

from tokenloom_common.child import STOP_AT_ONCE, Parent, host_and_port
from tokenloom_common.config import Deployment, Serving
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Cluster, Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_common.wire import host_pb2_grpc as wire_grpc
from tokenloom_router.concurrency.tasks import first_of
from tokenloom_router.runtime.link import Link
from tokenloom_router.runtime.shards.channels import channel_options
from tokenloom_router.runtime.shards.leader import setup

_RETRY_SECONDS = 0.5
_CONNECT_SECONDS = 3
_COMPLAIN_SECONDS = 30


class Relay:
    def __init__(self, link: Link, settings: Settings, cluster: Cluster) -> None:
        self._link = link
        self._settings = settings
        self._cluster = cluster
        self._leader = host_and_port(cluster.address, cluster.port)
        self._left_at = 0.0
        self._terminated, self._interrupted = asyncio.Event(), asyncio.Event()

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._terminated.set)
        loop.add_signal_handler(STOP_AT_ONCE, self._interrupted.set)
        await first_of(self._follow(), self._outlast_the_grace(), self._interrupted.wait())

    async def _outlast_the_grace(self) -> None:
        """The router needs these ranks to finish its open streams."""
        await self._terminated.wait()
        await asyncio.sleep(self._settings.drain_delay + self._settings.graceful_termination_timeout)

    async def _follow(self) -> None:
        deployment = await self._link.receive(Deployment)
        hello = wire.Hello(host=self._cluster.host, setup=setup(self._cluster, deployment))
        self._link.send(Serving())
        complain_at = time.monotonic() + _COMPLAIN_SECONDS
        while not self._terminated.is_set():
            async with grpc.aio.insecure_channel(self._leader, channel_options(self._settings.step_timeout)) as channel:
                try:
                    await self._join(channel, hello)
                except (grpc.RpcError, asyncio.InvalidStateError, TimeoutError):
                    await asyncio.sleep(_RETRY_SECONDS)
            if max(complain_at, self._left_at + _COMPLAIN_SECONDS) < time.monotonic():
                complain_at = time.monotonic() + _COMPLAIN_SECONDS
                logger.warning(f"Host 0 does not answer at {self._leader} yet; see --master-addr and --master-port")

    async def _join(self, channel: grpc.aio.Channel, hello: wire.Hello) -> None:
        call = wire_grpc.LeaderStub(channel).Join(metadata=[("token", self._cluster.token("join"))])
        try:
            async with asyncio.timeout(_CONNECT_SECONDS):
                await call.write(wire.Report(hello=hello))
                if "joined" not in dict(tuple(await call.initial_metadata())):
                    await call.read()
            await self._pass_along(call)
        finally:
            if call.done() and await call.code() == grpc.StatusCode.PERMISSION_DENIED:
                raise FatalError(f"host 0, at {self._leader}, refused this one: {await call.details()}")

    async def _pass_along(self, call: Any) -> None:
        start = 0

        async def orders() -> None:
            nonlocal start
            async for order in call:
                start = order.start or start
                self._link.send(order)

        async def reports() -> NoReturn:
            while True:
                report = await self._link.receive(wire.Report)
                if report.start == start or report.HasField("prepared"):
                    await call.write(report)

        logger.info(f"Joined host 0, at {self._leader}")
        try:
            await first_of(orders(), reports())
        finally:
            logger.info("Left host 0")
            self._left_at = time.monotonic()
            if start:
                self._link.send(wire.Order())
            self._link.send(wire.Order(settle=True))


async def _relay(launcher: Parent, settings: Settings) -> None:
    assert settings.cluster
    await Relay(Link(launcher), settings, settings.cluster).run()


def main(launcher: Parent, settings: Settings) -> None:
    uvloop.run(_relay(launcher, settings))
