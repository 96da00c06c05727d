"""What the launcher and the fork server tell each other."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from tokenloom_common.config import Limits
from tokenloom_common.images import ImageSetup
from tokenloom_common.settings import Backend, Device, Settings
from tokenloom_model.description import Description

# Part of the fingerprint. Raise it with any change that alters a logit's or a sampled token's bits.
NUMERICS_VERSION = 3
# The same, for a change to the triton backend alone.
TRITON_NUMERICS_VERSION = 1

MOST_ADAPTERS = 1023  # On the triton backend, whose graphs keep the address of one table of them all.


@dataclass(frozen=True)
class Fallback:
    """A model that transformers runs itself."""

    folder: Path


@dataclass(frozen=True)
class ShardConfig:
    """For all of a host's ranks. In its settings, the device and the backend are chosen."""

    settings: Settings
    model: Description | Fallback
    vocab_size: int
    encoder_decoder: bool
    tokenizer_json: str = field(repr=False)
    dtype: str
    kernel_path: str
    threads: int
    spin: bool  # Whether every thread of every rank has a core to itself.
    limits: Limits
    pool_range: tuple[int, int] | None = None  # In tokens, if the backend is to size the KV pool itself.
    draft: Description | None = None
    kernel_cache: Path | None = None  # For Triton, where it cannot write to the home folder.
    tower: Description | None = None
    images: ImageSetup | None = None
    cpus: tuple[frozenset[int], ...] = ()  # For each of this host's ranks, if they are bound to NUMA nodes.

    @property
    def most_rows(self) -> int:
        """That any program runs on."""
        whole = self.encoder_decoder or (isinstance(self.model, Description) and self.model.architecture.reads_whole)
        tile = self.tower.architecture.context if self.tower else 0
        return max(self.limits.step_rows(False), self.limits.step_rows(whole), tile)

    @property
    def keeps_weights(self) -> bool:
        """Whether they are loaded before the ranks are forked. Otherwise each start reads the checkpoint again."""
        return self.settings.backend is Backend.native

    def bind(self, rank: int) -> None:
        """Keeps the calling thread, and those that it starts, on the rank's CPUs."""
        if self.cpus:
            with contextlib.suppress(OSError):  # The container may have lost them since the start.
                os.sched_setaffinity(0, self.cpus[rank - self.settings.own_ranks.start])

    def device(self, rank: int) -> str:
        """As torch names it."""
        kind = self.settings.device
        return kind.value if kind in (Device.cpu, Device.mps) else f"{kind}:{rank - self.settings.own_ranks.start}"


@dataclass(frozen=True)
class Network:
    """How a rank is reached when the shards are on several hosts."""

    address: str  # This host's.
    interface: str  # The one that has it.
    store_address: str  # The first host's.
    store_port: int


@dataclass(frozen=True)
class Start:
    network: Network | None


@dataclass(frozen=True)
class Stop:
    """Its answer is `Down`, unless that has already been sent."""


@dataclass(frozen=True)
class Loaded:
    """The answer to `ShardConfig`."""


@dataclass(frozen=True)
class Forked:
    """The first answer to `Start`. Until then the fork server is loading, and does not listen."""


@dataclass(frozen=True)
class RankReady:
    """From a rank to the fork server."""

    address: str
    blocks: int


@dataclass(frozen=True)
class Up:
    """Every rank has warmed up and opened its socket."""

    addresses: list[str]
    token: str = field(repr=False)  # What the router must show them.
    blocks: int  # That each has at least, in its KV pool.


@dataclass(frozen=True)
class Down:
    """Every rank has ended."""

    failure: str = ""  # The likeliest cause, unless `Stop` ended them.
    out_of_memory: bool = False
    killed: bool = False  # By SIGKILL, as when the system runs out of memory.
