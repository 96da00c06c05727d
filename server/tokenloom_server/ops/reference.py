"""The torch backend: short and plain, and the reference for the others. Its output is not exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_server.models.description import Activation
from tokenloom_server.ops.interface import Attention, Draw, Drawn, Norm, Score, Span
from tokenloom_server.ops.reference_sampler import sample_row

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool


@dataclass(frozen=True)
class _Batch:
    rows: int
    ids: list[int]
    spans: Sequence[Span]
    positions: list[int]


class TorchProgram:
    def __init__(self) -> None:
        self._operations: list[Callable[[_Batch], object]] = []

    def _assign(self, out: Tensor, compute: Callable[[_Batch], Tensor], add: bool = False) -> None:
        write = Tensor.add_ if add else Tensor.copy_
        self._operations.append(lambda batch: write(out[: batch.rows], compute(batch)))

    def embed(self, table: _Matrix, out: Tensor) -> None:
        self._assign(out, lambda batch: table.weight[batch.ids])

    def add_positions(self, table: _Matrix, out: Tensor) -> None:
        self._assign(out, lambda batch: table.weight[batch.positions], add=True)

    def select(self, x: Tensor, out: Tensor) -> None:
        self._assign(out, lambda batch: x[batch.ids])

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._assign(out, lambda batch: _normalize(x[: batch.rows], norm))

    def linear(
        self, x: Tensor, matrix: _Matrix, out: Tensor, activation: Activation | None = None, add: bool = False
    ) -> None:
        self._assign(out, lambda batch: _project(x[: batch.rows], matrix, _ACTIVATIONS[activation]), add)

    def attention(self, qkv: Tensor, attention: Attention, out: Tensor) -> None:
        self._assign(out, lambda batch: _attend(qkv[: batch.rows], attention, batch))

    def call(self, function: Callable[[int], None]) -> None:
        self._operations.append(lambda batch: function(batch.rows))

    def run(self, ids: list[int], spans: Sequence[Span] = ()) -> None:
        positions = [span.start + offset for span in spans for offset in range(span.length)]
        batch = _Batch(len(ids), ids, spans, positions)
        for operation in self._operations:
            operation(batch)


class TorchBackend:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = self.operand_dtype = dtype

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(rows, columns, dtype=dtype)

    def matrix(self, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> _Matrix:
        return _Matrix(weight.clone(memory_format=torch.contiguous_format), bias, gated)

    def kv_cache(self, blocks: int, kv_heads: int, head_dim: int) -> Tensor:
        return torch.empty(blocks, BLOCK_TOKENS, 2, kv_heads, head_dim, dtype=self.dtype)

    def program(self) -> TorchProgram:
        return TorchProgram()

    def sample(self, logits: Tensor, draws: list[Draw | Score]) -> list[Drawn | None]:
        return [sample_row(logits[row], draw) for row, draw in enumerate(draws)]


def _normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return functional.layer_norm(x, norm.weight.shape, norm.weight, norm.bias, norm.epsilon)
    return functional.rms_norm(x, list(norm.weight.shape), norm.weight, norm.epsilon)


def _project(x: Tensor, matrix: _Matrix, activate: Callable[[Tensor], Tensor]) -> Tensor:
    y = functional.linear(x, matrix.weight).float()
    if matrix.bias is not None:
        y += matrix.bias
    if matrix.gated:
        gate, up = y.chunk(2, dim=1)
        return activate(gate) * up
    return activate(y)


def _rotate(x: Tensor, angles: Tensor) -> Tensor:
    cosine, sine = angles[:, None].chunk(2, dim=-1)
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cosine - second * sine, second * cosine + first * sine], dim=-1)


def _attend(qkv: Tensor, attention: Attention, batch: _Batch) -> Tensor:
    cache = attention.cache.flatten(0, 1)  # [slots, 2, kv_heads, head_dim]
    kv_heads = cache.shape[2]
    heads = qkv.unflatten(1, (-1, attention.head_dim))  # type: ignore[no-untyped-call]
    queries, keys, values = heads.split([attention.heads, kv_heads, kv_heads], dim=1)  # [rows, heads, head_dim]
    if attention.rotary is not None:
        angles = attention.rotary[batch.positions]
        queries, keys = _rotate(queries, angles), _rotate(keys, angles)

    lengths = [span.length for span in batch.spans]
    slots = [_slots(span) for span in batch.spans]
    written = torch.cat([own[span.start :] for span, own in zip(batch.spans, slots, strict=True)])
    cache[written] = torch.stack([keys, values], dim=1).to(cache.dtype)

    kv_head_of = (torch.arange(attention.heads) + attention.first_head) // attention.group
    outputs = []
    for span, own, query in zip(batch.spans, slots, queries.split(lengths), strict=True):
        key, value = cache[own][:, :, kv_head_of].float().permute(1, 2, 0, 3)  # [heads, context, head_dim]
        visible = torch.ones(span.length, len(own), dtype=torch.bool).tril(span.start)
        mixed = functional.scaled_dot_product_attention(
            query.transpose(0, 1), key, value, visible, scale=attention.scale
        )
        outputs.append(mixed.transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _slots(span: Span) -> Tensor:
    """The cache slots of a sequence's positions, up to the span's end."""
    positions = torch.arange(span.start + span.length)
    return torch.tensor(span.blocks)[positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
