"""The gRPC service through which the router drives one rank."""

import queue
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from tokenloom_common.child import shard_address
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_common.wire import shard_pb2_grpc as wire_grpc
from tokenloom_server.runner import Runner

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # The router pings to tell a long step from a stopped process.
    ("grpc.http2.max_ping_strikes", 0),
]


class ShardService(wire_grpc.ShardServicer):
    def __init__(self, runner: Runner, rank: int) -> None:
        self._runner = runner
        self._failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        self._server = grpc.server(ThreadPoolExecutor(1), options=_OPTIONS)
        wire_grpc.add_ShardServicer_to_server(self, self._server)
        self._server.add_insecure_port(shard_address(rank))
        self._server.start()

    def Run(self, steps: Iterator[wire.Step], context: grpc.ServicerContext) -> Iterator[wire.Result]:
        context.send_initial_metadata(())  # Tells the router that this rank is listening.
        for step in steps:
            try:
                result = self._runner.run(step)
            except Exception as error:
                self._failures.put(error)
                return
            if result is not None:
                yield result

    def wait_for_failure(self) -> Exception:
        """After a failed step the ranks are out of step with each other, so the process must end."""
        return self._failures.get()
