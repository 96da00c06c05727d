"""`launcher serve`, from the settings to a server that is ready."""

import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from multiprocessing.pool import ThreadPool
from typing import NoReturn

from loguru import logger

from tokenloom_cli import checkpoint, hub, machine, model, sizing, support
from tokenloom_cli.adapters import AdapterStore
from tokenloom_cli.settings import Backend, Settings
from tokenloom_cli.supervisor import Supervisor, supervise
from tokenloom_common.config import Bound, Deployment, Listen, Serving
from tokenloom_common.errors import FatalError
from tokenloom_server.config import NUMERICS_VERSION, Fallback, ShardConfig, ShardReady
from tokenloom_server.ops.kernel_paths import supported_paths


@dataclass(frozen=True)
class Running:
    supervisor: Supervisor
    bound: Bound
    adapters: AdapterStore


def serve(settings: Settings) -> NoReturn:
    with started(settings, signal_status=0) as running:
        bound = running.bound
        logger.bind(**asdict(bound)).info(f"Ready: gRPC on {bound.grpc_address}, HTTP on {bound.http_address}")
        running.supervisor.watch(running.adapters.handle)


def read_model(settings: Settings) -> tuple[hub.Snapshot, model.Model]:
    progress, check = not settings.json_output, partial(support.find_family, settings=settings)
    snapshot = hub.resolve(
        settings.model_id, settings.revision, update=False, show_progress=progress, check_config=check
    )
    return snapshot, model.load(snapshot.folder, settings)


@contextmanager
def started(settings: Settings, signal_status: int = 1) -> Iterator[Running]:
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
            hostname=settings.hostname,
            grpc_port=settings.grpc_port,
            http_port=settings.port,
            payload_limit=settings.payload_limit,
            max_connection_age=settings.max_connection_age,
            cors_origins=settings.cors_allow_origin,
        )
        (bound,) = supervisor.ask({router: listen}, Bound)
        logger.bind(**asdict(bound)).info(f"Loading {settings.model_id}")

        snapshot, loaded = read_model(settings)
        if isinstance(loaded.form, Fallback):
            settings, kernel_path = replace(settings, backend=Backend.transformers), ""
        host = machine.inspect()
        size = sizing.plan(settings, loaded.footprint, len(loaded.text.decoder_start), host)
        _log_plan(settings, loaded, kernel_path, host, size)
        store = AdapterStore(supervisor.folder, settings, loaded, size)
        adapters = tuple(store.at_start(name, source) for name, source in settings.lora_adapters)

        configs = {
            shard: ShardConfig(
                rank=rank,
                shards=settings.num_shard,
                model=loaded.form,
                files=loaded.files,
                vocab_size=loaded.text.vocab_size,
                encoder_decoder=bool(loaded.text.decoder_start),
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
            window=None if isinstance(loaded.form, Fallback) else loaded.form.architecture.window,
            adapters=adapters,
            runtime_adapters=settings.runtime_adapters,
            served_names=settings.served_model_name,
        )
        supervisor.ask({router: deployment}, Serving)
        yield Running(supervisor, bound, store)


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
    if isinstance(loaded.form, Fallback):
        maths = checkpoint.read_config(loaded.form.folder)
    else:
        architecture = loaded.form.architecture
        encoder = architecture.encoder and replace(architecture.encoder, context=0)
        maths = asdict(replace(architecture, context=0, encoder=encoder))
    files = digests, maths, asdict(loaded.text)
    parts = files, loaded.dtype.value, backend.value, kernel_path, platform.machine(), NUMERICS_VERSION
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _log_plan(
    settings: Settings, loaded: model.Model, kernel_path: str, host: machine.Machine, size: sizing.Sizing
) -> None:
    if isinstance(loaded.form, Fallback):
        logger.warning(f"{loaded.model_type} runs through the fallback: transformers, on one shard, and not exact")
    kernels = f"{settings.backend} {kernel_path}".strip()
    logger.bind(shards=settings.num_shard, threads=size.threads, cores=host.cores).info(
        f"{loaded.model_type} in {loaded.dtype} on {kernels} kernels; shards: {settings.num_shard}, "
        f"threads each: {size.threads}, usable cores: {host.cores}"
    )
    limits = {name: value for name, value in asdict(size.limits).items() if hasattr(settings, name)}
    logger.bind(**limits).info(
        "Limits: " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits.items())
    )
    logger.info(f"The KV pool grows to {size.pool_bytes / 1e6:,.0f} MB, of {host.memory / 1e6:,.0f} MB available")
    if loaded.text.sampling_defaults:
        logger.info(f"Sampling defaults from the checkpoint: {loaded.text.sampling_defaults}")
