"""Single operations on any backend, and inputs for them."""

from dataclasses import replace

import torch

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_model.cache_plan import plan_cache
from tokenloom_model.checkpoints.codes import GROUP, Format, fp4, with_zero_points
from tokenloom_model.gguf.blocks import TYPES
from tokenloom_server.backends.interface import BIAS_MARGIN, Norm, Router, Span
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.torch.backend import TorchBackend
from tokenloom_server.exchange import Exchange
from tokenloom_server.layers.recorder import Rank
from tokenloom_server.transformer import Transformer
from tokenloom_server.weights import Weights

REFERENCE = TorchBackend(torch.float32)


def buffer(backend, values, dtype):
    return Exchange(backend).buffer(*values.shape, dtype).copy_(values)


def linear(backend, x, weight, bias=None, gated=False, activation=None, onto=None, out_dtype=torch.float32, lora=()):
    """`lora` has each row's pair of factors, or None."""
    shape = len(x), len(weight.codes if isinstance(weight, Quantized) else weight) // (1 + gated)
    out = buffer(backend, torch.zeros(shape) if onto is None else onto, out_dtype)
    program, matrix = (
        backend.program(),
        backend.matrix(weight if isinstance(weight, Quantized) else weight.to(backend.dtype), bias, gated),
    )
    program.linear(buffer(backend, x, backend.operand_dtype), matrix, out, activation, onto is not None)
    backend.finish_loading()
    adapters = {id(factors): factors for factors in lora if factors}
    numbers = {key: number for number, key in enumerate(adapters, 1)}
    for key, factors in adapters.items():
        backend.adapt(matrix, numbers[key], *(factor.to(backend.dtype) for factor in factors))
    program.run([0] * len(x), [Span(0, 1, [], adapter=numbers.get(id(factors), 0)) for factors in lora])
    return out.to("cpu", copy=True)


def codes(outputs, inputs, bits, order=None):
    groups = -(-(inputs if order is None else len(order)) // GROUP)
    values, zeros = (torch.randint(2**bits, (outputs, width), dtype=torch.uint8) for width in (groups * GROUP, groups))
    values[0], zeros[0], values[1], zeros[1] = 2**bits - 1, 0, 0, 2**bits - 1  # The sums nearest to overflowing.
    return Quantized(
        with_zero_points(bits), inputs, values, (torch.randn(outputs, groups) / 2**bits).half(), zeros, order=order
    )


# GGUF's types, and the formats that only safetensors have.
FORMATS = {name: one.format for name, one in TYPES.items()} | {
    "nvfp4": fp4(16, "float8_e4m3fn"),
    "fp8": Format(8, 128, "float32", float8=True),
    "mxfp8": Format(8, 32, "float8_e8m0fnu", float8=True),
    "int4": Format(4, scale_dtype="bfloat16", zero=8),
}


def coded(format, outputs, inputs):
    """Its first rows have the sums that are nearest to overflowing."""
    width = -(-inputs // (unit := max(format.span, GROUP))) * unit
    spans, size = (outputs, width // format.span), 256 if format.float8 or format.table else 2**format.bits
    values = torch.randint(2**format.bits, (outputs, width), dtype=torch.uint8)
    values[0], values[1] = 2**format.bits - 1, 7 % 2**format.bits
    if format.float8:
        values[values & 127 == 127] -= 1  # Those are NaN.
    scales = torch.randint(-128, 128, spans) if format.nested else torch.rand(spans) + 0.1
    minimums = torch.randint(64, spans, dtype=torch.uint8) if format.nested else torch.randn(spans).half()
    return Quantized(
        format,
        inputs,
        values,
        scales.to(getattr(torch, format.scale_dtype)),
        minimums if format.offsets else None,
        (torch.randn(outputs, width // 128) / 64).half() if format.nested else None,
        (torch.rand(outputs) + 1) / size,
    )


def rows_of(weight, rows):
    by_output = ("codes", "scales", "offsets", "outer", "gains")
    return replace(weight, **{name: one[rows] for name in by_output if (one := getattr(weight, name)) is not None})


def head_norm(seed):
    return Norm(1 + torch.randn(22, generator=torch.Generator().manual_seed(seed)) / 9, None, 1e-3, centered=False)


def distance_bias():
    inner = torch.randn(3, 81, generator=torch.Generator().manual_seed(3))
    return torch.nn.functional.pad(inner, (BIAS_MARGIN, BIAS_MARGIN), mode="replicate")


def mixture(backend, x, logits, weights, normalize):
    experts = Router(len(weights), 3, normalize)
    spread = buffer(backend, x.repeat(3, 1), backend.operand_dtype)
    slots, out = (buffer(backend, torch.ones(len(x) * count, weights.shape[1]), torch.float32) for count in (3, 1))
    program = backend.program()
    routing = program.route(
        buffer(backend, logits, torch.float32), buffer(backend, x, backend.operand_dtype), experts, spread
    )
    program.expert_linear(spread, [backend.matrix(weight.to(backend.dtype)) for weight in weights], routing, slots)
    program.merge(slots, routing, out, True)
    program.run([0] * len(x))
    return out.cpu()


def transformer(description, backend, limits, exchange=None, cpu_embedding=False, int8_cache=False):
    """One rank's model, and its weights."""
    rank = Rank(
        backend,
        exchange or Exchange(backend),
        limits,
        limits.max_batch_total_tokens // BLOCK_TOKENS,
        cpu_embedding,
        int8_cache,
    )
    model, weights = description.architecture, Weights(description, backend)
    return Transformer(weights, rank, plan_cache(model), model.vocab_size), weights


def looked_up(backend, table, shape):
    program, out = backend.program(), buffer(backend, torch.zeros(shape), torch.float32)
    program.embed(backend.matrix(table), out)
    program.run(list(range(len(out))))
    return out
