"""What the launcher tells a shard, and what the shard answers."""

from dataclasses import dataclass
from pathlib import Path

from tokenloom_common.config import Limits
from tokenloom_server.models.description import Description

# Part of the fingerprint. Raise it with any change that alters a logit's or a sampled token's bits.
NUMERICS_VERSION = 1

# Logits are computed for this many rows at a time, which bounds their memory.
LOGIT_ROWS = 64


@dataclass(frozen=True)
class ShardConfig:
    rank: int
    shards: int
    description: Description
    files: dict[str, Path]  # By tensor name.
    tokenizer_json: str
    dtype: str
    backend: str
    kernel_path: str
    threads: int
    spin: bool  # Whether every thread of every rank has a core to itself.
    shared_memory_fd: int | None
    timeout: float  # For each collective.
    limits: Limits


@dataclass(frozen=True)
class ShardReady:
    """The shard has loaded its weights, warmed up and opened its socket."""
