"""This host's shards of one model. The router decides when they start and stop, and is told when they fail."""

import json
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection

import psutil
from loguru import logger

from tokenloom_cli.serve import cluster, machine
from tokenloom_cli.serve.children import Child
from tokenloom_cli.serve.weight_files import WeightFiles
from tokenloom_common.config import Limits
from tokenloom_common.errors import FatalError, OutOfMemoryError
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire
from tokenloom_server.config import Down, Forked, Loaded, Network, ShardConfig, Start, Stop, Up

_STOP_SECONDS = 60  # Freeing a large KV pool takes a while.
_CHECK_SECONDS = 0.25


class Shards:
    """The fork server outlives the ranks. If it is lost too, the next start makes a new one, which loads again."""

    def __init__(self, settings: Settings, report: Callable[[object], None]) -> None:
        self._settings = settings
        self._report = report
        self._server: Child | None = None
        self._given: ShardConfig | None = None  # What that fork server has been told to load.
        self._start = 0  # The order that is in force, if any.
        self._forked = self._serving = self._has_served = False
        self._up: Up | None = None  # Held back until the files have been checked.
        self._unchecked = True  # Whether what is loaded, or being loaded, has yet to pass that check.
        self.preloading = False
        self.preload_failure = ""
        # The count is the whole machine's, so only a rise within the last checks says anything about a rank.
        self._oom_kills: deque[int] = deque(maxlen=20)

    @property
    def links(self) -> list[Connection]:
        return [self._server.link] if self._server else []

    def spawn(self) -> Child:
        """The fork server imports its libraries, and then waits for `configure`."""
        self._server = self._server or Child("tokenloom_server.main", "fork server", self._settings)
        return self._server

    def configure(self, config: ShardConfig, files: WeightFiles) -> None:
        self._config, self._files = config, files

    def preload(self) -> None:
        """Loads the weights before the order to start, for a backend that keeps them."""
        self._given, self.preloading = self._config, True
        self._deadline = time.monotonic() + self._settings.startup_timeout
        self.spawn().send(self._config)

    def obey(self, order: wire.Order) -> None:
        if self._start:
            self._stop()
        if order.unload:
            self.end()
        self._start = order.start
        if not order.start:
            return
        try:
            own = self._settings.cluster
            network = cluster.network(own, order.store_port) if own else None
        except FatalError as error:  # The weights are not at fault, so they stay.
            self._went_down(str(error), out_of_memory=False)
            return
        try:
            self._begin(order, network)
        except (FatalError, OSError) as error:
            self._fail(error)

    def check(self) -> None:
        """Hear what the fork server has to say, and report any change."""
        self._oom_kills.append(machine.oom_kills())
        try:
            while self._server and self._server.link.poll():
                self._hear(self._server.receive())
            if self._start and not self._serving:
                self._check_start()
            elif self.preloading and time.monotonic() > self._deadline:
                limit = self._settings.startup_timeout
                raise FatalError(f"the weights did not load within {limit:g} s; see --startup-timeout")
        except (FatalError, OSError) as error:
            self._fail(error)

    def end(self) -> None:
        if self._server:
            self._server.end()
        self._server = self._given = None
        self.preloading = False

    def _begin(self, order: wire.Order, network: Network | None) -> None:
        config = replace(self._config, limits=Limits(**json.loads(order.limits))) if order.limits else self._config
        if self._given and self._given.limits != config.limits:
            self.end()
        loads = not (self._given and config.keeps_weights)
        if loads and not self._unchecked:
            self._files.begin_check()
        self._unchecked |= loads
        if not self._given:
            self._given = config
            self.spawn().send(config)
        self.spawn().send(Start(network))
        self._deadline = time.monotonic() + self._settings.startup_timeout

    def _hear(self, message: object) -> None:
        match message:
            case Loaded() if self.preloading:
                self._files.check_untouched()
                self.preloading = self._unchecked = False
            case Forked():
                self._forked = True
            case Up():
                self._up = message
            case Down(failure, out_of_memory, killed):
                if self._unchecked:
                    self._discard_load()
                self._went_down(failure, out_of_memory or (killed and self._kernel_has_killed))

    def _check_start(self) -> None:
        """Until the ranks are up, the router cannot ping them."""
        hashed = not self._unchecked or self._files.hashed()
        if self._up and hashed:
            if self._unchecked:
                self._files.check_untouched()
            self._unchecked, self._serving, self._has_served = False, True, True
            up = self._up
            self._report(wire.Report(start=self._start, addresses=up.addresses, token=up.token, blocks=up.blocks))
        elif self._has_served and self._is_stopped:
            raise FatalError("the fork server was stopped while the shards started")
        elif time.monotonic() > self._deadline:
            limit = self._settings.startup_timeout
            raise FatalError(f"the shards did not start within {limit:g} s; see --startup-timeout")

    def _stop(self) -> None:
        self.check()
        if self._start and (self._forked or not self._unchecked):  # Then it is not loading, and listens.
            self.spawn().send(Stop())
            deadline = time.monotonic() + _STOP_SECONDS
            while self._start and time.monotonic() < deadline and not self._is_stopped:
                self._serving = True  # So that an `Up` on its way is not reported.
                self.spawn().link.poll(_CHECK_SECONDS)
                self.check()
        if self._start:
            self._discard_load()
            self._went_down("", out_of_memory=False)

    def _fail(self, error: Exception) -> None:
        if self.preloading:
            self.preload_failure = str(error)
        self._discard_load()
        if self._start:
            self._went_down(str(error), isinstance(error, OutOfMemoryError) or self._kernel_has_killed)

    def _discard_load(self) -> None:
        self.end()
        self._unchecked = False  # Nothing is loaded, so the next start begins a check of its own.

    def _went_down(self, failure: str, out_of_memory: bool) -> None:
        if failure and self._settings.host_rank:  # On the first host, the router says it.
            logger.warning(failure)
        self._report(wire.Report(start=self._start, down=True, failure=failure, out_of_memory=out_of_memory))
        self._start, self._up, self._forked, self._serving = 0, None, False, False

    @property
    def _kernel_has_killed(self) -> bool:
        return machine.oom_kills() > (self._oom_kills[0] if self._oom_kills else machine.oom_kills())

    @property
    def _is_stopped(self) -> bool:
        return bool(self._server and psutil.Process(self._server.process.pid).status() == psutil.STATUS_STOPPED)
