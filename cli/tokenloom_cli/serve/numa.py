"""Keeps each shard's threads on one NUMA node. Linux puts memory on the node that first writes it, so that follows."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import psutil
from loguru import logger

Cpus: TypeAlias = frozenset[int]


class Node(NamedTuple):
    number: int
    cpus: Cpus  # Those that this process may use.


def find_nodes(root: Path = Path("/"), allowed: Cpus | None = None, current: int | None = None) -> list[Node]:
    """The one that this process runs on is first. Linux chose it by its load, so a host's servers spread out."""
    allowed = allowed or frozenset(os.sched_getaffinity(0))
    current = psutil.Process().cpu_num() if current is None else current
    nodes = [
        Node(int(folder.name[4:]), allowed & {int(cpu.name[3:]) for cpu in folder.glob("cpu[0-9]*")})
        for folder in root.glob("sys/devices/system/node/node[0-9]*")
    ]
    return sorted((node for node in nodes if node.cpus), key=lambda node: (current not in node.cpus, node.number))


def default_shards(nodes: Sequence[Node], cores: int, most: int) -> int:
    """The fewest with which each shard's part of the cores fits on a node, or else on as few nodes as can be."""
    counts = range(1, min(len(nodes), most) + 1)
    widths = {count: len(found[0]) for count in counts if (found := _assign(nodes, count, max(1, cores // count)))}
    return min(widths, key=widths.__getitem__, default=1)


def place(nodes: Sequence[Node], ranks: range, threads: int) -> tuple[Cpus, ...]:
    """Nothing if there is no choice to make, or if some shard would then have fewer CPUs than threads."""
    if len(nodes) < 2:
        return ()
    if not (assigned := _assign(nodes, len(ranks), threads)):
        logger.info(f"The shards are not bound to NUMA nodes: the {len(nodes)} nodes cannot give each {threads} CPUs")
        return ()
    for rank, own in zip(ranks, assigned, strict=True):
        numbers = ", ".join(str(node.number) for node in sorted(own))
        advice = "; with more shards, each would read only its own node's memory" if len(own) > 1 else ""
        logger.info(f"Shard {rank} runs on NUMA node{'s' if len(own) > 1 else ''} {numbers}{advice}")
    return tuple(frozenset(cpu for node in own for cpu in node.cpus) for own in assigned)


def _assign(nodes: Sequence[Node], shards: int, threads: int) -> list[Sequence[Node]]:
    """Each shard's nodes. Shards go to different nodes while they can, since each has memory channels of its own."""
    # If it leaves nodes unused, a second server on the host may choose the same ones, and needs room there too.
    servers = 2 if shards < len(nodes) else 1
    free, assigned = {node: len(node.cpus) // servers for node in nodes}, list[Sequence[Node]]()
    while len(assigned) < shards and free[roomiest := max(free, key=free.__getitem__)] >= threads:
        free[roomiest] -= threads
        assigned.append([roomiest])
    if len(assigned) == shards:
        return assigned
    ordered, each = sorted(nodes), len(nodes) // shards  # Neighbouring numbers share a socket.
    assigned = [ordered[shard * each : (shard + 1) * each] for shard in range(shards)]
    return assigned if all(sum(len(node.cpus) for node in own) >= threads for own in assigned) else []
