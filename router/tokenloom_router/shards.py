"""The router's streams to the shards."""

import asyncio
from typing import NoReturn

import grpc

from tokenloom_common.child import shard_address
from tokenloom_common.errors import FatalError
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_common.wire import shard_pb2_grpc as wire_grpc

_PING_SECONDS = 2
_SILENCE_SECONDS = 10


class Shards:
    """A step may take long, but a live rank answers pings even then. One that does not is stopped or dead."""

    def __init__(self, count: int, step_timeout: float) -> None:
        self._step_timeout = step_timeout
        silence_ms = round(1000 * min(_SILENCE_SECONDS, step_timeout))
        options = [
            ("grpc.max_receive_message_length", -1),
            ("grpc.enable_http_proxy", 0),
            ("grpc.http2.bdp_probe", 0),  # Its pings would wake both sides on every step.
            ("grpc.http2.max_pings_without_data", 0),
            ("grpc.keepalive_time_ms", 1000 * _PING_SECONDS),
            ("grpc.keepalive_timeout_ms", silence_ms),
            ("grpc.http2.ping_timeout_ms", silence_ms),
        ]
        self._channels = [grpc.aio.insecure_channel(shard_address(rank), options) for rank in range(count)]
        self._streams = [wire_grpc.ShardStub(channel).Run() for channel in self._channels]

    async def connect(self) -> None:
        for stream in self._streams:
            await stream.initial_metadata()

    async def run(self, step: wire.Step) -> wire.Result:
        try:
            async with asyncio.timeout(self._step_timeout):
                for stream in self._streams:
                    await stream.write(step)
                result = await self._streams[0].read()
        except TimeoutError:
            raise FatalError(f"a step took over {self._step_timeout:g} s; see --step-timeout") from None
        except (grpc.RpcError, asyncio.InvalidStateError):
            result = None
        if not isinstance(result, wire.Result):
            await self.watch()
        return result

    async def watch(self) -> NoReturn:
        """Raise when any rank's stream ends, whether or not a step is running."""
        ends = [asyncio.ensure_future(stream.code()) for stream in self._streams]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        rank = next(rank for rank, end in enumerate(ends) if end.done())
        raise FatalError(f"shard {rank} stopped answering")
