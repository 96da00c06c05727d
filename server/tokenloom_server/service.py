"""The gRPC service through which the router drives one rank."""

import hmac
import queue
import shutil
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import grpc

from tokenloom_common.child import host_and_port
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_common.wire import shard_pb2_grpc as wire_grpc
from tokenloom_server.config import Network
from tokenloom_server.runner import Answer, Runner

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    # The router pings to tell a long step from a stopped process.
    ("grpc.http2.max_ping_strikes", 0),
]


class ShardService(wire_grpc.ShardServicer):
    def __init__(
        self, runner: Runner, rank: int, network: Network | None, overlap: bool, enter_device: Callable[[], None]
    ) -> None:
        """With `overlap`, a step starts while the last one's answer is awaited. Each thread must `enter_device`."""
        self._runner = runner
        self._overlap = overlap
        self._enter_device = enter_device
        self._token = network.token if network else ""
        self._far = bool(network and network.far)
        self._inbox = Path(f"adapters-{rank}")  # For files from another host.
        shutil.rmtree(self._inbox, ignore_errors=True)
        self._failures: queue.SimpleQueue[Exception] = queue.SimpleQueue()
        # One thread for the router, and one to refuse anyone else.
        self._server = grpc.server(ThreadPoolExecutor(2, initializer=enter_device), options=_OPTIONS)
        wire_grpc.add_ShardServicer_to_server(self, self._server)
        if network and self._far:
            port = self._server.add_insecure_port(host_and_port(network.address, 0))
            self.address = host_and_port(network.address, port)
        else:
            self.address = f"unix:shard-{rank}.sock"  # In the private folder, where the router is too.
            self._server.add_insecure_port(self.address)
        self._server.start()

    def Run(self, steps: Iterator[wire.Step], context: grpc.ServicerContext) -> Iterator[wire.Result]:
        if not hmac.compare_digest(
            str(dict(context.invocation_metadata()).get("token")).encode(), self._token.encode()
        ):
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "only the router may drive a shard")
        context.send_initial_metadata(())  # Tells the router that this rank is listening.
        answers = self._start_each(steps)
        for answer in self._from_thread(answers) if self._overlap else answers:
            with self._failing():
                result = answer()
            yield result

    def wait_for_failure(self) -> Exception:
        """After a failed step the ranks are out of step with each other, so the process must end."""
        return self._failures.get()

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._failures.put(error)
            threading.Event().wait()  # The launcher must have the cause before the router sees the stream end.

    def _start_each(self, steps: Iterator[wire.Step]) -> Iterator[Answer]:
        for step in steps:
            with self._failing():
                answer = self._start_from_afar(step) if self._far else self._runner.start(step)
            if answer:
                yield answer

    def _from_thread(self, answers: Iterator[Answer]) -> Iterator[Answer]:
        started: queue.SimpleQueue[Answer | None] = queue.SimpleQueue()

        def start_all() -> None:
            self._enter_device()
            with suppress(grpc.RpcError):  # The router has gone.
                for answer in answers:
                    started.put(answer)
            started.put(None)

        threading.Thread(target=start_all, daemon=True).start()
        while answer := started.get():
            yield answer

    def _start_from_afar(self, step: wire.Step) -> Answer | None:
        if step.HasField("part"):
            self._inbox.mkdir(exist_ok=True)
            with (self._inbox / Path(step.part.name).name).open("ab") as file:
                file.write(step.part.data)
            return None
        for load in step.load:
            load.folder = str(self._inbox)
        answer = self._runner.start(step)
        if step.load:
            shutil.rmtree(self._inbox)
        return answer
