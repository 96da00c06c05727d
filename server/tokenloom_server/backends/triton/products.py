"""Launches the matrix products."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from tokenloom_model.checkpoints.codes import GROUP
from tokenloom_model.checkpoints.peft import MOST_RANK
from tokenloom_model.parts import Activation
from tokenloom_server.backends.interface import Router
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels.product import DESCRIPTOR, product, product_by_runs
from tokenloom_server.backends.triton.matrix import Kind, Matrix
from tokenloom_server.backends.triton.tiles import LARGE, PLAIN, THIN, Tile, candidates, for_runs
from tokenloom_server.config import MOST_ADAPTERS

_BAND_TILES = 8
_REDUCED = 3 * MOST_RANK  # Queries, keys and values are one matrix.
_AHEAD_BYTES = 16 << 20  # Of a matrix, that are fetched early: a third of an H100's L2 cache.


@dataclass(frozen=True)
class Product:
    x: Tensor
    matrix: Matrix
    out: Tensor
    activation: Activation | None = None
    add: bool = False


class Products:
    def __init__(self, device: Device, dtype: torch.dtype, rows: int, adapters: bool) -> None:
        self._device, self._dtype, self.adapters = device, dtype, adapters
        rows = max(rows, PLAIN.rows)  # The start's checks need some.
        self._reduced = torch.zeros(rows, _REDUCED, dtype=dtype, device=device.place) if adapters else None
        self.refused: set[Tile] = set()  # Those that give other bits for some expert.
        self.places: dict[int, int] = {}  # Of the adapters among the descriptors. Those at 0 stay empty.

    def adapt(self, matrix: Matrix, adapter: int, down: Tensor, up: Tensor) -> None:
        if adapter not in self.places:
            self.places[adapter] = min(set(range(1, MOST_ADAPTERS + 1)) - set(self.places.values()))
        if not up.isfinite().all():  # Other adapters' rows multiply `up` by zero, so the fault moves to `down`.
            down, up = down * torch.nan, torch.zeros_like(up)
        move = partial(Tensor.to, device=self._device.place, copy=True)
        down = pad(down, (0, 0, 0, -len(down) % GROUP))
        factors = Matrix.pack(down, None, False, move), Matrix.pack(up, None, matrix.kind.gated, move)
        matrix.factors[adapter] = self.places[adapter], *factors
        for descriptors, factor in zip(self.descriptors(matrix), factors, strict=True):
            descriptors[self.places[adapter]].copy_(factor.descriptor())

    def forget(self, matrix: Matrix, adapter: int) -> None:
        self.places.pop(adapter, None)
        if adapter in matrix.factors:
            place, *_ = matrix.factors.pop(adapter)
            for descriptors in self.descriptors(matrix):
                descriptors[place] = 0

    def reduce(self, one: Product, runs: Tensor, count: int) -> None:
        """Multiplies each run of rows by its adapter's `down`."""
        assert self._reduced is not None
        self._by_runs(one.x, Kind(), self.descriptors(one.matrix)[0], _REDUCED, self._reduced, None, PLAIN, runs, count)

    def run_rows(self, rows: int, router: Router) -> int:
        """The most in a run of one expert's slots."""
        average = rows * router.active // router.count
        tile = THIN if 2 * average <= THIN.rows else LARGE if average > PLAIN.rows else PLAIN
        return tile.rows if tile in candidates(self._dtype) and tile not in self.refused else PLAIN.rows

    def by_experts(
        self, x: Tensor, matrices: Sequence[Matrix], out: Tensor, activation: Activation | None
    ) -> Callable[[int, Tensor, int], None]:
        """The result takes a run's most rows, the runs and their count. Each kind of expert has a launch."""
        tables = {
            kind: torch.stack([one.descriptor() * (one.kind == kind) for one in matrices]).to(self._device.place)
            for kind in dict.fromkeys(one.kind for one in matrices)
        }

        def run(most_rows: int, runs: Tensor, count: int) -> None:
            for kind, descriptors in tables.items():
                tile = for_runs(most_rows, bool(kind.coding.bits))
                self._by_runs(x, kind, descriptors, matrices[0].outputs, out, activation, tile, runs, count)

        return run

    def multiply(self, one: Product, tile: Tile, rows: int, adapters: Tensor | None = None) -> None:
        """With `adapters`, which has each row's place, `reduce` must have run."""
        x, matrix, out = one.x, one.matrix, one.out
        row_tiles, constants = cdiv(rows, tile.rows), tile.constants(self._dtype, self._device)
        grid = min(row_tiles, _BAND_TILES), cdiv(matrix.outputs, tile.columns), cdiv(row_tiles, _BAND_TILES)
        weight = matrix.inputs, *matrix.tensors, matrix.outputs, matrix.width
        low_rank = (None,) * 4 if adapters is None else (adapters, matrix.ups, self._reduced, _REDUCED)
        whole_tiles = None, None
        if self._device.hopper and not matrix.kind.coding.bits and _aligned(x):
            whole_tiles = (
                TensorDescriptor(x, [rows, matrix.inputs], x.stride(), [tile.rows, constants["DEPTH"]]),
                TensorDescriptor.from_tensor(matrix.values, [tile.columns, constants["DEPTH"]]),
            )
        row_bytes = matrix.values.stride(0) * matrix.values.itemsize
        ahead = min(row_bytes, _AHEAD_BYTES // matrix.outputs) // 16 * 16
        self._device.launch(
            product,
            grid,
            *(x, x.stride(0), rows, *weight, out, out.stride(0), *low_rank, *whole_tiles, ahead),
            CODING=matrix.kind.coding,
            GATED=matrix.kind.gated,
            ACTIVATION=one.activation,
            ADD=one.add,
            **constants,
        )

    def _by_runs(
        self,
        x: Tensor,
        kind: Kind,
        descriptors: Tensor,
        most_outputs: int,
        out: Tensor,
        activation: Activation | None,
        tile: Tile,
        runs: Tensor,
        count: int,
    ) -> None:
        constants = {name.upper(): value for name, value in kind._asdict().items()} | {"ACTIVATION": activation}
        constants |= tile.constants(self._dtype, self._device)
        grid = cdiv(most_outputs, tile.columns), count
        self._device.launch(
            product_by_runs, grid, x, x.stride(0), x.shape[1], runs, descriptors, out, out.stride(0), **constants
        )

    def descriptors(self, matrix: Matrix) -> tuple[Tensor, Tensor]:
        if matrix.downs is None or matrix.ups is None:
            shape = MOST_ADAPTERS + 1, DESCRIPTOR.value
            matrix.downs, matrix.ups = (torch.zeros(shape, dtype=torch.int64, device=self._device.place) for _ in "du")
        return matrix.downs, matrix.ups


def _aligned(x: Tensor) -> bool:
    return x.storage_offset() * x.itemsize % 16 == x.stride(0) * x.itemsize % 16 == 0
