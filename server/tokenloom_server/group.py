"""Joins the ranks through torch.distributed."""

import math
import os
import socket
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from tokenloom_server.config import Network, ShardConfig


def join_ranks(config: ShardConfig, rank: int, meeting: Network | Path) -> None:
    """The ranks of a single host meet in a file."""
    shards = config.settings.shards
    interface = meeting.interface if isinstance(meeting, Network) else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store = _network_store(rank, meeting) if isinstance(meeting, Network) else dist.FileStore(str(meeting), shards)  # type: ignore[attr-defined]
    # Ranks finish loading at different times. The launcher holds the deadline for that wait, not the collectives.
    store.set(f"loaded {rank}", "")
    store.wait([f"loaded {other}" for other in range(shards)], timedelta(days=1))
    timeout = timedelta(seconds=math.ceil(config.settings.step_timeout))
    device = torch.device(config.device(rank))
    dist.init_process_group(
        dist.get_default_backend_for_device(device),  # NCCL for CUDA, and gloo for the CPU.
        store=store,
        rank=rank,
        world_size=shards,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )


def _network_store(rank: int, network: Network) -> "dist.Store":  # type: ignore[name-defined]
    listener = None
    if rank == 0:  # Left to itself, the store would listen on every interface.
        family = socket.AF_INET6 if ":" in network.address else socket.AF_INET
        listener = socket.socket(family)
        listener.bind((network.address, network.store_port))
    return dist.TCPStore(  # type: ignore[attr-defined]
        network.store_address,
        network.store_port,
        is_master=rank == 0,
        timeout=timedelta(days=1),
        master_listen_fd=listener.detach() if listener else None,
    )
