"""A router's or a shard's side of its link to the launcher."""

import os
import queue
import shutil
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, TypeVar

from loguru import logger

from tokenloom_common import logs
from tokenloom_common.errors import FatalError, one_line

T = TypeVar("T")


@dataclass(frozen=True)
class Greeting:
    """The launcher's first message."""

    name: str
    folder: Path  # Private to this server; it holds the shards' sockets.
    json_output: bool


class Launcher:
    """Exchanges pickled messages with the parent, and ends this process when the parent is gone."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.greeting: Greeting = connection.recv()
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, message: object) -> None:
        self._connection.send(message)

    def receive(self, kind: type[T]) -> T:
        message = self._inbox.get()
        assert isinstance(message, kind), f"expected {kind.__name__} from the launcher"
        return message

    def _listen(self) -> None:
        try:
            while True:
                self._inbox.put(self._connection.recv())
        except (EOFError, OSError):
            shutil.rmtree(self.greeting.folder, ignore_errors=True)
            os._exit(1)


def run_child(main: Callable[[Launcher], None]) -> NoReturn:
    """Run `main`, and hand any failure to the launcher, which reports only the first."""
    launcher = Launcher(Connection(int(sys.argv[1])))
    name = launcher.greeting.name
    logs.configure(name, launcher.greeting.json_output)
    # Sockets are then named by relative paths, which stay under the kernel's limit of 107 bytes.
    os.chdir(launcher.greeting.folder)
    try:
        main(launcher)
    except FatalError as error:
        launcher.send(error)
    except MemoryError:
        launcher.send(FatalError(f"{name} ran out of memory; lower --max-batch-total-tokens or use a smaller model"))
    except Exception as error:
        logger.exception("Unexpected error")
        launcher.send(FatalError(f"{name} failed: {one_line(error)}"))
    else:
        os._exit(0)
    # Without waiting for gRPC's or gloo's threads, which may be blocked on a peer.
    os._exit(1)


def shard_address(rank: int) -> str:
    """A shard's gRPC address, from inside the private folder."""
    return f"unix:shard-{rank}.sock"
