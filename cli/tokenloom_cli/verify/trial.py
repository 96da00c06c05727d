"""A server that lasts for one check, and what a check finds."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import grpc

from tokenloom.v1.encoding_pb2_grpc import TextEncodingStub
from tokenloom.v1.generation_pb2_grpc import TextGenerationStub
from tokenloom_cli.serve.command import started
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings

TEXTS = (
    "The ferry left at dawn with forty passengers, two goats and a piano. By noon the wind had turned, and the "
    "captain, who had crossed that water a thousand times, began to look for a harbour.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    return ordered[middle]\n",
    "Zürich liegt 408 m über dem Meer. 東京は日本の首都です。 ¿Cuánto es 17 × 23? Son 391. 😀",
    " ".join(f"On day {day}, the mill ground {day * 7 % 23} sacks." for day in range(1, 25)),
)


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    allowed: str = ""
    passed: bool | None = None  # None for what is only reported.


NOT_EXACT = Check("Bits", "this backend is not exact, so they were skipped")


class Stub(TextGenerationStub, TextEncodingStub):
    def __init__(self, channel: grpc.Channel) -> None:
        TextGenerationStub.__init__(self, channel)
        TextEncodingStub.__init__(self, channel)


@contextmanager
def trial_server(settings: Settings) -> Iterator[Stub]:
    with started(replace(settings, max_restarts=0)) as running:
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))  # There are no callers to wait for.
        assert running.bound
        done = threading.Event()

        def watch() -> None:
            with suppress(FatalError):  # The open request fails too.
                running.supervisor.watch(until=done.is_set)

        (watcher := threading.Thread(target=watch)).start()
        try:
            with grpc.insecure_channel(running.bound.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
                yield Stub(channel)
        except grpc.RpcError as error:
            raise FatalError(f"a request failed with --num-shard {settings.shards}: {error.details()}") from None
        finally:
            done.set()
            watcher.join()
