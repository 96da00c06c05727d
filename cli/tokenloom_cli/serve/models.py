"""The models that this host holds: the one that it serves and, during an update, one more."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

from tokenloom_cli.serve import devices
from tokenloom_cli.serve.adapters import AdapterStore
from tokenloom_cli.serve.plan import Plan, make_plan
from tokenloom_cli.serve.shards import Shards
from tokenloom_cli.serve.weight_files import WeightFiles
from tokenloom_common.config import Adapter, Deployment
from tokenloom_common.errors import FatalError, one_line
from tokenloom_common.settings import Settings
from tokenloom_common.wire import host_pb2 as wire

_FORK_SERVER_BYTES = 300_000_000  # Without its weights.


@dataclass
class _Model:
    source: str  # As in `wire.Weights`.
    plan: Plan
    files: WeightFiles
    shards: Shards
    fingerprint: str = ""  # Known once the files are hashed.
    fits_beside: bool = False  # Whether there is memory for its weights and those of the model that it replaces.

    def matches(self, weights: wire.Weights) -> bool:
        return not weights.fingerprint or (weights.source, weights.fingerprint) == (self.source, self.fingerprint)


def check_trust(first: Settings, source: str, revision: str | None) -> None:
    """Anyone can add a revision to a public repository, by opening a pull request."""
    if first.trust_remote_code and (source, revision) != (first.model_id, first.revision) and not Path(source).exists():
        raise FatalError("--trust-remote-code covers only folders, and the server's own --model-id and --revision")


class Models:
    """Each order to start names its weights. So a host that has lost the served ones, or never had them, reads them."""

    def __init__(
        self, plan: Plan, hardware: devices.Hardware, shards: Shards, send: Callable[[object], None], cache: Path | None
    ) -> None:
        """`cache` is for Triton's kernels."""
        self._settings: Settings = replace(plan.settings, num_shard=plan.settings.shards)
        self._hardware, self._host, self._send, self._cache = hardware, plan.host, send, cache
        self._served = self._model("", plan, shards)
        self._other: _Model | None = None
        self._pending: wire.Order | None = None  # It is not answered yet, for want of its model.
        self._reading: Future[tuple[_Model, Deployment]] | None = None
        self.adapters = AdapterStore(plan.settings, plan.model, plan.size)

    def first_deployment(self, adapters: tuple[Adapter, ...]) -> Deployment:
        deployment = self._served.plan.deployment(self._served.files.digests(), adapters)
        self._served.fingerprint = deployment.fingerprint
        return deployment

    @property
    def links(self) -> list[Connection]:
        return [link for model in (self._served, self._other) if model for link in model.shards.links]

    def obey(self, order: wire.Order) -> None:
        if order.HasField("prepare"):
            self._prepare(order)
        elif order.settle:
            if self._served.matches(order.weights):  # Or else the next start says what to keep.
                self._drop_other()
        else:
            if self._pending and self._pending.start:
                self._answer("the start was called off")
            self._start_or_stop(order)

    def check(self) -> None:
        self._served.shards.check()
        if self._other:
            self._other.shards.check()
        if self._reading and self._reading.done():
            reading, self._reading = self._reading, None
            if error := reading.exception():
                self._answer(one_line(error))
            else:
                self._take(*reading.result())
        if self._pending and self._other and not self._other.shards.preloading:
            self._answer(self._other.shards.preload_failure)

    def end(self) -> None:
        self._served.shards.end()
        self._drop_other()

    def _prepare(self, order: wire.Order) -> None:
        if self._pending and self._pending.start:  # Reading another model would leave that order unanswered.
            busy = wire.Prepared(id=order.prepare.id, failure="the served weights are still being read; try again")
            self._send(wire.Report(prepared=busy))
        else:
            self._read(order, order.prepare.weights)

    def _start_or_stop(self, order: wire.Order) -> None:
        if not self._served.matches(order.weights):
            if not (self._other and self._other.matches(order.weights)):
                self._served.shards.obey(wire.Order(unload=True))
                self._read(order, order.weights)
                return
            old, new = self._served, self._other
            old.shards.obey(wire.Order(unload=not new.fits_beside))
            self._served, self._other, old.fits_beside = new, old, False
            self.adapters.move_to(new.plan.settings, new.plan.model, new.plan.size)
        self._served.shards.obey(order)

    def _read(self, order: wire.Order, weights: wire.Weights) -> None:
        """On a thread, so that the launcher goes on watching its children during a download."""
        self._drop_other()
        self._pending, served = order, self._served
        reading = self._reading = Future[tuple[_Model, Deployment]]()

        def read() -> None:
            try:
                reading.set_result(self._find(order, weights, served))
            except Exception as error:  # The router is waiting for an answer, whatever went wrong.
                reading.set_exception(error)

        threading.Thread(target=read, daemon=True).start()

    def _find(self, order: wire.Order, weights: wire.Weights, served: _Model) -> tuple[_Model, Deployment]:
        first, source = self._settings, weights.source or self._settings.model_id
        revision = weights.revision or (None if weights.source else first.revision)
        if not order.start:  # A start names only weights that have passed here.
            check_trust(first, source, revision)
        settings = replace(first, model_id=source, revision=revision)
        # Going back to its own --model-id, a host reads the cache as it did at its start.
        plan = make_plan(settings, self._hardware, self._host, update=bool(weights.source or not order.start))
        model = self._model(weights.source, plan, Shards(plan.settings, self._send))
        deployment = replace(plan.deployment(model.files.digests(), ()), model_id=first.model_id)
        model.fingerprint = deployment.fingerprint
        if not model.matches(weights):
            raise FatalError(f"{source} no longer holds the weights that are served")
        if not order.start:
            room = served.plan.size.spare_bytes - order.prepare.adapter_bytes - first.num_hosts * _FORK_SERVER_BYTES
            kept = served.plan.shard_config.keeps_weights and plan.shard_config.keeps_weights
            model.fits_beside = kept and plan.weight_bytes <= room
            if not model.fits_beside and not served.files.unchanged():
                raise FatalError(
                    "the served weights' files have changed, and this server cannot hold two models, so it could not "
                    "go back after a failed load; put the files back, and save each checkpoint in a new folder"
                )
        return model, deployment

    def _model(self, source: str, plan: Plan, shards: Shards) -> _Model:
        files = WeightFiles(plan.files, plan.size.threads * len(plan.settings.own_ranks))
        shards.configure(replace(plan.shard_config, kernel_cache=self._cache), files)
        return _Model(source, plan, files, shards)

    def _take(self, model: _Model, deployment: Deployment) -> None:
        assert self._pending
        self._other = model
        if self._pending.start:
            order, self._pending = self._pending, None
            self._start_or_stop(order)
            self._drop_other()
            return
        if not self._settings.host_rank:
            self._send(deployment)
        if model.fits_beside and (model.source, model.fingerprint) != (self._served.source, self._served.fingerprint):
            model.shards.preload()

    def _answer(self, failure: str) -> None:
        order, self._pending = self._pending, None
        assert order
        if order.start:
            self._send(wire.Report(start=order.start, down=True, failure=failure))
        else:
            found = self._other.fingerprint if self._other else ""
            self._send(wire.Report(prepared=wire.Prepared(id=order.prepare.id, fingerprint=found, failure=failure)))
        if failure:
            self._drop_other()

    def _drop_other(self) -> None:
        if self._other:
            self._other.shards.end()
        self._other = self._pending = self._reading = None
