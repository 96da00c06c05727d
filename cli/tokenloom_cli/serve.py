"""`launcher serve`, from the settings to a server that is ready."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from typing import NoReturn

from loguru import logger

from tokenloom_cli import checkpoint, hub, machine, model, sizing
from tokenloom_cli.settings import Backend, Settings
from tokenloom_cli.supervisor import Supervisor, supervise
from tokenloom_common.config import Bound, Deployment, Listen, Serving
from tokenloom_common.errors import FatalError
from tokenloom_server.config import NUMERICS_VERSION, ShardConfig, ShardReady
from tokenloom_server.models.families import find_family
from tokenloom_server.ops.kernel_paths import supported_paths


def serve(settings: Settings) -> NoReturn:
    with started(settings, signal_status=0) as (supervisor, bound):
        logger.bind(**asdict(bound)).info(f"Ready: gRPC on {bound.grpc_address}, HTTP on {bound.http_address}")
        supervisor.watch()


def read_model(settings: Settings) -> tuple[hub.Snapshot, model.Model]:
    progress = not settings.json_output
    snapshot = hub.resolve(
        settings.model_id, settings.revision, update=False, show_progress=progress, check_config=find_family
    )
    return snapshot, model.load(snapshot.folder, settings)


@contextmanager
def started(settings: Settings, signal_status: int = 1) -> Iterator[tuple[Supervisor, Bound]]:
    """A server that is ready. Leaving the block stops it, and so does a signal, which exits with `signal_status`."""
    kernel_path = _kernel_path(settings)
    shared_memory = settings.shared_memory and settings.num_shard > 1 and settings.backend is Backend.native
    fds = [os.memfd_create("tokenloom")] if shared_memory else []

    with supervise(settings.json_output, settings.startup_timeout, signal_status) as supervisor:
        # All start now, so that they import their libraries while the model is resolved.
        router = supervisor.start("router", "tokenloom_router.main")
        shards = [supervisor.start(f"shard {rank}", "tokenloom_server.main", fds) for rank in range(settings.num_shard)]
        for fd in fds:
            os.close(fd)  # The shards hold it now, under the same number.
        listen = Listen(
            settings.hostname, settings.grpc_port, settings.port, settings.payload_limit, settings.max_connection_age
        )
        (bound,) = supervisor.ask({router: listen}, Bound)
        logger.bind(**asdict(bound)).info(f"Loading {settings.model_id}")

        snapshot, loaded = read_model(settings)
        host = machine.inspect()
        size = sizing.plan(settings, loaded.description, loaded.dtype, host)
        _log_plan(settings, loaded, kernel_path, host, size)

        configs = {
            shard: ShardConfig(
                rank=rank,
                shards=settings.num_shard,
                description=loaded.description,
                files=loaded.files,
                tokenizer_json=loaded.text.tokenizer_json if rank == 0 else "",
                dtype=loaded.dtype.value,
                backend=settings.backend.value,
                kernel_path=kernel_path,
                threads=size.threads,
                spin=size.spin,
                shared_memory_fd=fds[0] if fds else None,
                timeout=settings.step_timeout,
                limits=size.limits,
            )
            for rank, shard in enumerate(shards)
        }
        with ThreadPool(host.cores) as pool:
            digests = pool.map_async(checkpoint.verified_sha256, sorted(set(loaded.files.values())))
            supervisor.ask(configs, ShardReady)
            fingerprint = _fingerprint(digests.get(), loaded, settings.backend, kernel_path)

        deployment = Deployment(
            model_id=settings.model_id,
            commit=snapshot.commit,
            model_type=loaded.model_type,
            dtype=loaded.dtype.value,
            device="cpu",
            shards=settings.num_shard,
            backend=settings.backend.value,
            kernel_path=kernel_path,
            shared_memory=shared_memory,
            fingerprint=fingerprint,
            version=version("tokenloom-server"),
            step_timeout=settings.step_timeout,
            limits=size.limits,
            text=loaded.text,
            window=loaded.description.architecture.window,
        )
        supervisor.ask({router: deployment}, Serving)
        yield supervisor, bound


def _kernel_path(settings: Settings) -> str:
    if settings.backend is not Backend.native:
        return ""
    paths = supported_paths()
    if settings.kernel_path and settings.kernel_path not in paths:
        raise FatalError(
            f"this processor cannot run --kernel-path {settings.kernel_path}; it can run {', '.join(paths)}"
        )
    return str(settings.kernel_path or paths[0])


def _fingerprint(digests: list[str], loaded: model.Model, backend: Backend, kernel_path: str) -> str:
    """Covers what decides the bits, and nothing that does not, such as shards, threads and limits."""
    files = digests, asdict(replace(loaded.description.architecture, context=0)), asdict(loaded.text)
    parts = files, loaded.dtype.value, backend.value, kernel_path, platform.machine(), NUMERICS_VERSION
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _log_plan(
    settings: Settings, loaded: model.Model, kernel_path: str, host: machine.Machine, size: sizing.Sizing
) -> None:
    kernels = f"{settings.backend} {kernel_path}".strip()
    logger.bind(shards=settings.num_shard, threads=size.threads, cores=host.cores).info(
        f"{loaded.model_type} in {loaded.dtype} on {kernels} kernels; shards: {settings.num_shard}, "
        f"threads each: {size.threads}, usable cores: {host.cores}"
    )
    limits = asdict(size.limits)
    logger.bind(**limits).info(
        "Limits: " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits.items())
    )
    logger.info(f"The KV pool grows to {size.pool_bytes / 1e6:,.0f} MB, of {host.memory / 1e6:,.0f} MB available")
    if loaded.text.sampling_defaults:
        logger.info(f"Sampling defaults from the checkpoint: {loaded.text.sampling_defaults}")
