"""The router's streams to one start of the shards."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NoReturn

import grpc

from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_common.wire import shard_pb2_grpc as wire_grpc
from tokenloom_router.fleet.channels import channel_options
from tokenloom_router.tasks import first_of

_PART_BYTES = 4 << 20


class ShardError(Exception):
    """These ranks cannot go on, but new ones might."""


class Shards:
    """A step may take long, but a live rank answers pings even then. One that does not is stopped or dead."""

    def __init__(self, addresses: Sequence[str], step_timeout: float, token: str) -> None:
        self._step_timeout = step_timeout
        options = [
            *channel_options(step_timeout),
            ("grpc.max_receive_message_length", -1),
            ("grpc.http2.bdp_probe", 0),  # Its pings would wake both sides on every step.
        ]
        self._channels = [grpc.aio.insecure_channel(address, options) for address in addresses]
        self._streams = [wire_grpc.ShardStub(channel).Run(metadata=[("token", token)]) for channel in self._channels]
        self._far = [one for one, address in zip(self._streams, addresses, strict=True) if address[:5] != "unix:"]

    async def connect(self) -> None:
        await first_of(asyncio.gather(*(stream.initial_metadata() for stream in self._streams)), self.watch())

    async def close(self) -> None:
        for channel in self._channels:
            await channel.close()

    async def send(self, step: wire.Step) -> None:
        async with self._waiting():
            for load in step.load if self._far else ():
                await self._send_files(load)
            for stream in self._streams:
                await stream.write(step)

    async def receive(self) -> wire.Result:
        async with self._waiting():
            result = await self._streams[0].read()
        if not isinstance(result, wire.Result):
            await self.watch()
        return result

    @asynccontextmanager
    async def _waiting(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._step_timeout):
                yield
        except TimeoutError:
            raise ShardError(f"a step took over {self._step_timeout:g} s; see --step-timeout") from None
        except (grpc.RpcError, asyncio.InvalidStateError):
            await self.watch()

    async def watch(self) -> NoReturn:
        """Raise when any rank's stream ends, whether or not a step is running."""
        ends = [asyncio.ensure_future(stream.code()) for stream in self._streams]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        rank = next(rank for rank, end in enumerate(ends) if end.done())
        raise ShardError(f"shard {rank} stopped answering")

    async def _send_files(self, load: wire.LoadAdapter) -> None:
        for name in await asyncio.to_thread(os.listdir, load.folder):
            with await asyncio.to_thread(Path(load.folder, name).open, "rb") as file:
                while data := await asyncio.to_thread(file.read, _PART_BYTES):
                    for stream in self._far:
                        await stream.write(wire.Step(part={"name": name, "data": data}))
