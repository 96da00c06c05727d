"""What the launcher tells a shard, and what the shard answers."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

from tokenloom_common.config import Limits
from tokenloom_server.models.description import Description

# Part of the fingerprint. Raise it with any change that alters a logit's or a sampled token's bits.
NUMERICS_VERSION = 1

# On a CPU, logits are computed for this many rows at a time, which bounds their memory.
LOGIT_ROWS = 64

MOST_RANK = 512  # Of a LoRA adapter.
MOST_ADAPTERS = 1023  # On the triton backend, whose graphs keep the address of one table of them all.

# Where the ranks of a single host meet, in the private folder.
RENDEZVOUS = "rendezvous"

# The two files in a prepared adapter's folder.
ADAPTER_TENSORS = "model.safetensors"
ADAPTER_PLAN = "plan.json"


@dataclass(frozen=True)
class Factors:
    """The names of LoRA's two tensors for one weight, which gains scale * up * down."""

    down: str
    up: str
    scale: float


@dataclass(frozen=True)
class AdapterPlan:
    """What an adapter's tensors mean, checked against the model."""

    factors: dict[str, Factors] = field(default_factory=dict)  # By the name of the model's stored weight.
    embeddings: str | None = None  # The tensor whose first rows are the virtual tokens.
    virtual_tokens: int = 0

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        fields = json.loads(text)
        return cls(**fields | {"factors": {name: Factors(**one) for name, one in fields["factors"].items()}})


@dataclass(frozen=True)
class Fallback:
    """A model that transformers runs itself."""

    folder: Path
    trust_remote_code: bool


@dataclass(frozen=True)
class DraftModel:
    description: Description
    files: dict[str, Path]  # By tensor name.


@dataclass(frozen=True)
class Network:
    """How a rank is reached when the shards are on several hosts."""

    address: str  # This host's.
    interface: str  # The one that has it.
    store_address: str  # The first host's.
    store_port: int
    far: bool  # Whether the router is on another host.
    token: str = field(repr=False)  # What the router shows.


@dataclass(frozen=True)
class TritonSetup:
    graph_rows: tuple[int, ...]  # The sizes of step that get a graph.
    steps_in_flight: int
    adapters: bool  # Whether any can be loaded.
    # The KV pool takes what is left of this share of the device's memory, within these numbers of tokens.
    memory_fraction: float
    pool_range: tuple[int, int]


@dataclass(frozen=True)
class ShardConfig:
    rank: int
    shards: int
    model: Description | Fallback
    files: dict[str, Path]  # By tensor name.
    vocab_size: int
    encoder_decoder: bool
    tokenizer_json: str
    dtype: str
    backend: str
    kernel_path: str
    threads: int
    spin: bool  # Whether every thread of every rank has a core to itself.
    timeout: float  # For each collective.
    limits: Limits
    device: str = "cpu"  # As torch names it.
    cpu_embedding: bool = False
    triton: TritonSetup | None = None
    draft: DraftModel | None = None
    shared_memory_fd: int | None = None
    network: Network | None = None


@dataclass(frozen=True)
class ShardReady:
    """The shard has loaded its weights, warmed up and opened its socket."""

    address: str
    blocks: int  # In its KV pool.
