"""Keeps shards running under the engine, for as long as restarting them helps."""

import asyncio
import json
import socket
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import NoReturn

from loguru import logger

from tokenloom_common.config import BLOCK_TOKENS, Conduct, Limits
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_router.engine import Engine
from tokenloom_router.fleet.hosts import Hosts
from tokenloom_router.fleet.shards import ShardError, Shards
from tokenloom_router.tasks import first_of

_LONGEST_PAUSE = 30
_ANSWER_SECONDS = 120  # For a launcher, which may itself be stuck. Freeing a large model's memory takes a while.


class Keeper:
    def __init__(self, conduct: Conduct, hosts: Hosts, on_change: Callable[[], Awaitable[None]]) -> None:
        self._conduct = conduct
        self._hosts = hosts
        self._on_change = on_change
        self._shards: Shards | None = None
        self.up = False
        self.restarts = 0

    async def start(self, limits: Limits | None = None) -> None:
        """One attempt. Other hosts need the `limits`."""
        try:
            await self._start(limits)
        except ShardError as error:
            raise FatalError(await self._stop_after(error)) from None

    async def run(self, engine: Engine, limits: Limits) -> NoReturn:
        """After `start`. Raises when the restarts are used up."""
        failures, excused = 0, False
        while True:
            steps = engine.steps
            try:
                if not self._shards:
                    await self._start(limits)
                    logger.info("The shards are back")
                assert self._shards
                engine.scheduler.resize_pool(self._hosts.blocks)
                await first_of(engine.run(self._shards), self._shards.watch(), self._hosts.watch())
            except ShardError as error:
                cause = await self._stop_after(error)
            rows = engine.scheduler.step_rows
            blamed = engine.recover(any(failure.out_of_memory for failure in self._hosts.failures))
            if shrunk := engine.scheduler.step_rows < rows:
                cause += f"; steps now have at most {engine.scheduler.step_rows} tokens"
            if engine.steps > steps:
                failures, excused = 0, False
            # Only once, or shards that crash on every step would go on blaming one request after another.
            if blamed and not excused:
                failures, excused = 0, True
            if failures >= self._conduct.max_restarts:
                raise FatalError(f"{cause}; gave up after {failures} restarts, see --max-restarts")
            pause = min(2**failures // 2, _LONGEST_PAUSE)
            logger.bind(pause=pause).warning(f"Restarting the shards in {pause} s: {cause}")
            failures, self.restarts = failures + (not shrunk), self.restarts + 1
            await asyncio.sleep(pause)

    async def stop(self) -> None:
        shards, self._shards, self.up = self._shards, None, False
        await self._on_change()
        try:
            await asyncio.wait_for(self._hosts.stop(), _ANSWER_SECONDS)
        except TimeoutError:
            raise FatalError(f"the shards did not end within {_ANSWER_SECONDS} s of being killed") from None
        finally:
            if shards:
                await shards.close()

    @property
    def _absent(self) -> str:
        return ", ".join(f"host {host}" for host in self._hosts.absent)

    async def _start(self, limits: Limits | None) -> None:
        conduct, order = self._conduct, wire.Order()
        if conduct.cluster and self._hosts.absent:
            logger.info(f"Waiting for {self._absent} to join on port {conduct.cluster.port}")
        try:
            async with asyncio.timeout(conduct.startup_timeout):
                await self._hosts.gather()
        except TimeoutError:
            remedy = "see its log, --master-addr, --master-port and --startup-timeout"
            raise ShardError(f"{self._absent} did not join within {conduct.startup_timeout:g} s; {remedy}") from None
        if conduct.cluster:
            assert limits
            order = wire.Order(store_port=_unused_port(), limits=json.dumps(asdict(limits)).encode())
        try:
            # On one host, the first order also waits for the model's download, which has no limit.
            limit = conduct.startup_timeout + _ANSWER_SECONDS if limits else None
            addresses = await asyncio.wait_for(self._hosts.start(order), limit)
        except TimeoutError:
            raise ShardError("a launcher did not answer the order to start") from None
        token = conduct.cluster.token("steps") if conduct.cluster else ""
        self._shards = Shards(addresses, conduct.step_timeout, token)
        await self._shards.connect()
        logger.bind(blocks=self._hosts.blocks).info(f"The KV pool holds {self._hosts.blocks * BLOCK_TOKENS:,} tokens")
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
