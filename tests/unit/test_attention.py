"""Attention on each native path, against the torch backend and against itself."""

import math
import random

import pytest
import torch

from operations import (
    REFERENCE,
    buffer,
    distance_bias,
    head_norm,
)
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.cpu.kernel_paths import supported_paths
from tokenloom_server.backends.interface import Attention, Span

pytestmark = [
    pytest.mark.parametrize("path", supported_paths()),
    pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def native(path, dtype, threads=2):
    return NativeBackend(path, dtype, threads, spin=False)


def attend(backend, qkv, shape, chunk, int8=False, **options):
    """One sequence, `chunk` tokens at a time, in scattered blocks of a cache that starts full of NaN."""
    heads, kv_heads, head_dim, group, first_head = shape
    blocks = random.Random(chunk).sample(range(50), 50)
    cache = backend.kv_cache(len(blocks), backend.kv_size(kv_heads, head_dim, int8), int8)
    cache.fill_(stale := -1 if int8 else math.nan)  # Two such bytes are a scale that is NaN.
    angles = torch.outer(torch.arange(len(qkv)), torch.logspace(0, -3, head_dim // 2))
    layer = Attention(
        cache, torch.cat([angles.cos(), angles.sin()], 1), heads, head_dim, group, first_head, head_dim**-0.5, **options
    )
    x = buffer(backend, qkv, torch.float32)
    out = buffer(backend, torch.zeros(len(qkv), heads * head_dim), backend.operand_dtype)
    program, encoding = backend.program(), backend.program()
    (program if layer.causal else encoding).write_cache(x[:, heads * head_dim :], layer)
    program.attention(x[:, : heads * head_dim], layer, out)
    encoding.run([0] * len(qkv), [Span(0, len(qkv), [blocks])])
    outputs = []
    for start in range(0, len(qkv), chunk):
        rows = qkv[start : start + chunk]
        x[: len(rows)] = rows
        if layer.window:  # Other sequences may have these blocks by now.
            cache[blocks[: max(0, start - layer.window + 1) // BLOCK_TOKENS]] = stale
        program.run([0] * len(rows), [Span(start, len(rows), [blocks], len(qkv))])
        outputs.append(out[: len(rows)].to(torch.float32, copy=True))
    return torch.cat(outputs)


# Heads, KV heads, head size, group, and the first head's place in its group.
@pytest.mark.parametrize("shape", [(6, 2, 64, 3, 0), (3, 2, 22, 3, 2), (2, 2, 80, 1, 0), (8, 1, 128, 8, 0)], ids=str)
def test_attention_matches_torch_and_keeps_its_bits_in_any_chunks(path, dtype, shape):
    qkv = torch.randn(531, (shape[0] + 2 * shape[1]) * shape[2])
    whole = attend(native(path, dtype), qkv, shape, len(qkv))
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(whole, attend(REFERENCE, qkv, shape, len(qkv)), atol=tolerance, rtol=0)
    for chunk in 1, 7, 250:
        assert attend(native(path, dtype, threads=1), qkv, shape, chunk).equal(whole)


@pytest.mark.parametrize(
    "options",
    [
        {"window": 1},
        {"window": 37, "soft_cap": 1.5},
        {"window": 260, "slopes": (0.5, 0.02, 0.004)},
        {"query_norm": head_norm(1), "key_norm": head_norm(2)},
        {"distance_bias": distance_bias()},
        {"causal": False},
        {"causal": False, "distance_bias": distance_bias()},
    ],
    ids=lambda options: "+".join(options),
)
def test_attentions_options(path, dtype, options):
    shape, qkv = (3, 2, 22, 3, 2), torch.randn(531, 7 * 22)
    whole = attend(native(path, dtype), qkv, shape, len(qkv), **options)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-5)
    torch.testing.assert_close(whole, attend(REFERENCE, qkv, shape, 100, **options), atol=tolerance, rtol=0)
    for chunk in 1, 7:
        assert attend(native(path, dtype, threads=1), qkv, shape, chunk, **options).equal(whole)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("columns", [slice(48, 64), slice(64, 80)], ids=["key", "value"])
def test_a_non_finite_token_reaches_no_earlier_block(path, dtype, int8, columns):
    shape, qkv = (3, 1, 16, 3, 0), torch.randn(40, 80)
    clean = attend(native(path, dtype), qkv, shape, 40, int8)
    qkv[BLOCK_TOKENS, columns] = math.nan
    poisoned = attend(native(path, dtype), qkv, shape, 40, int8)
    assert poisoned[:BLOCK_TOKENS].equal(clean[:BLOCK_TOKENS])
    assert poisoned[BLOCK_TOKENS:].isnan().all()


@pytest.mark.parametrize("int8", [False, True])
def test_sequences_that_share_blocks_keep_their_bits_together_and_on_many_threads(path, dtype, int8):
    """Four share 600 tokens, two of them another 300 first, and one shares nothing. Some have draft tokens."""
    cache = (backend := native(path, dtype)).kv_cache(200, backend.kv_size(2, 32, int8), int8)
    layer, blocks = Attention(cache, None, 6, 32, 3, 0, 0.2), random.Random(0).sample(range(200), 200)
    tables = [blocks[:shared] + blocks[60 + 20 * at :] for at, shared in enumerate([37, 56, 0, 37, 56])]
    spans = [Span(900 + 7 * at, 1 + at % 3 * 4, [table]) for at, table in enumerate(tables[:2] + tables[3:])]
    spans.insert(1, Span(700, 1, [tables[2]]))
    writing, x = backend.program(), torch.randn(sum(span.length for span in spans), 192)
    writing.write_cache(buffer(backend, torch.randn(3200, 128), torch.float32), layer)
    writing.run([0] * 3200, [Span(0, 3200, [range(200)])])

    def run(threads, rows, spans):
        program, out = native(path, dtype, threads).program(), buffer(backend, rows, torch.float32)
        program.attention(buffer(backend, rows, torch.float32), layer, out)
        program.run([0] * len(rows), spans)
        return out

    alone = torch.cat(
        [run(1, rows, [span]) for rows, span in zip(x.split([one.length for one in spans]), spans, strict=True)]
    )
    for threads in 1, 64:
        assert run(threads, x, spans).equal(alone)


@pytest.mark.parametrize("options", [{}, {"window": 260, "soft_cap": 1.5}, {"causal": False}], ids="+".join)
@pytest.mark.parametrize("shape", [(6, 2, 64, 3, 0), (3, 2, 22, 3, 2), (2, 2, 80, 1, 0)], ids=str)
def test_an_int8_cache_matches_torch_and_keeps_its_bits_in_any_chunks(path, dtype, shape, options):
    qkv = torch.randn(531, (shape[0] + 2 * shape[1]) * shape[2])
    whole = attend(native(path, dtype), qkv, shape, len(qkv), int8=True, **options)
    rounded, plain = (attend(REFERENCE, qkv, shape, len(qkv), int8=int8, **options) for int8 in (True, False))
    # Only the output's own rounding, and that of queries and weights to 15 bits, set it apart from torch's.
    assert (whole - rounded).norm() < (2e-3 if dtype == torch.bfloat16 else 3e-4) * rounded.norm()
    assert (whole - plain).norm() < 0.015 * plain.norm()
    assert attend(native(path, dtype, threads=5), qkv, shape, 7, int8=True, **options).equal(whole)


def test_one_large_value_in_every_key_costs_an_int8_cache_little(path, dtype):
    """Such a value shifts all of a query's scores alike, and without the Hadamard transform this errs by 5%."""
    shape, qkv = (1, 1, 128, 1, 0), torch.randn(100, 3 * 128)
    qkv[:, 128 + 63] = 30
    found, right = attend(native(path, dtype), qkv, shape, 100, int8=True), attend(REFERENCE, qkv, shape, 100)
    assert (found - right).norm() < 0.02 * right.norm()
