"""`launcher serve`, from the settings to a server that is ready."""

import gc
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from loguru import logger

from tokenloom_cli.serve import devices
from tokenloom_cli.serve.supervisor import Supervisor, supervise
from tokenloom_common.config import Bound
from tokenloom_common.settings import Backend, Settings
from tokenloom_common.wire import host_pb2 as wire

if TYPE_CHECKING:
    from loguru import Logger


@dataclass(frozen=True)
class Running:
    supervisor: Supervisor
    bound: Bound | None  # Only the first host has ports.


def serve(settings: Settings) -> None:
    gc.disable()  # A start imports a great many objects, and makes little garbage.
    with started(settings, signal_status=0) as running:
        gc.freeze()
        gc.enable()
        if bound := running.bound:
            _with_addresses(bound).info(f"Ready: gRPC on {bound.grpc_address}, HTTP on {bound.http_address}")
        else:
            logger.info(f"Joining host 0, at {settings.master_addr} port {settings.master_port}")
        running.supervisor.watch(until=lambda: False)


@contextmanager
def started(settings: Settings, signal_status: int = 1) -> Iterator[Running]:
    """A server that is ready, and whose supervisor must now watch it.

    Leaving the block stops it, and so does a signal, which exits with `signal_status`.
    """
    hardware = devices.choose(settings, devices.find(settings))
    with ExitStack() as stack:
        supervisor = stack.enter_context(supervise(settings, signal_status))
        # Only now, so that the children import their libraries meanwhile.
        from tokenloom_cli.loading.support import import_transformers
        from tokenloom_cli.serve.models import Models
        from tokenloom_cli.serve.plan import make_plan

        import_transformers(settings)
        bound = None if settings.host_rank else supervisor.expect(Bound)
        _with_addresses(bound).info(f"Loading {settings.model_id}")
        plan = make_plan(settings, hardware)
        cache = None
        if hardware.backend is Backend.triton and not os.access(Path.home(), os.W_OK):
            cache = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # Triton makes it again if it is removed.
        supervisor.models = models = Models(plan, hardware, supervisor.first_shards, supervisor.router.send, cache)
        adapters = tuple(models.adapters.at_start(name, source) for name, source in settings.lora_adapters if bound)
        if settings.num_hosts == 1:  # Several must first agree on the fingerprint.
            models.obey(supervisor.expect(wire.Order))
        supervisor.router.send(models.first_deployment(adapters))
        del adapters  # The router has their tensors now.
        supervisor.drain_on_sigterm()
        supervisor.watch(until=lambda: supervisor.serving)
        yield Running(supervisor, bound)


def _with_addresses(bound: Bound | None) -> "Logger":
    return logger.bind(**{name: address for name, address in (asdict(bound) if bound else {}).items() if address})
