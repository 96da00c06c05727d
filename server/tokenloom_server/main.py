"""A shard process. The launcher starts it."""

import ctypes
import signal
import sys
from functools import partial
from pathlib import Path

import torch
from loguru import logger

from tokenloom_common.child import Launcher
from tokenloom_common.errors import FatalError, one_line
from tokenloom_server.backends import enter_device, make_backend, make_pool
from tokenloom_server.config import Fallback, ShardConfig, ShardReady
from tokenloom_server.exchange import CollectiveExchange, Exchange, SharedMemoryExchange
from tokenloom_server.group import join_ranks
from tokenloom_server.models.description import Description
from tokenloom_server.models.transformer import Transformer
from tokenloom_server.ops.interface import Backend
from tokenloom_server.runner import Runner, StepRunner, warm_up
from tokenloom_server.sampler import Sampler
from tokenloom_server.service import ShardService
from tokenloom_server.weights import Weights


def main(launcher: Launcher) -> None:
    # A service manager may signal every process, and open streams still need this one. The launcher ends it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _serve(launcher, launcher.receive(ShardConfig))
    except torch.OutOfMemoryError:
        raise MemoryError from None


def _serve(launcher: Launcher, config: ShardConfig) -> None:
    backend = make_backend(config)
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
        join_ranks(config)
    blocks = make_pool(config, backend)
    result = warm_up(runner, config.encoder_decoder, bool(config.draft))
    if isinstance(config.model, Fallback) and result and result.spans[0].error:
        raise FatalError(result.spans[0].error)
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)  # Loading leaves hundreds of megabytes of freed heap behind.

    overlap = bool(config.triton and config.triton.steps_in_flight > 1)
    service = ShardService(runner, config.rank, config.network, overlap, partial(enter_device, config))
    launcher.send(ShardReady(service.address, blocks))
    failure = service.wait_for_failure()
    # torch's allocator for the CPU raises a plain RuntimeError.
    if isinstance(failure, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(failure):
        raise MemoryError
    raise FatalError(f"a step failed on shard {config.rank}: {one_line(failure)}")


def _load(
    config: ShardConfig, description: Description, files: dict[str, Path], backend: Backend, exchange: Exchange
) -> Transformer:
    weights = Weights(description, files, backend)
    model = Transformer(
        description.architecture, weights, backend, exchange, config.limits, config.vocab_size, config.cpu_embedding
    )
    held, whole = weights.held.size, description.weight_bytes(backend.dtype.itemsize)
    role = "model" if description is config.model else "draft model"
    logger.bind(weight_bytes=held, model_bytes=whole).info(
        f"Holding {held / 1e6:,.0f} MB of weights, {held / whole:.0%} of the {role}'s"
    )
    return model


def _make_exchange(config: ShardConfig, backend: Backend) -> Exchange:
    if config.shards == 1:
        return Exchange(backend)
    if config.shared_memory_fd is None:
        return CollectiveExchange(backend, config.rank, config.shards)
    return SharedMemoryExchange(backend, config.rank, config.shards, config.shared_memory_fd, config.timeout)
