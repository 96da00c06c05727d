"""Matrix products.

One program sums each output, in fp32, from the first input to the last: the depth is never split. A tile is computed as
weights times rows, or if it is FLIPPED as rows times weights.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from tokenloom_model.checkpoints import codes as formats
from tokenloom_server.backends.triton.kernels.overlap import follow, prefetch
from tokenloom_server.backends.triton.kernels.rows import activate

GROUP = tl.constexpr(formats.GROUP)
FLOAT8_SHRINKAGE = tl.constexpr(256)  # The two formats' exponents differ in their bias by 8.
# A matrix's descriptor is a row of int64: six addresses, and then its outputs and its width.
VALUES, SCALES, OFFSETS, ORDER, BIAS, GAINS, OUTPUTS, WIDTH, DESCRIPTOR = (tl.constexpr(field) for field in range(9))
# A run is a row of int32: its first row, the row after its last, and the number of its matrix.
RUN = tl.constexpr(3)
_NO_ADAPTER = tl.constexpr(1 << 30)


@triton.jit
def _pointer(descriptor: tl.tensor, FIELD: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    return tl.multiple_of(tl.load(descriptor + FIELD).to(tl.pointer_type(dtype)), 16)


@triton.jit
def _looked_up(codes: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """In 16-bit pieces, each of which is a constant that any integer type can hold."""
    pairs = tl.full(codes.shape, TABLE % 65536, tl.int32)
    for piece in tl.static_range(1, 8):
        pairs = tl.where(codes >> 1 == piece, (TABLE >> 16 * piece) % 65536, pairs)
    return pairs >> (codes & 1).to(tl.int32) * 8 & 255


@triton.jit
def _widened(
    codes: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    columns: tl.tensor,
    has_column: tl.tensor,
    width: tl.tensor,
    start: tl.tensor,
    CODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """[COLUMNS, DEPTH] of a quantized weight, from the input `start` on."""
    BYTES: tl.constexpr = GROUP * CODING.bits // 8
    SPAN: tl.constexpr = CODING.span
    at, row_bytes = start // GROUP * BYTES + tl.arange(0, DEPTH // GROUP * BYTES)[None, :], width // GROUP * BYTES
    levels = tl.load(codes + columns * row_bytes + at, has_column & (at < row_bytes), 0)
    if CODING.bits == 4:
        levels = tl.join(levels & 15, levels >> 4)
    if CODING.table != 0:
        levels = _looked_up(levels, CODING.table)
    if CODING.float8:  # Its bits, moved to where float16 has them.
        levels = (
            ((levels.to(tl.uint16) & 127) << 7 | (levels.to(tl.uint16) & 128) << 8)
            .to(tl.uint16)
            .to(tl.float16, bitcast=True)
        )
    levels = tl.reshape(levels, [COLUMNS, DEPTH // SPAN, SPAN]).to(tl.float32)
    span = start // SPAN + tl.arange(0, DEPTH // SPAN)[None, :]
    places, present = columns * (width // SPAN) + span, has_column & (span < width // SPAN)
    if CODING.offsets == "zeros":
        levels -= tl.load(offsets + places, present, 0).to(tl.float32)[:, :, None] * CODING.zero_step
    elif CODING.zero != 0:
        levels -= CODING.zero
    values = levels * tl.load(scales + places, present, 0.0).to(tl.float32)[:, :, None]
    if CODING.offsets == "minimums":
        values -= tl.load(offsets + places, present, 0.0).to(tl.float32)[:, :, None]
    return tl.reshape(values, [COLUMNS, DEPTH])


@triton.jit
def _product(weights: tl.tensor, activations: tl.tensor, sums: tl.tensor, FLIPPED: tl.constexpr) -> tl.tensor:
    # The precision concerns only fp32.
    if FLIPPED:
        sums = tl.dot(activations, tl.trans(weights), sums, input_precision="tf32x3")
    else:
        sums = tl.dot(weights, tl.trans(activations), sums, input_precision="tf32x3")
    return sums


@triton.jit
def _accumulate(
    sums: tl.tensor,
    x_rows: tl.tensor,
    has_row: tl.tensor,
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    gains: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    first_column: tl.tensor,
    CODING: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> tl.tensor:
    """A weight's rows are padded to its `width`, which is a whole number of groups."""
    columns = (first_column + tl.arange(0, COLUMNS)).to(tl.int64)[:, None]
    has_column = columns < outputs
    for start in range(0, width, DEPTH):
        at = start + tl.arange(0, DEPTH)
        if order is None:
            places, has_place = at, (at < inputs) & (at < width)
        else:
            places = tl.load(order + at, at < width, -1)
            has_place = places >= 0
        activations = tl.load(x_rows[:, None] + places[None, :], has_row[:, None] & has_place[None, :], 0.0)
        if scales is None:
            weights = tl.load(values + columns * width + at[None, :], has_column & (at[None, :] < width), 0.0)
        else:
            weights = _widened(values, scales, offsets, columns, has_column, width, start, CODING, COLUMNS, DEPTH)
            if gains is not None:
                weights *= tl.load(gains + at, at < width, 0.0)[None, :]
            weights = weights.to(activations.dtype)
        sums = _product(weights, activations, sums, FLIPPED)
    return sums


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    out_rows: tl.tensor,
    has_row: tl.tensor,
    outputs: tl.tensor,
    first_column: tl.tensor,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    FLIPPED: tl.constexpr,
) -> None:
    """In a gated matrix, each gate comes just before the output that it scales."""
    columns = first_column + tl.arange(0, COLUMNS)
    if not FLIPPED:
        sums = tl.trans(sums)
    if bias is not None:
        sums += tl.load(bias + columns, columns < outputs, 0.0)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(sums, [ROWS, COLUMNS // 2, 2]))
        if ACTIVATION == "clamped_swiglu":
            up = tl.where(up > 7, 7.0, tl.where(up < -7, -7.0, up)) + 1
        result = activate(gate, ACTIVATION) * up
        places, count = first_column // COLUMNS * (COLUMNS // 2) + tl.arange(0, COLUMNS // 2), outputs // 2
    else:
        result, places, count = activate(sums, ACTIVATION), columns, outputs
    targets, inside = out_rows[:, None] + places[None, :], has_row[:, None] & (places < count)[None, :]
    if ADD:  # Each value gets one addition, so its bits are settled. Unlike a load, this does not wait.
        tl.atomic_add(targets, result, inside, sem="relaxed")
    else:
        tl.store(targets, result, inside)


@triton.jit(do_not_specialize=["row_count", "ahead"])
def product(
    x: tl.tensor,
    x_stride: tl.tensor,
    row_count: tl.tensor,
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    offsets: tl.tensor,
    order: tl.tensor,
    bias: tl.tensor,
    gains: tl.tensor,
    outputs: tl.tensor,
    width: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    adapters: tl.tensor,
    ups: tl.tensor,
    reduced: tl.tensor,
    reduced_stride: tl.tensor,
    x_tiles: tl.tensor_descriptor,
    weight_tiles: tl.tensor_descriptor,
    ahead: tl.tensor,
    CODING: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ADD: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid is (tiles of rows in a band, tiles of columns, bands). A band's rows stay in the L2 cache.

    `adapters` has each row's place among the descriptors `ups`, and `reduced` its product with that adapter's `down`.
    With `x_tiles` and `weight_tiles`, whole tiles are loaded by the copy engine (TMA). While the kernel before is still
    running, it fetches the first `ahead` bytes of each output's weights.
    """
    first_row = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)) * ROWS
    rows, first_column = (first_row + tl.arange(0, ROWS)).to(tl.int64), tl.program_id(1) * COLUMNS
    if OVERLAP:
        if (first_row == 0) & (ahead > 0):
            columns = tl.minimum(first_column + tl.arange(0, COLUMNS), outputs - 1).to(tl.int64)
            prefetch(values + columns * (width * CODING.bits // 8 if CODING.bits else width), ahead)
        gdc_wait()
    if first_row >= row_count:
        return
    has_row = rows < row_count
    sums = tl.full([ROWS, COLUMNS] if FLIPPED else [COLUMNS, ROWS], 0, tl.float32)
    if x_tiles is None:
        sums = _accumulate(
            sums, x + rows * x_stride, has_row, inputs, values, scales, offsets, order, gains, outputs, width,
            first_column, CODING, COLUMNS, DEPTH, FLIPPED,
        )  # fmt: skip
    else:
        for start in range(0, width, DEPTH):
            sums = _product(weight_tiles.load([first_column, start]), x_tiles.load([first_row, start]), sums, FLIPPED)
    if OVERLAP:  # Only now, or the next product's weights would compete with these.
        gdc_launch_dependents()
    if adapters is not None:
        own = tl.load(adapters + rows, has_row, 0)
        adapter = tl.min(tl.where(own > 0, own, _NO_ADAPTER))
        while adapter < _NO_ADAPTER:  # The other rows count as zeros, which change no bit of their sums.
            up = ups + adapter * DESCRIPTOR
            rank = tl.multiple_of(tl.load(up + WIDTH).to(tl.int32), GROUP)
            sums = _accumulate(
                sums, reduced + rows * reduced_stride, own == adapter, rank, _pointer(up, VALUES, x.dtype.element_ty),
                None, None, None, None, outputs, rank, first_column, CODING, COLUMNS, GROUP, FLIPPED,
            )  # fmt: skip
            adapter = tl.min(tl.where(own > adapter, own, _NO_ADAPTER))
    _finish(
        sums,
        bias,
        out + rows * out_stride,
        has_row,
        outputs,
        first_column,
        GATED,
        ACTIVATION,
        ADD,
        COLUMNS,
        ROWS,
        FLIPPED,
    )


@triton.jit
def product_by_runs(
    x: tl.tensor,
    x_stride: tl.tensor,
    inputs: tl.tensor,
    runs: tl.tensor,
    descriptors: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    CODING: tl.constexpr,
    ORDERED: tl.constexpr,
    BIASED: tl.constexpr,
    BALANCED: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    FLIPPED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Each run of at most ROWS rows has its own matrix: an expert's, or an adapter's. The grid is (columns, runs)."""
    if OVERLAP:
        follow()
    run, first_column = runs + tl.program_id(1) * RUN, tl.program_id(0) * COLUMNS
    first_row, end_row, matrix = tl.load(run), tl.load(run + 1), descriptors + tl.load(run + 2) * DESCRIPTOR
    outputs = tl.load(matrix + OUTPUTS).to(tl.int32)
    if (first_row >= end_row) | (first_column >= outputs):
        return
    rows = (first_row + tl.arange(0, ROWS)).to(tl.int64)
    has_row, width = rows < end_row, tl.multiple_of(tl.load(matrix + WIDTH).to(tl.int32), GROUP)
    values = _pointer(matrix, VALUES, tl.uint8 if CODING.bits else x.dtype.element_ty)
    scales = _pointer(matrix, SCALES, tl.float16) if CODING.bits else None
    offsets = _pointer(matrix, OFFSETS, tl.uint8 if CODING.offsets == "zeros" else tl.float16)
    order = _pointer(matrix, ORDER, tl.int32) if ORDERED else None
    bias = _pointer(matrix, BIAS, tl.float32) if BIASED else None
    gains = _pointer(matrix, GAINS, tl.float32) if BALANCED else None
    sums = tl.full([ROWS, COLUMNS] if FLIPPED else [COLUMNS, ROWS], 0, tl.float32)
    sums = _accumulate(
        sums, x + rows * x_stride, has_row, inputs, values, scales, offsets, order, gains, outputs, width,
        first_column, CODING, COLUMNS, DEPTH, FLIPPED,
    )  # fmt: skip
    _finish(
        sums,
        bias,
        out + rows * out_stride,
        has_row,
        outputs,
        first_column,
        GATED,
        ACTIVATION,
        False,
        COLUMNS,
        ROWS,
        FLIPPED,
    )
