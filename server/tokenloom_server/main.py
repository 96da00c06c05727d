"""A shard process. The launcher starts it."""

import ctypes
import math
from datetime import timedelta

import torch
import torch.distributed as dist
from loguru import logger

from tokenloom_common.child import Launcher
from tokenloom_common.errors import FatalError, one_line
from tokenloom_server.config import ShardConfig, ShardReady
from tokenloom_server.exchange import CollectiveExchange, Exchange, SharedMemoryExchange
from tokenloom_server.models.transformer import Transformer
from tokenloom_server.ops.interface import Backend
from tokenloom_server.ops.native import NativeBackend
from tokenloom_server.ops.reference import TorchBackend
from tokenloom_server.runner import StepRunner
from tokenloom_server.sampler import Sampler
from tokenloom_server.service import ShardService
from tokenloom_server.weights import Weights


def main(launcher: Launcher) -> None:
    config = launcher.receive(ShardConfig)
    architecture = config.description.architecture
    backend = _make_backend(config)
    weights = Weights(config.description, config.files, backend)
    model = Transformer(architecture, weights, backend, _make_exchange(config, backend), config.limits)
    sampler = Sampler(config.tokenizer_json, architecture.vocab_size) if config.rank == 0 else None
    runner = StepRunner(model, backend, sampler)

    whole = config.description.parameter_count() * backend.dtype.itemsize
    logger.bind(weight_bytes=weights.bytes_held, model_bytes=whole).info(
        f"Holding {weights.bytes_held / 1e6:,.0f} MB of weights, {weights.bytes_held / whole:.0%} of the model's"
    )
    if config.shards > 1:
        _join_ranks(config)
    runner.warm_up()
    ctypes.CDLL(None).malloc_trim(0)  # Loading leaves hundreds of megabytes of freed heap behind.

    service = ShardService(runner, config.rank)
    launcher.send(ShardReady())
    raise FatalError(f"a step failed on shard {config.rank}: {one_line(service.wait_for_failure())}")


def _make_backend(config: ShardConfig) -> Backend:
    dtype = getattr(torch, config.dtype)
    if config.backend == "torch":
        torch.set_num_threads(config.threads)
        return TorchBackend(dtype)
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
    store = dist.FileStore("rendezvous", config.shards)  # type: ignore[attr-defined]
    # Ranks finish loading at different times. The launcher holds the deadline for that wait, not the collectives.
    store.set(f"loaded {config.rank}", "")
    store.wait([f"loaded {rank}" for rank in range(config.shards)], timedelta(days=1))
    timeout = timedelta(seconds=math.ceil(config.timeout))
    dist.init_process_group("gloo", store=store, rank=config.rank, world_size=config.shards, timeout=timeout)
