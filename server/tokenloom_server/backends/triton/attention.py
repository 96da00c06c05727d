"""Launches the attention kernels."""

from collections.abc import Callable

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_common.errors import FatalError
from tokenloom_server.backends.interface import Attention, Norm, hadamard_run
from tokenloom_server.backends.triton.attention_tiles import Reader
from tokenloom_server.backends.triton.batch import Sections, Shape
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels import attention as kernels

_WRITTEN_ROWS = 8
_KEY_TILE_BYTES = 1 << 14
_MOST_SUMS = 1 << 14  # That one program's registers hold.
_NO_WINDOW = 1 << 30
_LEAST_PLACES = 64
_STAGES = 5  # The block table's loads take two, which leaves two tiles loading beside the one in use.


class Attentions:
    def __init__(self, device: Device, dtype: torch.dtype, positions: int) -> None:
        self._device, self._in_float32 = device, dtype == torch.float32
        self._stretches = cdiv(positions, kernels.STRETCH.value)
        self._scratch: dict[tuple[int, ...], tuple[Tensor, Tensor]] = {}  # Layers of one shape share it.

    def reader(self, layer: Attention) -> Reader:
        width = _sizes(layer)["WIDTH"]
        queries = max(16, min(64, _MOST_SUMS // width))
        return Reader(
            layer.table,
            layer.group,
            layer.window or _NO_WINDOW,
            queries,
            # A long prompt's tiles would otherwise wait for the L2 cache.
            wide_queries=2 * queries if width <= 128 and not self._in_float32 else queries,
            shared_queries=min(queries, max(16, next_power_of_2(layer.group))),
            spare_entries=cdiv(2 * self._device.processors, layer.kv_heads) if self._stretches > 1 else 0,
            places=max(_LEAST_PLACES, 4 * self._stretches),
        )

    def write_cache(self, x: Tensor, layer: Attention) -> Callable[[Shape, Sections], None]:
        constants = _sizes(layer) | {"ROWS": _WRITTEN_ROWS}

        def run(shape: Shape, step: Sections) -> None:
            grid = cdiv(shape.rows, _WRITTEN_ROWS), layer.kv_heads
            rows = x, x.stride(0), shape.rows, step.positions, step.slots[layer.table]
            preparing = layer.cache, layer.cache.stride(0), layer.rotary, *_norm(layer.key_norm)
            self._device.launch(kernels.write_cache, grid, *rows, *preparing, **constants)

        return run

    def attend(self, x: Tensor, layer: Attention, out: Tensor, new: Tensor | None) -> Callable[[Shape, Sections], None]:
        """In a step that only decodes, it also caches any `new` keys and values."""
        reader, constants, device = self.reader(layer), _sizes(layer), self._device
        width, in_float32 = constants["WIDTH"], self._in_float32
        # Shared memory holds a float32 twice, as its high and its low bits.
        head_bytes = width * (8 if in_float32 else 2)
        # This sets the order of the sums, so it depends on nothing but the model.
        keys = max(16, min(64, _KEY_TILE_BYTES // head_bytes))
        if in_float32 and head_bytes * (reader.queries + 2 * keys) > device.shared_memory:
            raise FatalError(f"heads of {layer.head_dim} in float32 are too wide for this GPU; pass --dtype bfloat16")
        constants |= {"CAUSAL": layer.causal, "SEES_SOURCE": layer.sees_source, "GROUP": layer.group, "KEYS": keys}
        constants["SHARED_QUERIES"] = reader.shared_queries
        roomy = device.shared_memory > 160_000 and head_bytes <= 1024 and not in_float32
        scratch = self._parts(reader.places, layer.kv_heads, reader.shared_queries, width + 16)
        slopes = torch.tensor(layer.slopes, device=device.place) if layer.slopes else None
        bias = layer.distance_bias, 0 if layer.distance_bias is None else layer.distance_bias.shape[1]
        cap = float(layer.soft_cap) if layer.soft_cap else None
        heads = layer.heads, layer.kv_heads, layer.first_head
        scoring = *heads, float(layer.scale), reader.window, cap, slopes, *bias, layer.sinks

        def run(shape: Shape, step: Sections) -> None:
            at, queries = shape.readers.index(reader), reader.wide_queries if shape.wide else reader.queries
            caching: tuple[object, ...] = None, 0, None, None, 0.0
            if new is not None and shape.decoding:
                caching = new, new.stride(0), step.slots[layer.table], *_norm(layer.key_norm)
            sharing = (None, None) if shape.wide else scratch
            device.launch(
                kernels.attend,
                (shape.entries[at] * layer.kv_heads,),
                *(x, x.stride(0), step.entries[at], step.tables, layer.cache, layer.cache.stride(0), layer.rotary),
                *(*_norm(layer.query_norm), *caching, *scoring, *sharing, out, out.stride(0)),
                **constants,
                QUERIES=queries,
                num_warps=4 if width <= 128 and queries <= 64 else 8,
                num_stages=_STAGES if roomy else 2,
            )

        return run

    def _parts(self, *shape: int) -> tuple[Tensor, Tensor]:
        """And the counts of arrivals."""
        if shape not in self._scratch:
            parts = torch.zeros(shape, device=self._device.place)
            self._scratch[shape] = parts, parts.new_zeros(shape[:2], dtype=torch.int32)
        return self._scratch[shape]


def _sizes(layer: Attention) -> dict[str, int]:
    rotated = 0 if layer.rotary is None else layer.rotary.shape[1]
    return {
        "HEAD_DIM": layer.head_dim,
        "ROTATED": rotated,
        "SPREAD": hadamard_run(layer.head_dim) if layer.cache.dtype == torch.int8 else 1,
        "BY_ROW": layer.rotary_by_row,
        "WIDTH": max(16, next_power_of_2(layer.head_dim)),
    }


def _norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    if norm and (norm.centered or norm.bias is not None):
        raise NotImplementedError("the triton backend has only RMSNorm for queries and keys")
    return (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)
