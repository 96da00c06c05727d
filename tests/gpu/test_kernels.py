"""Each kernel against the torch backend, and against itself in other batches and splits."""

import math
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from loguru import logger

from gpu.place import DTYPES, HALF, ON_GPU, backend
from operations import FORMATS, REFERENCE, buffer, coded, codes, distance_bias, head_norm, linear, mixture, rows_of
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_model.checkpoints.codes import GROUP
from tokenloom_server.backends.interface import Attention, Norm, Router, Span
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.triton import tiles, tuning
from tokenloom_server.backends.triton.attention_tiles import Reader
from tokenloom_server.backends.triton.kernels.attention import FIRST_ROW, SHARER
from tokenloom_server.backends.triton.products import Product, Products

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def exactly(dtype, *shape, scale=1.0):
    """Values that the dtype holds, so that the tolerance is fp32's."""
    return (torch.randn(*shape) * scale).to(dtype).float()


def on(one, norm):
    return replace(
        norm, weight=norm.weight.to(one.device), bias=None if norm.bias is None else norm.bias.to(one.device)
    )


@pytest.mark.parametrize(
    ("activation", "gated"), [(None, False), ("silu", True), ("gelu", False), ("gelu_tanh", True), ("relu", False)]
)
def test_linear_matches_torch(activation, gated):
    x, weight = exactly(HALF, 7, 333), exactly(HALF, 75 * (1 + gated), 333, scale=0.1)
    arguments = x, weight, torch.randn(len(weight)), gated, activation, torch.randn(7, 75)
    torch.testing.assert_close(linear(backend(HALF), *arguments), linear(REFERENCE, *arguments), atol=1e-4, rtol=1e-5)


@every_dtype
def test_every_tile_matches_torch(dtype):
    one, x, weight = backend(dtype), exactly(dtype, 600, 300), exactly(dtype, 2 * 70, 300, scale=0.1)
    right = linear(REFERENCE, x, weight, gated=True, activation="silu")
    for tile in tiles.candidates(dtype):
        rows, out = min(len(x), 9 * tile.rows + 1), buffer(one, torch.zeros_like(right), torch.float32)
        matrix = one.matrix(weight.to(dtype), gated=True)
        one.products.multiply(Product(buffer(one, x, dtype), matrix, out, "silu"), tile, rows)
        torch.testing.assert_close(out[:rows].cpu(), right[:rows], atol=2e-4, rtol=1e-5)
        assert not out[rows:].any()


@every_dtype
def test_a_linear_output_has_the_same_bits_in_any_batch_and_split(dtype):
    rows, depth, outputs = (1100, 4096, 4096) if ON_GPU else (203, 700, 150)
    x, weight = torch.randn(rows, depth), torch.randn(outputs, depth) / 40
    whole = linear(backend(dtype), x, weight, activation="silu")
    for part, columns in (slice(0, 1), slice(None)), (slice(198, 203), slice(7, 72)), (slice(3, 135), slice(149, None)):
        assert linear(backend(dtype), x[part], weight[columns], activation="silu").equal(whole[part, columns])


def test_the_fastest_tile_is_used_and_a_later_start_times_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "_LEAST_TIMED", 0)
    timed = []

    def chosen():
        one = backend(HALF)
        one._device.name, one._device.processors = "a card", 1
        one._device.seconds = lambda work: timed.append(tile := work.args[0]) or abs(tile.columns - 32)
        linear(one, torch.randn(2, 32), torch.randn(8, 32))
        (variant,) = one.tuner.variants.values()
        return variant.tile(2).columns, len(timed)

    assert [chosen(), chosen()] == [(32, 3), (32, 3)]


def test_a_tile_that_gives_other_bits_is_logged_and_never_used(monkeypatch):
    multiply, used, lines = Products.multiply, [], []

    def erring(self, one, tile, rows, adapters=None):
        used.append(tile)
        multiply(self, one, tile, rows, adapters)
        if tile.rows == tiles.THIN.rows:
            one.out[0, 3] = one.out[0, 3].nextafter(one.out[0, 3] + 1)

    monkeypatch.setattr(Products, "multiply", erring)
    sink = logger.add(lines.append, level="WARNING")
    linear(backend(HALF), torch.randn(2, 32), torch.randn(8, 32))
    logger.remove(sink)
    assert used[-1].rows > tiles.THIN.rows
    assert len(lines) == 3, "each of the thin tiles is tried"
    assert "32 inputs and 8 outputs gives other bits in tiles of" in lines[0]


@pytest.mark.parametrize("gated", [False, True])
def test_adapters_match_torch_and_keep_their_bits_in_any_batch_and_split(gated):
    # Small whole numbers, so that rounding the reduced rows to the operands' dtype changes nothing.
    x, weight = torch.randint(-2, 3, (90, 131)).float(), exactly(HALF, 150, 131, scale=0.09)
    small, wide, broken = (
        (torch.randint(-1, 2, (rank, 131)) / 16, exactly(HALF, 150, rank, scale=rank**-0.5)) for rank in (1, 83, 2)
    )
    broken[1][5, 0] = math.inf
    lora = [small] + [None] * 2 + [wide] * 70 + [small] * 14 + [None, small, broken]
    options = {"gated": gated, "activation": "silu"}
    whole = linear(backend(HALF, adapters=True), x, weight, lora=lora, **options)
    right = linear(REFERENCE, x, weight, lora=lora, **options)
    torch.testing.assert_close(whole[:-1], right[:-1], atol=1e-4, rtol=1e-5)
    assert not whole[-1].isfinite().all()
    columns = [*range(7, 72), *(range(82, 147) if gated else ())]
    for row in 0, 1, 70:
        factors = lora[row] and (lora[row][0], lora[row][1][columns])
        alone = linear(backend(HALF, bool(factors)), x[row : row + 1], weight[columns], lora=[factors], **options)
        assert alone.equal(whole[row : row + 1, 7:72])


def test_a_forgotten_adapters_place_goes_clean_to_the_next():
    one, x = backend(HALF, adapters=True), torch.ones(1, 32)
    program, matrices = one.program(), [one.matrix(torch.zeros(8, 32, dtype=HALF)) for _ in range(2)]
    outs = [buffer(one, torch.zeros(1, 8), torch.float32) for _ in matrices]
    for matrix, out in zip(matrices, outs, strict=True):
        program.linear(buffer(one, x, HALF), matrix, out)
    for adapter, adapted in (5, matrices[0]), (9, matrices[1]):
        one.adapt(adapted, adapter, torch.ones(1, 32, dtype=HALF), torch.ones(8, 1, dtype=HALF))
        program.run([0], [Span(0, 1, [], adapter=adapter)])
        assert [float(out[0, 0]) for out in outs] == [32 * (matrix is adapted) for matrix in matrices]
        for matrix in matrices:
            one.forget(matrix, adapter)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_products_match_torch_and_keep_their_bits_in_any_batch_and_split(bits):
    shuffled = torch.cat([torch.randperm(70), torch.full([26], -1)]).int()
    for depth, order in (333, None), (70, shuffled):
        x, weight, bias = exactly(HALF, 37, depth), codes(150, depth, bits, order), torch.randn(150)
        whole = linear(backend(HALF), x, weight, bias)
        torch.testing.assert_close(
            whole, linear(REFERENCE, x, Quantized.values(weight).to(HALF), bias), atol=3e-4, rtol=1e-5
        )
        part = rows_of(weight, slice(7, 72))
        assert linear(backend(HALF), x[20:21], part, bias[7:72]).equal(whole[20:21, 7:72])


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_is_widened_to_its_values(name):
    """But for the rounding of its scales and minimums to float16."""
    weight = coded(FORMATS[name], 20, 256)
    right, widened = weight.values(), linear(backend(torch.float32), torch.eye(256)[::5], weight).T
    torch.testing.assert_close(widened, right[:, ::5], atol=2**-10 * float(right.abs().max()), rtol=0)


def test_a_balanced_weight_matches_torch():
    weight, x = (
        backend(HALF).quantize(torch.randn(70, 75) / 9, 4, torch.rand(75) + 0.1),
        torch.randn(5, 75).to(HALF).float(),
    )
    on_host = replace(weight, codes=weight.codes.cpu(), scales=weight.scales.cpu(), offsets=weight.offsets.cpu())
    tolerance = 4 * torch.finfo(HALF).eps
    torch.testing.assert_close(linear(backend(HALF), x, weight), linear(REFERENCE, x, on_host), atol=tolerance, rtol=0)


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_quantizing_errs_no_more_than_plain_rounding_and_keeps_its_codes_in_any_split(bits):
    weight = (torch.randn(40, 1100) * torch.logspace(-3, 2, 40)[:, None]).to(HALF)
    weight[0], weight[1], weight[2], weight[3, 700] = 0, weight[1].abs(), -weight[2].abs(), math.nan

    def rounded(one, values):
        found = one.quantize(values, bits)
        return Quantized.values(
            replace(found, codes=found.codes.cpu(), scales=found.scales.cpu(), offsets=found.offsets.cpu())
        )

    ours, plain = (rounded(one, weight) for one in (backend(HALF), REFERENCE))
    assert ours[3].isnan().sum() == GROUP
    assert rounded(backend(HALF), weight[17:18]).equal(ours[17:18])
    ours[3] = plain[3] = weight[3] = 0
    assert ((ours - weight).norm(dim=1) <= (1.01 if bits == 8 else 0.99) * (plain - weight).norm(dim=1)).all()


@pytest.mark.parametrize("centered", [False, True])
def test_the_row_operations_match_torch_and_keep_their_bits(centered):
    table, norm = (
        exactly(HALF, 50, 1500) * 2,
        Norm(torch.randn(1500), torch.randn(1500) if centered else None, 0.1, centered),
    )

    def run(one, ids, start):
        program, weight = one.program(), one.matrix(table.to(one.dtype), on_host=centered)
        x, y, z = (buffer(one, torch.ones(9, 1500), torch.float32) for _ in range(3))
        program.embed(weight, x)
        program.add_positions(weight, x)
        program.norm(x, on(one, norm), y)
        program.scale(y, z, 3, add=True)
        program.soft_cap(z, 4)
        selecting = one.program()
        selecting.select(z, y)
        if one is not REFERENCE:
            one.make_pool(2)
        program.run(ids, [Span(start, len(ids), [[0, 1]])])
        selecting.run(list(range(len(ids)))[::-1])
        return y[: len(ids)].cpu()

    whole = run(backend(HALF), [4, 49, 0, 7], 14)
    torch.testing.assert_close(whole, run(REFERENCE, [4, 49, 0, 7], 14), atol=1e-5, rtol=1e-5)
    assert run(backend(HALF), [7], 17).equal(whole[:1])


def attend(one, qkv, shape, chunks, int8=False, **options):
    """The rows of each chunk, as spans of one step. Blocks are scattered, and any unwritten or passed slot is NaN."""
    heads, kv_heads, head_dim, group, first_head = shape
    blocks, cache = (
        random.Random(len(chunks)).sample(range(75), 75),
        one.kv_cache(75, one.kv_size(kv_heads, head_dim, int8), int8),
    )
    if one is not REFERENCE:
        one.make_pool(len(blocks))
    cache.fill_(stale := -1 if int8 else math.nan)  # Two such bytes are a scale that is NaN.
    angles = torch.outer(torch.arange(len(qkv)), torch.logspace(0, -3, head_dim // 2 - head_dim % 4))
    rotary = torch.cat([angles.cos(), angles.sin()], 1).to(one.device)
    options = {name: on(one, value) if isinstance(value, Norm) else value for name, value in options.items()}
    options = {name: value.to(one.device) if torch.is_tensor(value) else value for name, value in options.items()}
    layer = Attention(cache, rotary, heads, head_dim, group, first_head, head_dim**-0.5, **options)
    x, out = (
        buffer(one, qkv, torch.float32),
        buffer(one, torch.zeros(len(qkv), heads * head_dim), one.dtype if int8 else torch.float32),
    )
    writing, attending = one.program(), one.program()
    writing.write_cache(x[:, heads * head_dim :], layer)
    attending.attention(x[:, : heads * head_dim], layer, out)
    written = max(chunk.stop for chunk in chunks) if layer.causal else len(qkv)
    writing.run([0] * written, [Span(0, written, [blocks])])
    if layer.window:
        cache[blocks[: max(0, min(chunk.start for chunk in chunks) - layer.window + 1) // BLOCK_TOKENS]] = stale
    rows = [row for chunk in chunks for row in chunk]
    x[: len(rows)] = qkv[rows]
    attending.run([0] * len(rows), [Span(chunk.start, len(chunk), [blocks], len(qkv)) for chunk in chunks])
    return dict(zip(rows, out.cpu().float(), strict=False))


def assert_attention(dtype, shape, length=1060, **options):
    """Far enough in for three stretches. A long step has wide tiles, and a short chunk has several programs."""
    qkv, edge = torch.randn(length, (shape[0] + 2 * shape[1]) * shape[2]), length - 36
    chunks = [range(3), range(edge - 20, edge + 30)]
    wide = backend(dtype)
    wide._batch.wide_rows = 0
    whole = attend(wide, qkv, shape, chunks, **options)
    right = attend(REFERENCE, qkv, shape, chunks, **options)
    torch.testing.assert_close(whole, right, atol=max(4 * torch.finfo(dtype).eps, 1e-5), rtol=0)
    few = attend(
        backend(dtype),
        qkv,
        shape,
        [range(edge - 20 if ON_GPU else edge - 3, edge + 2), range(edge + 7, edge + 8)],
        **options,
    )
    assert all(values.equal(whole[row]) for row, values in few.items())


# Heads, KV heads, head size, group, and the first head's place in its group.
@pytest.mark.parametrize(
    ("dtype", "shape", "length"),
    [(HALF, (8, 2, 128, 4, 0), 1060), (torch.float32, (2, 2, 80, 1, 0), 548), (HALF, (71, 1, 16, 71, 0), 60)],
    ids=str,
)
def test_attention_matches_torch_and_keeps_its_bits_in_any_chunks(dtype, shape, length):
    assert_attention(dtype, shape, length=1060 if ON_GPU else length)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 37, "soft_cap": 1.5},
        {"window": 260, "slopes": (0.5, 0.02, 0.004)},
        {"query_norm": head_norm(1), "key_norm": head_norm(2), "distance_bias": distance_bias()},
        {"causal": False, "distance_bias": distance_bias()},
    ],
    ids=lambda options: "+".join(options),
)
def test_attentions_options(options):
    assert_attention(HALF, (3, 2, 22, 3, 2), length=548, **options)


def test_an_int8_cache():
    assert_attention(HALF, (3, 2, 48, 3, 2), length=548, int8=True, window=530)


def test_a_long_context_is_shared_among_programs_in_a_step_of_any_size():
    spans = np.array([[row, 1, 30_000 if row == 7 else 100, 0, 0] for row in range(200)], np.int32).T
    reader = Reader(0, 4, 1 << 30, 64, 128, 16, spare_entries=33, places=64)
    entries = reader.entries(spans, wide=False)
    long = entries[entries[:, FIRST_ROW] == 7]
    assert sorted(long[:, SHARER]) == list(range(8))
    assert len(entries) == 207 <= reader.most_entries(200)
    assert len(reader._replace(places=58).entries(spans, wide=False)) == 200, "its stretches would not fit"


def test_a_head_has_the_same_bits_on_any_rank():
    qkv, chunks = torch.randn(100, 10 * 22), [range(60, 100)]
    whole = attend(backend(HALF), qkv, (6, 2, 22, 3, 0), chunks, query_norm=head_norm(1), key_norm=head_norm(2))
    own = qkv.view(100, 10, 22)[:, [4, 7, 9]].flatten(1)
    part = attend(backend(HALF), own, (1, 1, 22, 3, 1), chunks, query_norm=head_norm(1), key_norm=head_norm(2))
    assert all(values.equal(whole[row][4 * 22 : 5 * 22]) for row, values in part.items())


@pytest.mark.parametrize("column", [3 * 16, 4 * 16], ids=["key", "value"])
def test_a_non_finite_token_reaches_no_earlier_one(column):
    shape, qkv = (3, 1, 16, 3, 0), torch.randn(40, 80)
    clean = attend(backend(HALF), qkv, shape, [range(40)])
    qkv[19, column] = math.nan
    poisoned = attend(backend(HALF), qkv, shape, [range(40)])
    assert [values.equal(clean[row]) for row, values in poisoned.items()] == [row < 19 for row in range(40)]
    assert all(poisoned[row].isnan().all() for row in range(19, 40))


@pytest.mark.parametrize("normalize", [False, True])
def test_experts_match_torch_and_a_non_finite_row_stays_alone(normalize):
    x, logits, weights = exactly(HALF, 70, 33), torch.randn(70, 9), exactly(HALF, 9, 21, 33)
    logits[:, 2] += 9  # So that it has several runs.
    logits[:, 4], logits[5, 8] = -99, math.nan
    whole = mixture(backend(HALF), x, logits, weights, normalize)
    torch.testing.assert_close(
        whole, mixture(REFERENCE, x, logits, weights, normalize), equal_nan=True, atol=5e-5, rtol=0
    )
    assert mixture(backend(HALF), x[67:68], logits[67:68], weights, normalize).equal(whole[67:68])


def test_experts_do_without_a_tile_that_gives_other_bits(monkeypatch):
    multiply, one = Products.multiply, backend(HALF)

    def erring(self, product, tile, *rest):
        multiply(self, product, tile, *rest)
        product.out.add_(tile == tiles.THIN)

    monkeypatch.setattr(Products, "multiply", erring)
    mixture(one, torch.randn(2, 32), torch.randn(2, 3), torch.randn(3, 8, 32), True)
    before = one.products.run_rows(1, Router(3, 3, True))
    one.tuner.tune()
    assert (before, one.products.run_rows(1, Router(3, 3, True))) == (tiles.THIN.rows, tiles.PLAIN.rows)


def test_experts_may_each_be_quantized_in_their_own_way():
    x, logits, order = exactly(HALF, 6, 64), torch.randn(6, 3), torch.randperm(64).int()
    weights, outs = [codes(40, 64, 4, order), codes(40, 64, 8), exactly(HALF, 40, 64)], []
    for one in backend(HALF), REFERENCE:
        held = [w if one is not REFERENCE or torch.is_tensor(w) else Quantized.values(w).to(HALF) for w in weights]
        matrices = [one.matrix(w.to(one.dtype) if torch.is_tensor(w) else w, torch.ones(40), gated=True) for w in held]
        spread, slots = buffer(one, x.repeat(2, 1), one.dtype), buffer(one, torch.zeros(12, 20), torch.float32)
        program, out = one.program(), buffer(one, torch.zeros(6, 20), torch.float32)
        inputs = buffer(one, logits, torch.float32), buffer(one, x, one.dtype)
        routing = program.route(*inputs, Router(3, 2, True), spread)
        program.expert_linear(spread, matrices, routing, slots, "silu")
        program.merge(slots, routing, out, True)
        program.run([0] * 6)
        outs.append(out.cpu())
    torch.testing.assert_close(*outs, atol=1e-3, rtol=1e-5)


@pytest.mark.parametrize(
    ("ids", "span", "message"),
    [
        ([0], Span(0, 1, [[2]]), "outside the KV cache"),
        ([0], Span(16, 1, [[0]]), "outside its blocks"),
        ([0], Span(0, 1, [[0]], 17), "outside its blocks"),
        ([0] * 5, Span(0, 5, [[0]]), "does not fit"),
    ],
)
def test_a_step_outside_its_memory_is_refused(ids, span, message):
    one = backend(HALF)
    program, layer = one.program(), Attention(one.kv_cache(2, one.kv_size(1, 16)), None, 1, 16, 1, 0, 1.0)
    program.write_cache(x := buffer(one, torch.zeros(4, 32), torch.float32), layer)
    program.attention(x[:, :16], replace(layer, causal=False), x[:, 16:])
    one.make_pool(2)
    with pytest.raises(ValueError, match=message):
        program.run(ids, [span])
