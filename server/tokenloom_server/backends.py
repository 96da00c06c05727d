"""Makes the backend that the launcher chose, on this rank's device."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, cast

import torch

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.errors import FatalError
from tokenloom_server.config import ShardConfig
from tokenloom_server.ops.interface import Backend
from tokenloom_server.ops.native import NativeBackend
from tokenloom_server.ops.reference import TorchBackend

if TYPE_CHECKING:
    from tokenloom_server.gpu.backend import TritonBackend


def enter_device(config: ShardConfig) -> None:
    """Each thread has a current device of its own, and kernels are launched on that."""
    if (index := torch.device(config.device).index) is not None:
        torch.accelerator.set_device_index(index)


def make_backend(config: ShardConfig) -> Backend:
    dtype = getattr(torch, config.dtype)
    enter_device(config)
    if config.backend == "native":
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own.
        # The other ranks are idle while rank 0 samples, so it borrows their cores.
        borrowing = config.rank == 0 and config.shards > 1
        sampler_threads = config.threads * config.shards if borrowing else None
        return NativeBackend(config.kernel_path, dtype, config.threads, config.spin, sampler_threads)
    torch.set_num_threads(config.threads)
    if config.triton:
        return _make_triton(config, dtype, config.triton.adapters)
    if config.backend == "transformers" and config.device == "cpu":
        return NativeBackend("portable", dtype, threads=1, spin=False)  # It only samples.
    return TorchBackend(dtype, config.device)


def make_pool(config: ShardConfig, backend: Backend) -> int:
    """Once every model is recorded and the ranks have joined. Returns the number of KV blocks."""
    if not config.triton:
        return config.limits.max_batch_total_tokens // BLOCK_TOKENS
    triton = cast("TritonBackend", backend)
    triton.rehearse()
    least, most = (-(-tokens // BLOCK_TOKENS) for tokens in config.triton.pool_range)
    blocks = min(triton.affordable_blocks(config.triton.memory_fraction), most)
    if blocks < least:
        raise FatalError(
            f"too little memory: {config.device} has room for a KV pool of {blocks * BLOCK_TOKENS:,} tokens, and "
            f"{least * BLOCK_TOKENS:,} are needed; raise --cuda-memory-fraction, or lower --max-total-tokens or "
            "--max-batch-total-tokens"
        )
    triton.make_pool(blocks)
    triton.capture(config.triton.graph_rows)
    return blocks


def _make_triton(config: ShardConfig, dtype: torch.dtype, adapters: bool) -> Backend:
    place = torch.device(config.device)
    os.environ["TRITON_INTERPRET"] = "1" if place.type == "cpu" else "0"  # Triton reads it while it is imported.
    if not os.access(Path.home(), os.W_OK):  # The private folder still serves a restart of the shards.
        os.environ.setdefault("TRITON_HOME", str(Path.cwd()))
    from tokenloom_server.gpu.backend import TritonBackend
    from tokenloom_server.gpu.device import Cuda, Device

    rows = max(config.limits.step_rows(encoder) for encoder in {False, config.encoder_decoder})
    return TritonBackend(Device(place) if place.type == "cpu" else Cuda(place), dtype, config.limits, rows, adapters)
