"""The layers that keep a state for each sequence. A program takes a part of a state through a span, token by token."""

import triton
import triton.language as tl

from tokenloom_server.backends.triton.kernels.overlap import follow
from tokenloom_server.backends.triton.kernels.rows import activate

# A span is a row of int32. One that starts a sequence has the slot -1, and padding has no rows.
FIRST_ROW, END_ROW, SLOT, SPAN = (tl.constexpr(at) for at in range(4))


@triton.jit
def _span(spans: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    span = spans + tl.program_id(0) * SPAN
    return tl.load(span + FIRST_ROW), tl.load(span + END_ROW), tl.load(span + SLOT).to(tl.int64)


@triton.jit(do_not_specialize=["channels"])
def convolve(
    x: tl.tensor,
    x_stride: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    states: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    channels: tl.tensor,
    TAPS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PAST: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (spans, blocks of channels). `saves` has the slot that each row's state goes to, or -1."""
    if OVERLAP:
        follow()
    first_row, end_row, slot = _span(spans)
    columns, taps = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, PAST)[:, None]
    inside = columns < channels
    places, kept = taps * channels + columns[None, :], (taps < TAPS - 1) & inside[None, :]
    history = tl.load(states + slot * (TAPS - 1) * channels + places, kept & (slot >= 0), 0.0)
    for row in range(first_row, end_row):
        at = row + tl.zeros([], tl.int64)
        newest = tl.load(x + at * x_stride + columns, inside, 0.0)
        sums = tl.full([BLOCK], 0, tl.float32) if bias is None else tl.load(bias + columns, inside, 0.0)
        shifted = tl.where(taps == TAPS - 2, newest[None, :], 0.0)
        for tap in tl.static_range(TAPS - 1):
            earlier = tl.sum(tl.where(taps == tap, history, 0.0), 0)
            sums += earlier * tl.load(weights + tap * channels + columns, inside, 0.0)
            shifted = tl.where(taps == tap - 1, earlier[None, :], shifted)
        sums += newest * tl.load(weights + (TAPS - 1) * channels + columns, inside, 0.0)
        tl.store(out + at * out_stride + columns, activate(sums, ACTIVATION), inside)
        history, save = shifted, tl.load(saves + row).to(tl.int64)
        tl.store(states + save * (TAPS - 1) * channels + places, history, kept & (save >= 0))


@triton.jit(do_not_specialize=["heads", "first_head", "key_heads"])
def recur(
    x: tl.tensor,
    x_stride: tl.tensor,
    controls: tl.tensor,
    controls_stride: tl.tensor,
    spans: tl.tensor,
    saves: tl.tensor,
    states: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    key_heads: tl.tensor,
    rates: tl.tensor,
    step_bias: tl.tensor,
    skip: tl.tensor,
    least_step: tl.tensor,
    most_step: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    DELTA: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (spans, heads, blocks of a state's columns). The block stays in registers."""
    if OVERLAP:
        follow()
    first_row, end_row, slot = _span(spans)
    head, dims, columns = tl.program_id(1), tl.arange(0, KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    has_dim, has_column = dims < KEY_DIM, columns < VALUE_DIM
    places = (head * KEY_DIM + dims[:, None]) * VALUE_DIM + columns[None, :]
    inside, size = has_dim[:, None] & has_column[None, :], heads * KEY_DIM * VALUE_DIM
    state = tl.load(states + slot * size + places, inside & (slot >= 0), 0.0)
    queries, own = (first_head + head) // GROUP * KEY_DIM + dims, head * VALUE_DIM + columns
    for row in range(first_row, end_row):
        at = row + tl.zeros([], tl.int64)
        query = tl.load(x + at * x_stride + queries, has_dim, 0.0)
        key = tl.load(x + at * x_stride + key_heads * KEY_DIM + queries, has_dim, 0.0)
        value = tl.load(x + at * x_stride + 2 * key_heads * KEY_DIM + own, has_column, 0.0)
        control = tl.load(controls + at * controls_stride + head) + tl.load(step_bias + head)
        small = tl.exp(-tl.abs(control))  # Below 0.01, adding 1 would lose too many of its bits.
        step = tl.maximum(control, 0.0) + tl.where(
            small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
        )
        step = tl.where(step < least_step, least_step, tl.where(step > most_step, most_step, step))
        state *= tl.exp(-tl.load(rates + head) * step)
        if DELTA:
            query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_DIM)
            key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
            strength = activate(tl.load(controls + at * controls_stride + heads + head), "sigmoid")
            change = (value - tl.sum(state * key[:, None], 0)) * strength
        else:
            change = value * step
        state += key[:, None] * change[None, :]
        read = tl.sum(state * query[:, None], 0)
        if skip is not None:
            read += tl.load(skip + head) * value
        tl.store(out + at * out_stride + own, read, has_column)
        save = tl.load(saves + row).to(tl.int64)
        if save >= 0:
            tl.store(states + save * size + places, state, inside)
