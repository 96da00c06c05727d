"""Each native path that this machine can run, against the torch backend and against itself."""

import math
import typing
from dataclasses import replace

import pytest
import torch

from operations import (
    FORMATS,
    REFERENCE,
    buffer,
    coded,
    codes,
    linear,
    looked_up,
    mixture,
    rows_of,
)
from tokenloom_model.checkpoints.codes import GROUP
from tokenloom_model.parts import Activation
from tokenloom_server import balancing
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.cpu.kernel_paths import supported_paths
from tokenloom_server.backends.interface import Attention, Norm, Span
from tokenloom_server.backends.quantized import Quantized

pytestmark = [
    pytest.mark.parametrize("path", supported_paths()),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def native(path, dtype, threads=2):
    return NativeBackend(path, dtype, threads, spin=False)


@pytest.mark.parametrize("activation", [None, *typing.get_args(Activation)])
def test_linear_matches_torch(path, dtype, activation):
    for rows, depth, outputs, gated in (1, 1, 1, False), (7, 33, 75, True), (101, 2307, 70, False), (13, 64, 128, True):
        # Values that every dtype holds exactly, so that the tolerance is fp32's in all of them.
        x = torch.randn(rows, depth).bfloat16().float()
        weight = (torch.randn(outputs * (1 + gated), depth) * 2 / math.sqrt(depth)).to(dtype)
        arguments = x, weight, torch.randn(len(weight)), gated, activation, torch.randn(rows, outputs)
        torch.testing.assert_close(
            linear(native(path, dtype), *arguments), linear(REFERENCE, *arguments), atol=1e-4, rtol=1e-5
        )


def test_a_linear_output_has_the_same_bits_in_any_batch_split_and_pool(path, dtype):
    x, weight = torch.randn(203, 2307), torch.randn(150, 2307) / 40
    backend = native(path, dtype, threads=3)
    options = {"activation": "silu", "out_dtype": backend.operand_dtype}
    whole = linear(backend, x, weight, **options)
    for rows, columns in (slice(0, 1), slice(0, 150)), (slice(198, 203), slice(7, 72)), (slice(3, 35), slice(149, 150)):
        assert linear(native(path, dtype, threads=1), x[rows], weight[columns], **options).equal(whole[rows, columns])


@pytest.mark.parametrize("gated", [False, True])
def test_adapters_match_torch_and_keep_their_bits_in_any_batch_and_split(path, dtype, gated):
    x, weight = torch.randn(40, 131).bfloat16().float(), (torch.randn(150, 131) / 11).to(dtype)
    small, banded, wide = (
        ((torch.randn(rank, 131) / 11).to(dtype), (torch.randn(150, rank) / rank**0.5).to(dtype)) for rank in (1, 9, 83)
    )
    banded[1][:70, 3:] = banded[1][70:, :3] = 0
    lora = [small] + [None] * 2 + [banded] * 15 + [wide] * 20 + [None, small]
    options = {"gated": gated, "activation": "silu"}
    whole = linear(native(path, dtype), x, weight, lora=lora, **options)
    # The reduced rows are rounded to the operands' dtype.
    tolerance = max(8 * torch.finfo(native(path, dtype).operand_dtype).eps, 1e-4)
    torch.testing.assert_close(whole, linear(REFERENCE, x, weight, lora=lora, **options), atol=tolerance, rtol=0)
    columns = [*range(7, 72), *(range(82, 147) if gated else ())]
    for row in 0, 1, 10, 37:
        factors = lora[row] and (lora[row][0], lora[row][1][columns])
        alone = linear(native(path, dtype, threads=1), x[row : row + 1], weight[columns], lora=[factors], **options)
        assert alone.equal(whole[row : row + 1, 7:72])


def unrounded(rows, depth):
    """Whole numbers whose largest pair in each group adds up to 127, which the rounding of inputs does not change."""
    x = torch.randint(-63, 64, (rows, depth)).float()
    x[-1, ::2], x[-1, 1::2] = -64, -63
    x[:, ::GROUP], x[:, 1::GROUP] = -127, 0
    return x


@pytest.mark.parametrize("name", ["Q8_0", "Q6_K", "Q5_0", "Q4_0"])
def test_inputs_that_are_both_rounded_up_do_not_overflow(path, dtype, name):
    weight = coded(FORMATS[name], 2, 256)
    found, right = linear(native(path, dtype), torch.ones(1, 256), weight), weight.values().sum(1) * 64 / 63.5
    torch.testing.assert_close(found[0], right, atol=1e-5 * float(weight.values().abs().sum()), rtol=0)


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_integer_products_match_torch(path, dtype, bits):
    shuffled = torch.cat([torch.randperm(70), torch.full([26], -1)]).int()
    for rows, depth, outputs, order in (
        (1, 1, 2, None),
        (7, 33, 150, None),
        (101, 4107, 70, None),
        (13, 70, 128, shuffled),
    ):
        x = unrounded(rows, depth)
        if order is not None:
            x[:, order[:depth]] = x.clone()
        arguments = x / 128, codes(outputs, depth, bits, order), torch.randn(outputs), rows > 10
        torch.testing.assert_close(
            linear(native(path, dtype), *arguments), linear(REFERENCE, *arguments), atol=1e-6 * depth**1.5, rtol=1e-4
        )


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_matches_torch_and_keeps_its_bits_in_any_batch_split_and_path(path, dtype, name):
    format, backend = FORMATS[name], native(path, dtype)
    deep = 8448 if dtype == torch.bfloat16 else 512  # The first is more than one chunk.
    for depth in (256, deep) if format.nested else (70, deep + 3):
        x, weight = unrounded(20, depth), coded(format, 70, depth)
        whole = linear(backend, x / 128, weight, bias := torch.randn(70))
        right = x.double() / 128 @ weight.values().double().T + bias
        torch.testing.assert_close(whole.double(), right, atol=1e-5 * float(right.abs().max()), rtol=0)
        for rows in 1, 2, 3, 4, 6:
            assert linear(backend, x[:rows] / 128, rows_of(weight, slice(3, 41)), bias[3:41]).equal(whole[:rows, 3:41])
    x = torch.randn(5, depth)
    assert linear(backend, x, weight, gated=True).equal(
        linear(native("portable", backend.dtype), x, weight, gated=True)
    )


@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_outputs_keep_their_bits_in_any_batch_and_split(path, dtype, bits):
    x, weight = torch.randn(203, 4107) * torch.logspace(-3, 2, 4107), (torch.randn(150, 4107) / 40).to(dtype)
    x[5, 4000], x[6, 0], x[7] = math.nan, math.inf, 0
    backend = native(path, dtype, threads=3)
    whole = linear(backend, x, quantized := backend.quantize(weight, bits))
    assert whole[5:7].isnan().all()
    exact = x[7:] @ Quantized.values(quantized).T
    assert (whole[7:] - exact).norm() < 0.01 * exact.norm()
    for rows, columns in (slice(0, 1), slice(0, 150)), (slice(198, 203), slice(7, 72)), (slice(7, 35), slice(149, 150)):
        alone = native(path, dtype, threads=1)
        assert linear(alone, x[rows], alone.quantize(weight[columns], bits)).equal(whole[rows, columns])


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_a_rounded_table_gives_the_values_of_its_codes(path, dtype, bits):
    backend = native(path, dtype)
    weight = backend.quantize(torch.randn(70, 77).to(dtype), bits)
    assert looked_up(backend, weight, (70, 77)).equal(weight.values().to(dtype).float())


def test_balancing_spares_a_large_input_whose_weights_are_small(path, dtype):
    x, weight, backend = torch.randn(9, 75), torch.randn(300, 75), native(path, dtype)
    x[:, 5::20] *= 12
    weight[:, 5::20] /= 12
    weight = weight.to(dtype)
    gains = balancing.input_gains([torch.randn(7, 75), weight[balancing.sampled_rows(300)]])
    balanced, plain = (
        (linear(backend, x, backend.quantize(weight, 4, one)) - x @ weight.float().T).norm() for one in (gains, None)
    )
    assert balanced < 0.5 * plain


@pytest.mark.parametrize("bits", [4, 6, 8])
def test_quantizing_errs_no_more_than_plain_rounding(path, dtype, bits):
    weight = (torch.randn(40, 1100) * torch.logspace(-3, 2, 40)[:, None]).to(dtype)
    weight[0], weight[1], weight[2], weight[3, 700] = 0, weight[1].abs(), -weight[2].abs(), math.nan
    ours, plain = (Quantized.values(one.quantize(weight, bits)) - weight for one in (native(path, dtype), REFERENCE))
    assert ours[3].isnan().sum() == GROUP
    ours[3] = plain[3] = 0
    assert (ours.norm(dim=1) <= (1.01 if bits == 8 else 0.99) * plain.norm(dim=1)).all()


def test_every_stored_value_is_read_exactly(path, dtype):
    table = (
        torch.arange(-(2**15), 2**15)
        .short()
        .view(dtype if dtype != torch.float32 else torch.bfloat16)
        .to(dtype)
        .view(128, -1)
    )
    found = looked_up(native(path, dtype), table, table.shape)
    torch.testing.assert_close(found, table.float(), atol=0, rtol=0, equal_nan=True)


def test_narrowing_rounds_as_torch_does(path, dtype):
    ties = [1 + 2.0**-bits * odd for bits in (8, 11) for odd in (1, 3)]
    edges = torch.tensor([*ties, 65504, 65519, 65520, 1e30, 2**-24, 2**-25, 0, math.inf, math.nan])
    values = torch.cat([edges, -edges, torch.randn(4000) * torch.logspace(-9, 6, 4000)])
    backend = native(path, dtype)
    program, out = backend.program(), buffer(backend, torch.zeros(1, len(values)), dtype)
    program.norm(buffer(backend, torch.ones(out.shape), torch.float32), Norm(values, None, 0, centered=False), out)
    program.run([0])
    torch.testing.assert_close(out[0], values.to(dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("centered", [False, True])
def test_norm_matches_torch(path, dtype, centered):
    x, norm = torch.randn(20, 75) * 3 + 5, Norm(torch.randn(75), torch.randn(75) if centered else None, 0.1, centered)
    outputs = []
    for backend in native(path, dtype), REFERENCE:
        program, out = backend.program(), buffer(backend, x, torch.float32)
        program.norm(buffer(backend, x, torch.float32), norm, out)
        program.run([0] * len(x))
        outputs.append(out)
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("normalize", [False, True])
def test_experts_match_torch_and_a_non_finite_row_stays_alone(path, dtype, normalize):
    x, logits, weights = torch.randn(40, 33).bfloat16().float(), torch.randn(40, 9), torch.randn(9, 21, 33).to(dtype)
    logits[5, 8] = math.nan
    whole = mixture(native(path, dtype), x, logits, weights, normalize)
    torch.testing.assert_close(whole, mixture(REFERENCE, x, logits, weights, normalize), equal_nan=True)
    assert mixture(native(path, dtype), x[7:8], logits[7:8], weights, normalize).equal(whole[7:8])


@pytest.mark.parametrize(
    ("ids", "span", "message"),
    [
        ([0], Span(0, 1, [[2]]), "outside the KV cache"),
        ([0], Span(16, 1, [[0]]), "outside its blocks"),
        ([0], Span(0, 1, [[0], [2]], 1), "outside the KV cache"),
        ([0], Span(0, 1, [[0], [1]], 17), "outside its blocks"),
        ([0], Span(0, 1, [[0]], 1), "outside its blocks"),
        ([0, 0], Span(0, 1, [[0]]), "do not cover"),
        ([0] * 5, Span(0, 5, [[0]]), "does not fit"),
        ([3], Span(0, 1, [[0]]), "outside the embedding table"),
    ],
)
def test_a_step_outside_its_memory_is_refused(path, dtype, ids, span, message):
    backend = native(path, dtype)
    program, qkv = backend.program(), buffer(backend, torch.zeros(4, 48), torch.float32)
    program.embed(backend.matrix(torch.zeros(3, 48, dtype=dtype)), qkv)
    out = buffer(backend, torch.zeros(4, 16), backend.operand_dtype)
    own = Attention(backend.kv_cache(2, backend.kv_size(1, 16)).zero_(), None, 1, 16, 1, 0, 1.0)
    for layer in own, replace(own, table=1, causal=False):
        program.attention(qkv[:, :16], layer, out)
    with pytest.raises(ValueError, match=message):
        program.run(ids, [span])
