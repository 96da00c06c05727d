"""A KV cache in plain torch. The triton backend's has the same layout.

For each KV head, a block has its keys and then its values, as [token, head size]. In int8, their scales follow.
"""

import math

import torch
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_server.backends.interface import Attention, hadamard_run


def size(kv_heads: int, head_dim: int, int8: bool) -> int:
    return kv_heads * 2 * BLOCK_TOKENS * (head_dim + (torch.bfloat16.itemsize if int8 else 0))


def spread(heads: Tensor) -> Tensor:
    """What keys and queries get if the cache is in int8."""
    matrix = heads.new_ones(1, 1)
    while len(matrix) < hadamard_run(heads.shape[-1]):
        matrix = torch.kron(heads.new_tensor([[1, 1], [1, -1]]), matrix)
    return (torch.unflatten(heads, -1, (-1, len(matrix))) @ matrix).flatten(-2) / math.sqrt(len(matrix))


def write(layer: Attention, blocks: Tensor, places: Tensor, pairs: Tensor) -> None:
    """`pairs` is [tokens, KV heads, key or value, head size], and each token has a block and a place in it."""
    values, scales = _parts(layer)
    if scales is not None:
        exact = pairs.abs().amax(3).clamp(min=1e-30) / 127
        own = ((exact.view(torch.int32) + 0xFFFF) & ~0xFFFF).view(torch.float32).where(exact.isfinite(), math.nan)
        scales[blocks, :, :, places], pairs = own.bfloat16(), (pairs / own[..., None]).round()
    values[blocks, :, :, places] = pairs.to(values.dtype)


def read(layer: Attention, blocks: Tensor, places: Tensor) -> Tensor:
    """As for `write`, in fp32."""
    values, scales = _parts(layer)
    pairs = values[blocks, :, :, places].float()
    return pairs if scales is None else pairs * scales[blocks, :, :, places, None]


def _parts(layer: Attention) -> tuple[Tensor, Tensor | None]:
    heads, count = torch.unflatten(layer.cache, 1, (layer.kv_heads, -1)), 2 * BLOCK_TOKENS * layer.head_dim
    values = torch.unflatten(heads[..., :count], 2, (2, BLOCK_TOKENS, -1))
    if layer.cache.dtype != torch.int8:
        return values, None
    return values, torch.unflatten(heads[..., count:].view(torch.bfloat16), 2, (2, BLOCK_TOKENS))
