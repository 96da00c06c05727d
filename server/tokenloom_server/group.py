"""Joins the ranks through torch.distributed."""

import math
import os
import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from tokenloom_server.config import RENDEZVOUS, Network, ShardConfig


def join_ranks(config: ShardConfig) -> None:
    interface = config.network.interface if config.network else "lo"
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    store = _network_store(config, config.network) if config.network else dist.FileStore(RENDEZVOUS, config.shards)  # type: ignore[attr-defined]
    # Ranks finish loading at different times. The launcher holds the deadline for that wait, not the collectives.
    store.set(f"loaded {config.rank}", "")
    store.wait([f"loaded {rank}" for rank in range(config.shards)], timedelta(days=1))
    timeout = timedelta(seconds=math.ceil(config.timeout))
    device = torch.device(config.device)
    dist.init_process_group(
        dist.get_default_backend_for_device(device),  # NCCL for CUDA, and gloo for the CPU.
        store=store,
        rank=config.rank,
        world_size=config.shards,
        timeout=timeout,
        device_id=None if device.type == "cpu" else device,
    )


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
