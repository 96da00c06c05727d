"""What a backend provides.

A model is recorded once, as a `Program` of operations on fixed buffers, and then run for each step on
as many of the buffers' first rows as the step has.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_common.decoding import Sampling
from tokenloom_model.parts import Activation
from tokenloom_server.backends.quantized import Quantized

Matrix: TypeAlias = Any  # A weight and its bias, in whatever form its backend prefers. It has `nbytes`.
Routing: TypeAlias = Any  # Which slots each of the current step's rows has, and with what weights.

BIAS_MARGIN = 16


class Span(NamedTuple):
    """Consecutive rows that belong to one sequence."""

    start: int
    length: int
    tables: Sequence[Sequence[int]]  # The sequence's blocks in each cache group.
    source_length: int = 0  # In an encoder, a span is its own source.
    adapter: int = 0  # 0 is none.
    state: int = 0  # The slot that its recurrent state comes from. At position 0 it starts from zeros.
    # In order: once the sequence has so many tokens, its state goes to that slot. The last is at the span's end.
    saves: Sequence[tuple[int, int]] = ()


@dataclass(frozen=True)
class Norm:
    weight: Tensor  # fp32, as is the bias.
    bias: Tensor | None
    epsilon: float
    centered: bool  # LayerNorm or RMSNorm.
    group: int | None = None  # Each run of so many values is normed by itself. None: the whole row.


@dataclass(frozen=True)
class Attention:
    """One layer's attention on one rank."""

    cache: Tensor  # `Backend.kv_size` columns of a `Backend.kv_cache`.
    rotary: Tensor | None  # [positions, cosines and then sines]
    heads: int
    head_dim: int
    group: int  # Query heads for each KV head, in the whole model.
    first_head: int  # This rank's first query head, counted from the start of its group.
    scale: float
    # A query sees this many keys, its own included, in each direction that it looks. Blocks behind it may be reused.
    window: int | None = None
    soft_cap: float | None = None
    slopes: tuple[float, ...] = ()  # ALiBi's, for each of this rank's heads.
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    table: int = 0  # Which of a span's block tables it goes by.
    causal: bool = True  # Whether a query sees its own sequence's past, or else its whole source.
    # [heads, a key's position less its query's, with 0 in the middle], in fp32. Each end has BIAS_MARGIN equal
    # entries, which also stand for every greater distance.
    distance_bias: Tensor | None = None
    sees_source: bool = False  # Whether a causal query also sees what lies ahead of it, up to its span's source length.
    rotary_by_row: bool = False  # Whether `rotary` has an entry for each of the step's rows, and not for each position.
    sinks: Tensor | None = None  # For each head, a score that joins its softmax and stands for no value.

    @property
    def kv_heads(self) -> int:
        return -(-(self.first_head + self.heads) // self.group)


@dataclass(frozen=True)
class Convolution:
    """Of each channel by itself, over its last few inputs. Every tensor is in fp32."""

    states: Tensor  # [slots, (taps - 1) * channels]
    weights: Tensor  # [taps, channels], oldest first.
    bias: Tensor | None  # [1, channels]
    activation: Activation | None


@dataclass(frozen=True)
class Recurrence:
    """One layer's recurrent heads on one rank. Every tensor is in fp32.

    For each token, step = clamp(softplus(control + step_bias)), and a head's state S fades by exp(-rate * step). Then
    - in Mamba-2, S += step * key value', and the output is S' query + skip * value.
    - in a DeltaNet, key and query are scaled to the lengths 1 and key_dim^-1/2, the strength is a second control's
      sigmoid, S += strength * key (value - S' key)', and the output is S' query.
    """

    states: Tensor  # [slots, heads * key_dim * value_dim]
    heads: int
    key_dim: int
    value_dim: int
    group: int  # Heads for each query and key, in the whole model.
    first_head: int  # This rank's first, counted from the start of its group.
    delta: bool
    rates: Tensor
    step_bias: Tensor
    skip: Tensor | None = None
    step_limits: tuple[float, float] = (0.0, math.inf)

    @property
    def key_heads(self) -> int:
        return -(-(self.first_head + self.heads) // self.group)


@dataclass(frozen=True)
class Router:
    """How `tokenloom_model.parts.Experts` are chosen. The tensors are in fp32, with a value for each expert."""

    count: int
    active: int
    normalize: bool
    sigmoid: bool = False
    groups: int = 1
    active_groups: int = 1
    choice_bias: Tensor | None = None
    gains: Tensor | None = None


class Draw(NamedTuple):
    """Sample from a row of logits."""

    sampling: Sampling
    noise_key: int
    history: NDArray[np.int32]  # The prompt and then the output. Without a penalty it may be empty.
    prompt_length: int
    banned: list[int]
    top_logprobs: int | None  # None: no logprobs are needed.
    mask: bytes = b""  # A bit for each token that is allowed, lowest first, padded to 16. Empty allows all.
    slot: int = 0  # Where in `Backend.latest` the token goes.
    carried: bool = False  # Whether the history goes on with the token that is there.
    adjusted_top: bool = False  # As in `Decoding`.


class Score(NamedTuple):
    """Read a known token's logprob from a row of logits."""

    target: int
    top_logprobs: int


# A token, its logprob, and the likeliest tokens with theirs.
Drawn: TypeAlias = tuple[int, float, list[tuple[int, float]]]


class Program(Protocol):
    def embed(self, table: Matrix, out: Tensor) -> None:
        """out = table[ids], where ~slot stands for the token in that slot of `Backend.latest`."""

    def add_positions(self, table: Matrix, out: Tensor) -> None:
        """out += table[positions]"""

    def select(self, x: Tensor, out: Tensor) -> None:
        """out = x[ids]"""

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None: ...

    def linear(
        self, x: Tensor, matrix: Matrix, out: Tensor, activation: Activation | None = None, add: bool = False
    ) -> None:
        """out = activation(x W' + b), or out += that. A gated matrix's first half, activated, scales its second."""

    def write_cache(self, keys_and_values: Tensor, attention: Attention) -> None:
        """Norm and rotate the keys, and store them with the values in their spans' blocks."""

    def attention(self, queries: Tensor, attention: Attention, out: Tensor) -> None:
        """Norm and rotate the queries, and attend to the cache, where another span may just have written."""

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None: ...

    def recur(self, x: Tensor, controls: Tensor, recurrence: Recurrence, out: Tensor) -> None:
        """`x` holds the queries, keys and values, and may be changed. `controls` holds the steps and any strengths."""

    def gate(self, x: Tensor, gate: Tensor, out: Tensor, activation: Activation | None = None) -> None:
        """out = x * activation(gate). The gate is in fp32, and may have one column for all."""

    def scale(self, x: Tensor, out: Tensor, factor: float = 1, add: bool = False) -> None:
        """out = x * factor, or out += that. Without `add`, it also turns fp32 into an operand."""

    def soft_cap(self, x: Tensor, cap: float) -> None:
        """x = cap * tanh(x / cap)"""

    def route(self, logits: Tensor, x: Tensor, router: Router, spread: Tensor) -> Routing:
        """Choose each row's experts, and copy its `x` to a slot for each: a row of `spread`."""

    def expert_linear(
        self, x: Tensor, matrices: list[Matrix], routing: Routing, out: Tensor, activation: Activation | None = None
    ) -> None:
        """`linear` on slots, each with its own expert's matrix."""

    def merge(self, x: Tensor, routing: Routing, out: Tensor, add: bool) -> None:
        """out = the weighted sum of each row's slots, or out += that."""

    def call(self, function: Callable[[int], object]) -> None:
        """Call back with the number of rows."""

    def run(self, ids: list[int], spans: Sequence[Span] = ()) -> None:
        """Run the recorded operations on one row for each id."""


def hadamard_run(head_dim: int) -> int:
    return math.gcd(head_dim, 64)


def enter_device(device: torch.device) -> None:
    """Each thread has a current device of its own, and kernels are launched on that."""
    if device.index is not None:
        torch.accelerator.set_device_index(device.index)


class Backend(Protocol):
    """A start is: record the programs, `finish_loading`, join the other ranks, `start`."""

    @property
    def latest(self) -> Tensor | None:
        """Each sequence's last drawn token, on the device, if a step can start before the host has seen that."""

    # Whether a weight from `quantize`, without input gains, can be a table of its values in `dtype`.
    looks_up_codes: bool
    device: torch.device  # Of the buffers, and of every tensor in a `Norm` or an `Attention`.
    logit_rows: int  # Logits are computed for this many rows at a time, which bounds their memory.
    dtype: torch.dtype  # Of the weights, and of a KV cache that is not in int8.
    operand_dtype: torch.dtype  # Of the activations that `linear` reads.

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor: ...

    def quantize(self, weight: Tensor, bits: int, input_gains: Tensor | None = None) -> Quantized:
        """Rounds the weight over its `input_gains`. Each output's codes depend on its own weights alone."""

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False, on_host: bool = False
    ) -> Matrix:
        """Copy a weight of [outputs, inputs], and its fp32 bias.

        A quantized one is a table only if the backend `looks_up_codes`, and one `on_host` serves only as a table.
        """

    def adapt(self, matrix: Matrix, adapter: int, down: Tensor, up: Tensor) -> None:
        """From now on `linear` takes W + up down for W, on the rows of spans that name this adapter."""

    def forget(self, matrix: Matrix, adapter: int) -> None:
        """Free the adapter's factors, if the matrix has any."""

    def kv_size(self, kv_heads: int, head_dim: int, int8: bool = False) -> int:
        """The values that one layer keeps in a block."""

    def kv_cache(self, blocks: int, size: int, int8: bool = False) -> Tensor:
        """A row of `size` values for each block.

        In int8, keys and queries first get a Hadamard transform, in runs of `hadamard_run` values. Each key and each
        value is then rounded with a scale of its own: its largest magnitude over 127, rounded up to bfloat16.
        """

    def program(self) -> Program: ...

    def side_program(self, rows: int) -> Program:
        """For one span of up to so many rows, which is no part of a step, and has a cache of its own from `zeros`."""

    def finish_loading(self) -> None:
        """Does what waited for all the programs, and gives back what only loading needed."""

    def start(self, blocks: int) -> int:
        """Returns how many blocks the caches have: so many, unless the device has room only for fewer."""

    def fence(self) -> Callable[[], object]:
        """Calling the result waits for all that has been run so far."""

    def sample(self, logits: Tensor, draws: list[Draw | Score]) -> Iterable[Drawn | None]:
        """One result for each row: None where a logit is not finite or every token is banned.

        Only reading them waits for the device, and `logits` may be overwritten before then.
        """
