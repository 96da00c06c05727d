"""Routing rows to experts and back, on the device alone. Slots are sorted by expert, and then by row."""

import triton
import triton.language as tl

from tokenloom_server.backends.triton.kernels.overlap import follow
from tokenloom_server.backends.triton.kernels.product import RUN

_LOWEST = tl.constexpr(-1e30)  # NaN ranks as this.


@triton.jit
def _ranks(scores: tl.tensor, eligible: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Of the COUNT best, from 0; among equals, the first. The rest have COUNT."""
    places, ranks = tl.arange(0, BLOCK), tl.full([BLOCK], COUNT, tl.int32)
    left = tl.where(eligible, tl.where(scores > _LOWEST, scores, _LOWEST), -float("inf"))
    for rank in range(COUNT):
        best = places == tl.min(tl.where(left == tl.max(left), places, BLOCK))
        left, ranks = tl.where(best, -float("inf"), left), tl.where(best, rank, ranks)
    return ranks


@triton.jit
def choose(
    logits: tl.tensor,
    logits_stride: tl.tensor,
    choice_bias: tl.tensor,
    gains: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    ACTIVE: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SIGMOID: tl.constexpr,
    GROUPS: tl.constexpr,
    ACTIVE_GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A row that is not finite still gets real experts, with weights of NaN."""
    if OVERLAP:
        follow()
    row, experts = tl.program_id(0), tl.arange(0, BLOCK)
    eligible = experts < COUNT
    values = tl.load(logits + row * logits_stride + experts, eligible, -float("inf"))
    if SIGMOID:
        shares = 1 / (1 + tl.exp(-values))
    else:
        shares = tl.exp(values - tl.max(values))
        shares /= tl.sum(shares)
    scores = shares
    if choice_bias is not None:
        scores += tl.load(choice_bias + experts, eligible, 0.0)
    if ACTIVE_GROUPS < GROUPS:
        groups, totals = experts // (COUNT // GROUPS), tl.full([BLOCK], 0, tl.float32)
        for group in range(GROUPS):
            best_two = _ranks(scores, groups == group, 2, BLOCK) < 2
            totals = tl.where(experts == group, tl.sum(tl.where(best_two, scores, 0.0)), totals)
        group_ranks = _ranks(totals, experts < GROUPS, ACTIVE_GROUPS, BLOCK)
        for group in range(GROUPS):
            eligible &= (groups != group) | (tl.max(tl.where(experts == group, group_ranks, 0)) < ACTIVE_GROUPS)
    ranks = _ranks(scores, eligible, ACTIVE, BLOCK)
    if NORMALIZE:
        shares /= tl.sum(tl.where(ranks < ACTIVE, shares, 0.0)) + 1e-20
    if gains is not None:
        shares *= tl.load(gains + experts, ranks < ACTIVE, 0.0)
    tl.store(chosen + row * ACTIVE + ranks, experts, ranks < ACTIVE)
    tl.store(weights + row * ACTIVE + ranks, shares, ranks < ACTIVE)


@triton.jit(do_not_specialize=["choices", "run_rows"])
def sort(
    chosen: tl.tensor,
    choices: tl.tensor,
    run_rows: tl.tensor,
    slots: tl.tensor,
    sources: tl.tensor,
    runs: tl.tensor,
    ACTIVE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """One program for each expert finds its choices' `slots`, each slot's row in `sources`, and its `runs` of rows.

    The experts together fill `choices // run_rows` runs and one more each, some of them empty.
    """
    if OVERLAP:
        follow()
    expert, first = tl.program_id(0), 0
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        first += tl.sum((tl.load(chosen + at, at < choices, expert) < expert).to(tl.int32))
    end = first
    for start in range(0, choices, BLOCK):
        at = start + tl.arange(0, BLOCK)
        own = tl.load(chosen + at, at < choices, -1) == expert
        slot = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(slots + at, slot, own)
        tl.store(sources + slot, at // ACTIVE, own)
        end += tl.sum(own.to(tl.int32))
    for index in range(end // run_rows - first // run_rows + 1):
        run = runs + (first // run_rows + expert + index) * RUN
        tl.store(run, first + index * run_rows)
        tl.store(run + 1, tl.minimum(end, first + (index + 1) * run_rows))
        tl.store(run + 2, expert)


@triton.jit
def merge(
    x: tl.tensor,
    x_stride: tl.tensor,
    slots: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    ACTIVE: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    if OVERLAP:
        follow()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.load(out + row * out_stride + columns, columns < width) if ADD else tl.full([BLOCK], 0, tl.float32)
    for rank in tl.static_range(ACTIVE):
        slot = tl.load(slots + row * ACTIVE + rank).to(tl.int64)
        sums += tl.load(x + slot * x_stride + columns, columns < width) * tl.load(weights + row * ACTIVE + rank)
    tl.store(out + row * out_stride + columns, sums, columns < width)
