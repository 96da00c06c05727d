"""Kernels in which each row stands alone."""

import triton
import triton.language as tl

from tokenloom_server.backends.triton.kernels.overlap import follow


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return 1 - 2 / (tl.exp(2 * x) + 1)


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = x / (1 + tl.exp(-x))
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > 7, 7.0, x)
        x = x / (1 + tl.exp(-1.702 * x))
    return x


@triton.jit
def take(
    table: tl.tensor,
    table_stride: tl.tensor,
    ids: tl.tensor,
    latest: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = table[ids]. With `latest`, an id of ~slot stands for the token in that slot."""
    if OVERLAP:
        follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    id = tl.load(ids + row)
    if latest is not None:
        id = tl.where(id < 0, tl.load(latest + tl.maximum(-1 - id, 0)), id)
    values = tl.load(table + id.to(tl.int64) * table_stride + columns, columns < width).to(tl.float32)
    if ADD:
        values += tl.load(out + row * out_stride + columns, columns < width)
    tl.store(out + row * out_stride + columns, values, columns < width)


@triton.jit
def scale(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    factor: tl.tensor,
    CAP: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """out = x * factor, or else x softly capped at the factor."""
    if OVERLAP:
        follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < width)
    if CAP:
        values = tanh(values / factor)
    values *= factor
    if ADD:
        values += tl.load(out + row * out_stride + columns, columns < width)
    tl.store(out + row * out_stride + columns, values, columns < width)


@triton.jit
def gate(
    x: tl.tensor,
    x_stride: tl.tensor,
    gates: tl.tensor,
    gates_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ONE_GATE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + row * x_stride + columns, columns < width).to(tl.float32)
    by = tl.load(gates + row * gates_stride + (columns * 0 if ONE_GATE else columns), columns < width, 0.0)
    tl.store(out + row * out_stride + columns, values * activate(by, ACTIVATION), columns < width)


@triton.jit
def norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    CENTERED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (rows, groups). Every rank norms whole groups, so its kernel's sums have the same order."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, BLOCK)
    inside = tl.arange(0, BLOCK) < WIDTH
    gains = tl.load(weight + columns, inside)
    if OVERLAP:
        follow()
    values = tl.load(x + row * x_stride + columns, inside, 0.0)
    if CENTERED:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * gains
    if bias is not None:
        values += tl.load(bias + columns, inside)
    tl.store(out + row * out_stride + columns, values, inside)
