"""Keeps shards running under the engine, for as long as restarting them helps."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import NoReturn

from loguru import logger

from tokenloom_common.config import Limits
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.concurrency.tasks import first_of
from tokenloom_router.runtime.engine import Engine
from tokenloom_router.runtime.shards.hosts import Hosts
from tokenloom_router.runtime.shards.restarts import RestartPolicy
from tokenloom_router.runtime.shards.streams import ShardError, Shards

_ANSWER_SECONDS = 120  # For a launcher, which may itself be stuck. Freeing a large model's memory takes a while.


class ShardSupervisor:
    def __init__(self, settings: Settings, hosts: Hosts, on_change: Callable[[], Awaitable[None]]) -> None:
        self._settings = settings
        self._hosts = hosts
        self._on_change = on_change
        self._shards: Shards | None = None
        self.weights = wire.Weights()  # What the hosts are to serve.
        self.up = False
        self.restarts = 0

    async def first_start(self, limits: Limits | None = None) -> None:
        """A load that fails would fail again, but a host that is lost may come back. Other hosts need the `limits`."""
        policy = RestartPolicy(self._settings.max_restarts)
        while True:
            try:
                return await self.start(limits)
            except FatalError as error:
                if not self._hosts.lost:
                    raise
                cause = str(error)
            await self._pause(policy, cause)

    async def start(self, limits: Limits | None) -> None:
        """One attempt."""
        try:
            await self._start(limits)
        except ShardError as error:
            raise FatalError(await self._stop_after(error)) from None

    async def run(self, engine: Engine, limits: Limits) -> NoReturn:
        """After `start`. Raises when the restarts are used up."""
        policy = RestartPolicy(self._settings.max_restarts)
        while True:
            steps = engine.completed_steps
            try:
                if not self._shards:
                    await self._start(limits)
                    logger.info("The shards are back")
                assert self._shards
                engine.scheduler.resize_pool(blocks := self._hosts.blocks)
                logger.bind(blocks=blocks).info(f"The KV pool holds {engine.scheduler.pool_tokens:,} tokens")
                await first_of(engine.run(self._shards), self._shards.watch(), self._hosts.watch())
            except ShardError as error:
                cause = await self._stop_after(error)
            rows = engine.scheduler.step_rows
            blamed = engine.recover(any(failure.out_of_memory for failure in self._hosts.failures))
            if shrunk := engine.scheduler.step_rows < rows:
                cause += f"; steps now have at most {engine.scheduler.step_rows} tokens"
            await self._pause(policy, cause, engine.completed_steps > steps, blamed, shrunk)

    async def stop(self, unload: bool = False) -> None:
        """Without `unload`, the hosts keep the weights for the next start."""
        shards, self._shards, self.up = self._shards, None, False
        await self._on_change()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._hosts.stop(unload)
        except TimeoutError:
            raise FatalError(f"the shards did not end within {_ANSWER_SECONDS} s of being killed") from None
        finally:
            if shards:
                await shards.close()

    async def _pause(
        self, policy: RestartPolicy, cause: str, progressed: bool = False, blamed: bool = False, shrunk: bool = False
    ) -> None:
        """Before a restart. Raises if there is to be none."""
        if (pause := policy.pause_after(progressed, blamed, shrunk)) is None:
            raise FatalError(f"{cause}; gave up after {policy.in_a_row} restarts, see --max-restarts")
        logger.bind(pause=pause).warning(f"Restarting the shards in {pause} s: {cause}")
        self.restarts += 1
        await asyncio.sleep(pause)

    @property
    def _absent(self) -> str:
        return ", ".join(f"host {host}" for host in self._hosts.absent)

    async def _start(self, limits: Limits | None) -> None:
        settings, order = self._settings, wire.Order(weights=self.weights)
        if self._hosts.absent:
            if settings.cluster:
                logger.info(f"Waiting for {self._absent} to join on port {settings.cluster.port}")
            await self._on_change()
        try:
            async with asyncio.timeout(settings.startup_timeout):
                await self._hosts.gather()
        except TimeoutError:
            remedy = "see its log, --master-addr, --master-port and --startup-timeout"
            raise ShardError(f"{self._absent} did not join within {settings.startup_timeout:g} s; {remedy}") from None
        if settings.cluster:
            assert limits
            order.store_port, order.limits = _unused_port(), json.dumps(asdict(limits)).encode()
        try:
            # On one host, the first order also waits for the model's download, which has no limit.
            # The loop must take no turn between `gather` and the order, or a host could leave unnoticed.
            async with asyncio.timeout(settings.startup_timeout + _ANSWER_SECONDS if limits else None):
                ranks = await self._hosts.start(order)
        except TimeoutError:
            raise ShardError("a launcher did not answer the order to start") from None
        self._shards = Shards(ranks, settings.step_timeout)
        await self._shards.connect()
        self.up = True
        await self._on_change()

    async def _stop_after(self, error: ShardError) -> str:
        """Returns the cause. A launcher that saw a rank end knows more than the router, which saw only silence."""
        await self.stop()
        failures = sorted(self._hosts.failures, key=lambda failure: not failure.out_of_memory)
        return failures[0].failure if failures else str(error)


def _unused_port() -> int:
    with socket.socket() as probe:
        probe.bind(("", 0))
        return int(probe.getsockname()[1])
