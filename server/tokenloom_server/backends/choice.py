"""Makes the backend that the launcher chose, on a rank's device."""

import os

import torch

from tokenloom_common import settings
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.interface import Backend, enter_device
from tokenloom_server.backends.torch.backend import TorchBackend
from tokenloom_server.config import ShardConfig


def make_backend(config: ShardConfig, rank: int, cache_groups: int) -> Backend:
    dtype, device, chosen = getattr(torch, config.dtype), torch.device(config.device(rank)), config.settings.backend
    enter_device(device)
    if chosen is settings.Backend.native:
        torch.set_num_threads(1)  # Its idle threads would spin against the kernels' own, and not survive a fork.
        # The other ranks are idle while rank 0 samples, so it borrows their cores, unless it is bound to its own.
        shards = config.settings.shards
        sampler_threads = config.threads * shards if rank == 0 and shards > 1 and not config.cpus else None
        return NativeBackend(config.kernel_path, dtype, config.threads, config.spin, sampler_threads)
    torch.set_num_threads(config.threads)
    if chosen is settings.Backend.triton:
        return _make_triton(config, device, dtype, cache_groups)
    if chosen is settings.Backend.transformers and device.type == "cpu":
        return NativeBackend("portable", dtype, threads=1, spin=False)  # It only samples.
    return TorchBackend(dtype, device)


def _make_triton(config: ShardConfig, place: torch.device, dtype: torch.dtype, cache_groups: int) -> Backend:
    os.environ["TRITON_INTERPRET"] = "1" if place.type == "cpu" else "0"  # Triton reads it while it is imported.
    if config.kernel_cache:
        os.environ.setdefault("TRITON_HOME", str(config.kernel_cache))
    from tokenloom_server.backends.triton.backend import TritonBackend
    from tokenloom_server.backends.triton.device import Cuda, Device

    given = config.settings
    return TritonBackend(
        Device(place) if place.type == "cpu" else Cuda(place),
        dtype,
        config.limits,
        rows=config.most_rows,
        # Another host cannot tell from its own flags whether the first will load adapters.
        adapters=bool(given.lora_adapters or given.runtime_adapters or given.num_hosts > 1),
        cache_groups=cache_groups,
        memory_fraction=given.cuda_memory_fraction,
        graph_rows=given.cuda_graphs,
    )
