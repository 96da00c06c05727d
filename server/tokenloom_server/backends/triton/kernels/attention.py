"""Paged attention. The cache is laid out as `tokenloom_server.backends.torch.kv_cache` says.

Keys are read in tiles, and tiles in stretches, both anchored at absolute positions. Each stretch is summed from zero,
and the stretches are joined in order. So one program may walk them all, or several may share them, with the same bits.
A tile that a query cannot see changes none of its bits, so it does not matter which other queries share its program.
"""

import triton
import triton.language as tl

from tokenloom_common import cache as kv
from tokenloom_server.backends.triton.kernels.overlap import follow
from tokenloom_server.backends.triton.kernels.rows import tanh

BLOCK_TOKENS = tl.constexpr(kv.BLOCK_TOKENS)
STRETCH = tl.constexpr(512)
# A tile is some of a span's queries for one KV head, which are counted token by token, head by head. Its entry is a row
# of int32. A tile that several programs share has an entry for each, and places in `parts` from PART on.
FIRST_QUERY, FIRST_ROW, LENGTH, START, TABLE, SOURCE_LENGTH, SHARER, SHARERS, PART, ENTRY = (
    tl.constexpr(at) for at in range(10)
)
_LOG2_E = tl.constexpr(1.4426950408889634)  # Peaks are in base 2.
_NAN = tl.constexpr(0x7FC0)  # In bfloat16.
_LOWEST = tl.constexpr(-1e30)  # The peak of no scores. Infinity less infinity would be NaN.


@triton.jit
def _row_sums(x: tl.tensor) -> tl.tensor:
    """By pairs. The order of `tl.sum` follows the layout in registers, which may differ from kernel to kernel."""
    for _level in tl.static_range(1, 16):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]), 2)
    return x


@triton.jit
def _spread(x: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """The Hadamard transform of each run. At each level, its pairs' sums come first, and then their differences."""
    COUNT: tl.constexpr = x.shape[0] * x.shape[1] // RUN
    for level in tl.static_range(6):
        if 1 << level < RUN:
            first, second = tl.split(tl.reshape(x, [COUNT, RUN // 2, 2]))
            x = tl.reshape(tl.permute(tl.join(first + second, first - second), [0, 2, 1]), x.shape)
    return x * RUN**-0.5


@triton.jit
def _prepared(
    heads: tl.tensor,
    present: tl.tensor,
    positions: tl.tensor,
    rotary: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    SPREAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Normed, rotated and spread: [len(heads), WIDTH], with zeros beyond HEAD_DIM."""
    dims = tl.arange(0, WIDTH)[None, :]
    inside = present[:, None] & (dims < HEAD_DIM)
    values = tl.load(heads[:, None] + dims, inside, 0.0)
    if norm_weight is not None:
        gain = tl.rsqrt(_row_sums(values * values) / HEAD_DIM + epsilon)
        values = tl.where(inside, values * gain * tl.load(norm_weight + dims, dims < HEAD_DIM), 0.0)
    if rotary is not None:
        HALF: tl.constexpr = ROTATED // 2
        turning, pair = present[:, None] & (dims < ROTATED), tl.where(dims < HALF, dims, dims - HALF)
        across = tl.where(dims < HALF, dims + HALF, pair)
        partners = tl.load(heads[:, None] + across, turning, 0.0)
        if norm_weight is not None:
            partners = partners * gain * tl.load(norm_weight + across, dims < ROTATED, 0.0)
        angles = rotary + positions[:, None] * ROTATED + pair
        cosine, sine = tl.load(angles, turning, 1.0), tl.load(angles + HALF, turning, 0.0)
        values = tl.where(turning, values * cosine + partners * tl.where(dims < HALF, -sine, sine), values)
    return _spread(values, SPREAD) if SPREAD > 1 else values


@triton.jit
def _head_block(
    cache: tl.tensor, block: tl.tensor, block_stride: tl.tensor, head: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    SCALE_BYTES: tl.constexpr = 2 if cache.dtype.element_ty == tl.int8 else 0
    return cache + block.to(tl.int64) * block_stride + head * (2 * BLOCK_TOKENS * (HEAD_DIM + SCALE_BYTES))


@triton.jit
def _scales(head_block: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tensor:
    """In an int8 cache. They are taken as integers, since the interpreter lacks bfloat16."""
    return (head_block + 2 * BLOCK_TOKENS * HEAD_DIM).to(tl.pointer_type(tl.uint16))


@triton.jit
def _widened(scales: tl.tensor) -> tl.tensor:
    return (scales.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _levels(x: tl.tensor, finite: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """And the bits of each row's scale."""
    x = tl.where(finite, x, 0.0)
    scales = (tl.maximum(tl.max(tl.abs(x), 1), 1e-30) / 127).to(tl.uint32, bitcast=True) + 0xFFFF >> 16
    return tl.floor(x / _widened(scales)[:, None] + 0.5).to(tl.int8), scales.to(tl.uint16)


@triton.jit
def _cache_rows(
    own: tl.tensor,
    angles: tl.tensor,
    slot: tl.tensor,
    head: tl.tensor,
    kv_heads: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    rotary: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    SPREAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`own` points to each row's keys and values. A row of padding has the slot -1."""
    own, dims = own + head * HEAD_DIM, tl.arange(0, WIDTH)[None, :]
    inside = (slot >= 0)[:, None] & (dims < HEAD_DIM)
    keys = _prepared(own, slot >= 0, angles, rotary, norm_weight, epsilon, HEAD_DIM, ROTATED, SPREAD, WIDTH)
    values = tl.load(own[:, None] + kv_heads * HEAD_DIM + dims, inside, 0.0)
    block, within = _head_block(cache, slot // BLOCK_TOKENS, block_stride, head, HEAD_DIM), slot % BLOCK_TOKENS
    targets = (block + within * HEAD_DIM)[:, None] + dims
    # An earlier query in the same tile multiplies this value by zero. If it is not finite, the key passes that on
    # instead, to just the queries that see it.
    if cache.dtype.element_ty == tl.int8:
        finite = (tl.abs(values) < float("inf")) & (tl.abs(keys) < float("inf"))
        key_levels, key_scales = _levels(keys, finite)
        value_levels, value_scales = _levels(values, finite)
        scales = _scales(block, HEAD_DIM) + within
        tl.store(scales, tl.where(tl.min(finite.to(tl.int32), 1) > 0, key_scales, _NAN), slot >= 0)
        tl.store(scales + BLOCK_TOKENS, value_scales, slot >= 0)
        tl.store(targets, key_levels, inside)
        tl.store(targets + BLOCK_TOKENS * HEAD_DIM, value_levels, inside)
    else:
        narrow = values.to(cache.dtype.element_ty)
        finite = tl.abs(narrow.to(tl.float32)) < float("inf")
        tl.store(targets, tl.where(finite, keys, float("nan")), inside)
        tl.store(targets + BLOCK_TOKENS * HEAD_DIM, tl.where(finite, narrow, 0.0), inside)


@triton.jit(do_not_specialize=["row_count"])
def write_cache(
    x: tl.tensor,
    x_stride: tl.tensor,
    row_count: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    rotary: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    SPREAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_ROW: tl.constexpr,
    ROWS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (tiles of rows, KV heads)."""
    if OVERLAP:
        follow()
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    slot, position = tl.load(slots + rows, rows < row_count, -1), tl.load(positions + rows, rows < row_count, 0)
    _cache_rows(
        x + rows.to(tl.int64) * x_stride, rows if BY_ROW else position, slot, tl.program_id(1), tl.num_programs(1),
        cache, block_stride, rotary, norm_weight, epsilon, HEAD_DIM, ROTATED, SPREAD, WIDTH,
    )  # fmt: skip


@triton.jit
def _joined(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    next_peak: tl.tensor,
    next_total: tl.tensor,
    next_sums: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    both = tl.maximum(peak, next_peak)
    old, new = tl.exp2(peak - both), tl.exp2(next_peak - both)
    return both, total * old + next_total * new, sums * old[:, None] + next_sums * new[:, None]


@triton.jit
def _located(
    first_query: tl.tensor,
    length: tl.tensor,
    kv_head: tl.tensor,
    heads: tl.tensor,
    first_head: tl.tensor,
    GROUP: tl.constexpr,
    COUNT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Of so many queries: each one's token in the span, its head, and whether there is such a query."""
    queries = first_query + tl.arange(0, COUNT)
    token, head = queries // GROUP, kv_head * GROUP + queries % GROUP - first_head
    return token, head, (token < length) & (head >= 0) & (head < heads)


@triton.jit
def _write(
    peak: tl.tensor,
    total: tl.tensor,
    sums: tl.tensor,
    sinks: tl.tensor,
    out_rows: tl.tensor,
    head: tl.tensor,
    present: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> None:
    dims = tl.arange(0, sums.shape[1])[None, :]
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head, present, 0.0) * _LOG2_E - peak)
    targets = (out_rows + head * HEAD_DIM)[:, None] + dims
    tl.store(targets, sums * (1 / total)[:, None], present[:, None] & (dims < HEAD_DIM))


@triton.jit
def _join(
    parts: tl.tensor, count: tl.tensor, present: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Other programs have just written these, so the loads pass the L1 cache by."""
    COUNT: tl.constexpr = present.shape[0]
    part, dims = parts + tl.arange(0, COUNT) * (WIDTH + 16), tl.arange(0, WIDTH)[None, :]
    peak, total = tl.full([COUNT], _LOWEST, tl.float32), tl.full([COUNT], 0, tl.float32)
    sums = tl.full([COUNT, WIDTH], 0, tl.float32)
    for _ in range(count):
        next_peak = tl.load(part + WIDTH, present, 0.0, cache_modifier=".cg")
        next_total = tl.load(part + WIDTH + 1, present, 1.0, cache_modifier=".cg")
        next_sums = tl.load(part[:, None] + dims, present[:, None], 0.0, cache_modifier=".cg")
        peak, total, sums = _joined(peak, total, sums, next_peak, next_total, next_sums)
        part += stride
    return peak, total, sums


@triton.jit(do_not_specialize=["heads", "kv_heads", "first_head", "window", "bias_columns"])
def attend(
    x: tl.tensor,
    x_stride: tl.tensor,
    entries: tl.tensor,
    tables: tl.tensor,
    cache: tl.tensor,
    block_stride: tl.tensor,
    rotary: tl.tensor,
    norm_weight: tl.tensor,
    epsilon: tl.tensor,
    new: tl.tensor,
    new_stride: tl.tensor,
    slots: tl.tensor,
    key_norm_weight: tl.tensor,
    key_epsilon: tl.tensor,
    heads: tl.tensor,
    kv_heads: tl.tensor,
    first_head: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    soft_cap: tl.tensor,
    slopes: tl.tensor,
    distance_bias: tl.tensor,
    bias_columns: tl.tensor,
    sinks: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CAUSAL: tl.constexpr,
    SEES_SOURCE: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTATED: tl.constexpr,
    SPREAD: tl.constexpr,
    WIDTH: tl.constexpr,
    BY_ROW: tl.constexpr,
    KEYS: tl.constexpr,
    QUERIES: tl.constexpr,
    SHARED_QUERIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """There is a program for each entry and KV head.

    With `new` keys and values, every span has one row, which no other span sees. Each of its programs caches it first.
    Sharers leave each stretch in `parts`, and count themselves in `arrivals`. The last to arrive joins the stretches.
    `parts` is [places, KV heads, SHARED_QUERIES, WIDTH sums, and then a peak and a total among 16 more].
    """
    INT8: tl.constexpr = cache.dtype.element_ty == tl.int8
    OPERAND: tl.constexpr = out.dtype.element_ty if INT8 else cache.dtype.element_ty
    if OVERLAP:
        follow()
    entry, kv_head = entries + tl.program_id(0) // kv_heads * ENTRY, tl.program_id(0) % kv_heads
    first_query, length, start = tl.load(entry + FIRST_QUERY), tl.load(entry + LENGTH), tl.load(entry + START)
    table, source_length = tables + tl.load(entry + TABLE), tl.load(entry + SOURCE_LENGTH)
    first_row, sharer, sharers = tl.load(entry + FIRST_ROW), tl.load(entry + SHARER), tl.load(entry + SHARERS)
    if length == 0:
        return
    earliest = start + first_query // GROUP
    latest = start + tl.minimum(length - 1, (first_query + QUERIES - 1) // GROUP)
    # Some query sees each key from `begin` to `end`, and none sees a key before `open_end` as too far ahead.
    begin, end, open_end = tl.maximum(0, earliest - window + 1), latest + 1, earliest + 1
    if not CAUSAL:
        end, open_end = tl.minimum(source_length, latest + window), tl.minimum(source_length, earliest + window)
    elif SEES_SOURCE:
        end = tl.maximum(end, source_length)
    stretches = (end + STRETCH - 1) // STRETCH - begin // STRETCH
    each = (stretches + sharers - 1) // sharers * STRETCH
    first_key = begin // STRETCH * STRETCH + sharer * each
    end_key = tl.minimum(end, first_key + each)

    if new is not None:
        row = first_row + tl.arange(0, 1)
        _cache_rows(
            new + row.to(tl.int64) * new_stride, row if BY_ROW else start + tl.arange(0, 1), tl.load(slots + row),
            kv_head, kv_heads, cache, block_stride, rotary, key_norm_weight, key_epsilon,
            HEAD_DIM, ROTATED, SPREAD, WIDTH,
        )  # fmt: skip
    # By way of `out`, the queries reach the tensor cores from shared memory, and take up no registers.
    dims = tl.arange(0, WIDTH)[None, :]
    for half in range(first_query, tl.minimum(first_query + QUERIES, length * GROUP), QUERIES // 2):
        tokens, own_heads, live = _located(half, length, kv_head, heads, first_head, GROUP, QUERIES // 2)
        rows = (first_row + tokens).to(tl.int64)
        own, angles = x + rows * x_stride + own_heads * HEAD_DIM, rows if BY_ROW else start + tokens
        prepared = _prepared(own, live, angles, rotary, norm_weight, epsilon, HEAD_DIM, ROTATED, SPREAD, WIDTH)
        targets = (out + rows * out_stride + own_heads * HEAD_DIM)[:, None] + dims
        tl.store(targets, prepared.to(OPERAND), live[:, None] & (dims < HEAD_DIM))
    tl.debug_barrier()
    token, head, present = _located(first_query, length, kv_head, heads, first_head, GROUP, QUERIES)
    position, out_rows = start + token, out + (first_row + token).to(tl.int64) * out_stride
    query = tl.load((out_rows + head * HEAD_DIM)[:, None] + dims, present[:, None] & (dims < HEAD_DIM), 0.0)
    query = query.to(OPERAND)
    place, part_size = tl.load(entry + PART) * kv_heads + kv_head, SHARED_QUERIES * (WIDTH + 16)
    PLAIN: tl.constexpr = soft_cap is None and slopes is None and distance_bias is None
    factor = scale * _LOG2_E if PLAIN else tl.full([], _LOG2_E, tl.float32)

    all_peak, all_total = tl.full([QUERIES], _LOWEST, tl.float32), tl.full([QUERIES], 0, tl.float32)
    all_sums = tl.full([QUERIES, WIDTH], 0, tl.float32)
    for stretch_start in tl.range(first_key, end_key, STRETCH, disable_licm=True):
        peak, total = tl.full([QUERIES], _LOWEST, tl.float32), tl.full([QUERIES], 0, tl.float32)
        sums = tl.full([QUERIES, WIDTH], 0, tl.float32)
        stretch_end = tl.minimum(end, stretch_start + STRETCH)
        for at in range(tl.maximum(stretch_start, begin // KEYS * KEYS), stretch_end, KEYS):
            keys = at + tl.arange(0, KEYS)
            written = (keys >= begin) & (keys < end)  # Any other slot may hold anything.
            blocks = at // BLOCK_TOKENS + tl.arange(0, KEYS) // BLOCK_TOKENS
            block = tl.load(table + tl.minimum(blocks, (end - 1) // BLOCK_TOKENS))
            within = tl.arange(0, KEYS) % BLOCK_TOKENS
            head_block = _head_block(cache, block, block_stride, kv_head, HEAD_DIM)
            cached = (head_block + within * HEAD_DIM)[:, None] + dims
            scores = tl.dot(query, tl.trans(tl.load(cached, dims < HEAD_DIM, 0).to(OPERAND)), input_precision="tf32x3")
            if INT8:
                scores *= _widened(tl.load(_scales(head_block, HEAD_DIM) + within))[None, :]
            distance = position[:, None] - keys[None, :]
            if not PLAIN:
                scores *= scale
            if soft_cap is not None:
                scores = tanh(scores / soft_cap) * soft_cap
            if slopes is not None:
                scores -= tl.load(slopes + head, present, 0.0)[:, None] * distance
            if distance_bias is not None:
                column = tl.minimum(tl.maximum(bias_columns // 2 - distance, 0), bias_columns - 1)
                scores += tl.load(distance_bias + head[:, None] * bias_columns + column, present[:, None], 0.0)
            if (at + KEYS > open_end) | (latest - at >= window):
                if not CAUSAL:
                    seen = (keys[None, :] < source_length) & (distance > -window)
                elif SEES_SOURCE:
                    seen = (distance >= 0) | (keys[None, :] < source_length)
                else:
                    seen = distance >= 0
                scores = tl.where(seen & (distance < window), scores, -float("inf"))
            higher = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, fading = tl.exp2(tl.fma(scores, factor, -higher[:, None])), tl.exp2(peak - higher)
            values = tl.load(cached + BLOCK_TOKENS * HEAD_DIM, written[:, None] & (dims < HEAD_DIM), 0)
            if INT8:
                value_scales = tl.load(_scales(head_block, HEAD_DIM) + BLOCK_TOKENS + within, written, 0)
                values = (values.to(tl.float32) * _widened(value_scales)[:, None]).to(OPERAND)
            sums = tl.dot(weights.to(OPERAND), values, sums * fading[:, None], input_precision="tf32x3")
            peak, total = higher, total * fading + tl.sum(weights, 1)
        all_peak, all_total, all_sums = _joined(all_peak, all_total, all_sums, peak, total, sums)
        if parts is not None and sharers > 1:
            part = parts + (place + (stretch_start // STRETCH - begin // STRETCH) * kv_heads) * part_size
            part += tl.arange(0, QUERIES) * (WIDTH + 16)
            kept = tl.arange(0, QUERIES) < SHARED_QUERIES
            tl.store(part[:, None] + dims, all_sums, kept[:, None])
            tl.store(part + WIDTH, all_peak, kept)
            tl.store(part + WIDTH + 1, all_total, kept)
            all_peak, all_total = tl.full([QUERIES], _LOWEST, tl.float32), tl.full([QUERIES], 0, tl.float32)
            all_sums = tl.full([QUERIES, WIDTH], 0, tl.float32)
    # Loaded again, so that all that follows from them holds no registers during the loop.
    first_query, first_row, length = tl.load(entry + FIRST_QUERY), tl.load(entry + FIRST_ROW), tl.load(entry + LENGTH)
    if sharers == 1:
        token, head, present = _located(first_query, length, kv_head, heads, first_head, GROUP, QUERIES)
        out_rows = out + (first_row + token).to(tl.int64) * out_stride
        _write(all_peak, all_total, all_sums, sinks, out_rows, head, present, HEAD_DIM)
    elif parts is not None:
        tl.debug_barrier()
        if tl.atomic_add(arrivals + place, 1, sem="acq_rel") == sharers - 1:
            tl.store(arrivals + place, 0)
            its_token, its_head, shared = _located(
                first_query, length, kv_head, heads, first_head, GROUP, SHARED_QUERIES
            )
            peaks, totals, joined = _join(parts + place * part_size, stretches, shared, kv_heads * part_size, WIDTH)
            its_rows = out + (first_row + its_token).to(tl.int64) * out_stride
            _write(peaks, totals, joined, sinks, its_rows, its_head, shared, HEAD_DIM)
