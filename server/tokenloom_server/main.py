"""A shard process. The launcher starts it."""

import ctypes
import math
import os
import signal
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from loguru import logger

from tokenloom_common.child import Launcher
from tokenloom_common.errors import FatalError, one_line
from tokenloom_server.config import RENDEZVOUS, Fallback, Network, ShardConfig, ShardReady
from tokenloom_server.exchange import CollectiveExchange, Exchange, SharedMemoryExchange
from tokenloom_server.models.description import Description
from tokenloom_server.models.transformer import Transformer
from tokenloom_server.ops.interface import Backend
from tokenloom_server.ops.native import NativeBackend
from tokenloom_server.ops.reference import TorchBackend
from tokenloom_server.runner import Runner, StepRunner, warm_up
from tokenloom_server.sampler import Sampler
from tokenloom_server.service import ShardService
from tokenloom_server.weights import Weights


def main(launcher: Launcher) -> None:
    # A service manager may signal every process, and open streams still need this one. The launcher ends it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    config = launcher.receive(ShardConfig)
    backend = _make_backend(config)
    sampler = Sampler(config.tokenizer_json, config.vocab_size) if config.rank == 0 else None
    if isinstance(config.model, Fallback):
        from tokenloom_server.fallback import FallbackRunner  # No other model pays for importing transformers.

        assert sampler
        runner: Runner = FallbackRunner(config, config.model, backend, sampler)
    else:
        exchange = _make_exchange(config, backend)
        model = _load(config, config.model, config.files, backend, exchange)
        draft = _load(config, config.draft.description, config.draft.files, backend, exchange) if config.draft else None
        runner = StepRunner(model, draft, backend, sampler)
    if config.shards > 1:
        _join_ranks(config)
    result = warm_up(runner, config.encoder_decoder, bool(config.draft))
    if isinstance(config.model, Fallback) and result and result.spans[0].error:
        raise FatalError(result.spans[0].error)
    ctypes.CDLL(None).malloc_trim(0)  # Loading leaves hundreds of megabytes of freed heap behind.

    service = ShardService(runner, config.rank, config.network)
    launcher.send(ShardReady(service.address))
    failure = service.wait_for_failure()
    # torch's allocator for the CPU raises a plain RuntimeError.
    if isinstance(failure, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(failure):
        raise MemoryError
    raise FatalError(f"a step failed on shard {config.rank}: {one_line(failure)}")


def _load(
    config: ShardConfig, description: Description, files: dict[str, Path], backend: Backend, exchange: Exchange
) -> Transformer:
    weights = Weights(description, files, backend)
    model = Transformer(description.architecture, weights, backend, exchange, config.limits, config.vocab_size)
    held, whole = weights.held.size, description.weight_bytes(backend.dtype.itemsize)
    role = "model" if description is config.model else "draft model"
    logger.bind(weight_bytes=held, model_bytes=whole).info(
        f"Holding {held / 1e6:,.0f} MB of weights, {held / whole:.0%} of the {role}'s"
    )
    return model


def _make_backend(config: ShardConfig) -> Backend:
    dtype = getattr(torch, config.dtype)
    if config.backend == "torch":
        torch.set_num_threads(config.threads)
        return TorchBackend(dtype)
    if config.backend == "transformers":
        torch.set_num_threads(config.threads)
        return NativeBackend("portable", dtype, threads=1, spin=False)  # It only samples.
    torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
    # The other ranks are idle while rank 0 samples, so it borrows their cores.
    borrowing = config.rank == 0 and config.shards > 1
    sampler_threads = config.threads * config.shards if borrowing else None
    return NativeBackend(config.kernel_path, dtype, config.threads, config.spin, sampler_threads)


def _make_exchange(config: ShardConfig, backend: Backend) -> Exchange:
    if config.shards == 1:
        return Exchange(backend)
    if config.shared_memory_fd is None:
        return CollectiveExchange(backend, config.rank, config.shards)
    return SharedMemoryExchange(backend, config.rank, config.shards, config.shared_memory_fd, config.timeout)


def _join_ranks(config: ShardConfig) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = config.network.interface if config.network else "lo"
    store = _network_store(config, config.network) if config.network else dist.FileStore(RENDEZVOUS, config.shards)  # type: ignore[attr-defined]
    # Ranks finish loading at different times. The launcher holds the deadline for that wait, not the collectives.
    store.set(f"loaded {config.rank}", "")
    store.wait([f"loaded {rank}" for rank in range(config.shards)], timedelta(days=1))
    timeout = timedelta(seconds=math.ceil(config.timeout))
    dist.init_process_group("gloo", store=store, rank=config.rank, world_size=config.shards, timeout=timeout)


def _network_store(config: ShardConfig, network: Network) -> "dist.Store":  # type: ignore[name-defined]
    listener = None
    if config.rank == 0:  # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in network.address else socket.AF_INET
        listener = socket.socket(family)
        listener.bind((network.address, network.store_port))
    return dist.TCPStore(  # type: ignore[attr-defined]
        network.store_address,
        network.store_port,
        is_master=config.rank == 0,
        timeout=timedelta(days=1),
        master_listen_fd=listener.detach() if listener else None,
    )
