"""Watches the router, does what it asks, and stops every child when it fails or the launcher ends."""

import contextlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import wait
from typing import TYPE_CHECKING, NoReturn, TypeVar

from tokenloom_cli.serve.children import Child, adopt_orphans
from tokenloom_cli.serve.shards import Shards
from tokenloom_common.child import STOP_AT_ONCE
from tokenloom_common.config import DiscardAdapter, PrepareAdapter, Serving
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire

if TYPE_CHECKING:
    from tokenloom_cli.serve.models import Models

T = TypeVar("T")

_STOP_SECONDS = 3
_CHECK_SECONDS = 0.25


class Supervisor:
    """On any host but the first, a relay stands in for the router."""

    def __init__(self, settings: Settings, signal_status: int) -> None:
        self._settings = settings
        self._signal_status = signal_status
        name, module = ("relay", "runtime.shards.relay") if settings.host_rank else ("router", "main")
        self.first_shards = Shards(settings, lambda report: self.router.send(report))
        self.first_shards.spawn()  # First, because importing torch takes longest.
        self.router: Child = Child(f"tokenloom_router.{module}", name, settings)
        self.models: Models | None = None  # Once the first is read.
        self.serving = False
        self._end_by = float("inf")

    def expect(self, kind: type[T]) -> T:
        """The router's next message, while it starts."""
        if not self.router.link.poll(limit := self._settings.startup_timeout):
            raise FatalError(f"{self.router.name} did not start within {limit:g} s; see --startup-timeout")
        message = self._receive()
        assert isinstance(message, kind)
        return message

    def watch(self, until: Callable[[], bool]) -> None:
        assert self.models
        while not until():
            ready = wait([self.router.link, *self.models.links], _CHECK_SECONDS)
            # The shards first: when one dies, the router's order to stop them is only the effect.
            self.models.check()
            if time.monotonic() > self._end_by:
                raise FatalError(f"{self.router.name} did not stop within the grace period")
            if self.router.link in ready:
                match self._receive():
                    case wire.Order() as order:
                        self.models.obey(order)
                    case PrepareAdapter() | DiscardAdapter() as message:
                        self.models.adapters.handle(message, self.router.send)
                    case Serving():
                        self.serving = True

    def drain_on_sigterm(self) -> None:
        def drain(*_: object) -> None:
            self.router.process.terminate()
            allowed = self._settings.drain_delay + self._settings.graceful_termination_timeout + 2 * _STOP_SECONDS
            self._end_by = min(self._end_by, time.monotonic() + allowed)

        signal.signal(signal.SIGTERM, drain)

    def stop(self) -> None:
        """The router first, so that it tells its callers."""
        self.router.process.send_signal(STOP_AT_ONCE)
        self.router.process.send_signal(signal.SIGCONT)  # A stopped process would leave the other pending.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.router.process.wait(_STOP_SECONDS)
        self.router.end()
        (self.models or self.first_shards).end()

    def _receive(self) -> object:
        try:
            return self.router.receive()
        except FatalError:
            if self.router.process.returncode == 0:
                sys.exit(self._signal_status)
            raise


@contextlib.contextmanager
def supervise(settings: Settings, signal_status: int) -> Iterator[Supervisor]:
    """If the launcher is killed outright, the children see their links close and end by themselves."""

    def end(*_: object) -> NoReturn:
        sys.exit(signal_status)

    endings = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)}
    for number in endings:
        if number != signal.SIGHUP or endings[number] != signal.SIG_IGN:  # nohup ignores it on purpose.
            signal.signal(number, end)
    adopt_orphans()
    supervisor = Supervisor(settings, signal_status)
    try:
        yield supervisor
    finally:
        for number in endings:
            signal.signal(number, signal.SIG_IGN)
        supervisor.stop()
    for number, handler in endings.items():
        signal.signal(number, handler)
