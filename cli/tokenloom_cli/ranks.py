"""This host's shard processes. The router decides when they start and stop, and is told when they fail."""

import json
import os
import signal
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
from loguru import logger

from tokenloom_cli import cluster, machine
from tokenloom_cli.children import Child
from tokenloom_common.child import Greeting
from tokenloom_common.config import Conduct, Limits
from tokenloom_common.errors import FatalError, OutOfMemoryError
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_server.config import RENDEZVOUS, ShardConfig, ShardReady

# The router may see a dying rank's socket close before its link does, and only the link tells why.
_DYING_SECONDS = 0.25


class Ranks:
    def __init__(
        self, ranks: range, greeting: Greeting, conduct: Conduct, shared_memory: bool, report: Callable[[object], None]
    ) -> None:
        self.ranks = ranks
        self._greeting = greeting
        self._conduct = conduct
        self._shared_memory = shared_memory
        self._report = report
        self._children: list[Child] = []
        self._ready: dict[Child, ShardReady] = {}
        self._start = 0
        self._has_served = False
        # The count is the whole machine's, so only a rise within the last checks says anything about a rank.
        self._oom_kills: deque[int] = deque(maxlen=20)

    @property
    def links(self) -> list[Connection]:
        return [child.link for child in self._children]

    def spawn(self) -> None:
        """They import their libraries, and then wait for an order."""
        fds = [os.memfd_create("tokenloom")] if self._shared_memory else []
        for rank in self.ranks:
            self._children.append(Child("tokenloom_server.main", replace(self._greeting, name=f"shard {rank}"), fds))
        for fd in fds:
            os.close(fd)  # The shards hold it now, under the same number.
        self._fd = fds[0] if fds else None

    def configure(self, configs: Sequence[ShardConfig]) -> None:
        self._configs = configs
        models = filter(None, [configs[0], configs[0].draft])
        self._files = {path: _identity(path) for path in {path for one in models for path in one.files.values()}}

    def obey(self, order: wire.Order) -> None:
        if self._start:
            wait(self.links, _DYING_SECONDS)
            self.check()
        if self._start:
            self._go_down(wire.Report())
        self._start = order.start
        if order.start:
            try:
                self._load(order)
            except (FatalError, OSError) as error:
                self._go_down(wire.Report(failure=str(error)))

    def check(self) -> None:
        """Hear what they have to say, and report any change."""
        self._oom_kills.append(machine.oom_kills())
        if failures := self._hear() or self._stuck():
            # When one rank dies, the others' complaints are only the effect.
            killed = [child for child in failures if child.process.returncode == -signal.SIGKILL]
            out_of_memory = [child for child, error in failures.items() if isinstance(error, OutOfMemoryError)]
            out_of_memory += killed if machine.oom_kills() > self._oom_kills[0] else []
            cause = failures[[*out_of_memory, *killed, *failures][0]]
            self._go_down(wire.Report(failure=str(cause), out_of_memory=bool(out_of_memory)))

    def end(self) -> None:
        for child in self._children:
            child.process.kill()
        for child in self._children:
            child.end()
        self._children, self._ready = [], {}

    def _load(self, order: wire.Order) -> None:
        for path, identity in self._files.items():
            if _identity(path) != identity:
                raise FatalError(f"{path} has changed since the server started, and its output would too")
        (self._greeting.folder / RENDEZVOUS).unlink(missing_ok=True)
        network = cluster.network(self._conduct.cluster, order.store_port) if self._conduct.cluster else None
        limits = Limits(**json.loads(order.limits)) if order.limits else self._configs[0].limits
        if not self._children:
            self.spawn()
        self._deadline = time.monotonic() + self._conduct.startup_timeout
        for child, config in zip(self._children, self._configs, strict=True):
            child.send_large(replace(config, limits=limits, shared_memory_fd=self._fd, network=network))

    def _hear(self) -> dict[Child, FatalError]:
        failures, ready = {}, wait(self.links, 0)
        for child in (child for child in self._children if child.link in ready):
            try:
                message = child.receive()
            except FatalError as error:
                failures[child] = error
                continue
            assert isinstance(message, ShardReady)
            self._ready[child] = message
            if len(self._ready) == len(self._children):
                self._has_served = True
                addresses = [self._ready[one].address for one in self._children]
                blocks = min(one.blocks for one in self._ready.values())
                self._report(wire.Report(start=self._start, addresses=addresses, blocks=blocks))
        return failures

    def _stuck(self) -> dict[Child, FatalError]:
        """Until they are all up, the router cannot ping them."""
        late = [child for child in self._children if child not in self._ready] if self._start else []
        for child in self._children if late and self._has_served else ():
            if psutil.Process(child.process.pid).status() == psutil.STATUS_STOPPED:
                return {child: FatalError(f"{child.name} was stopped while it started")}
        if late and time.monotonic() > self._deadline:
            names, limit = ", ".join(child.name for child in late), self._conduct.startup_timeout
            return {late[0]: FatalError(f"{names} did not start within {limit:g} s; see --startup-timeout")}
        return {}

    def _go_down(self, report: wire.Report) -> None:
        self.end()
        report.start, report.down, self._start = self._start, True, 0
        if report.failure and self.ranks.start:  # On the first host, the router says it.
            logger.warning(report.failure)
        self._report(report)


def _identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
