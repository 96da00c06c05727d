"""Chooses each product's tiles: among those that give the plain tile's bits on this device, the fastest."""

import hashlib
import inspect
import json
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import triton
from loguru import logger
from torch import Tensor
from triton.runtime.cache import get_cache_manager

from tokenloom_server.backends.triton import tiles
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels import product as kernels
from tokenloom_server.backends.triton.products import Product, Products
from tokenloom_server.backends.triton.tiles import CLASSES, PLAIN, Tile
from tokenloom_server.backends.triton.variants import like, variant_of

_LEAST_TIMED = 1 << 20  # Weights. A smaller product takes as long as its launch.
_TIMED_BYTES = 1 << 28  # So many weights take turns, which no cache holds.
_MOST_TIMED_ROWS = 4096
TRIAL_ADAPTER = -1
_RANKINGS = "tiles.json"


class Variant:
    """Products that run on the same compiled kernels."""

    def __init__(self) -> None:
        self.uses: list[Product] = []
        self.refused: set[Tile] = set()
        self.tiles: list[Tile] = []  # For each class of steps that its buffers hold.

    def tile(self, rows: int) -> Tile:
        return self.tiles[bisect_left(CLASSES, rows)] if self.tiles else PLAIN

    @property
    def classes(self) -> Iterator[tuple[int, int]]:
        """The fewest and the most rows of each."""
        capacity = min(len(self.uses[0].x), len(self.uses[0].out))
        for fewer, most in zip((0, *CLASSES), CLASSES, strict=False):
            if fewer < capacity:
                yield fewer + 1, min(most, capacity)


class Tuner:
    def __init__(self, device: Device, dtype: torch.dtype, products: Products) -> None:
        self._device, self._dtype, self._products = device, dtype, products
        self.variants: dict[object, Variant] = {}
        self._experts: dict[object, Product] = {}

    def add(self, one: Product) -> Variant:
        variant = self.variants.setdefault((variant_of(one), len(one.x), len(one.out)), Variant())
        variant.uses.append(one)
        return variant

    def add_expert(self, one: Product) -> None:
        self._experts[variant_of(one)] = one

    def compile(self) -> None:
        """For `Device.compiling`."""
        for variant in self.variants.values():
            for tile in self._candidates(variant):
                self._results(variant.uses[0], tile, 1, self._adapters(1, 0))

    def tune(self) -> None:
        for one in self._experts.values():
            possible = tiles.candidates(self._dtype, bool(one.matrix.kind.coding.bits))
            tried = [tile for tile in (tiles.THIN, tiles.LARGE) if tile in possible]
            self._products.refused |= {*tried} - self._agreeing(one, tried, adapted=False)
        for variant in self.variants.values():
            agreeing = {PLAIN}
            # Others take the place of a tile that is refused.
            while tried := [tile for tile in self._candidates(variant) if tile not in agreeing]:
                agreeing |= self._agreeing(variant.uses[0], tried, self._products.adapters)
                variant.refused |= {*tried} - agreeing
            shortlists = self._shortlists(variant)
            if self._timed(variant):
                shortlists = self._by_speed(variant, shortlists)
            variant.tiles = [tried[0] for tried in shortlists]

    def _timed(self, variant: Variant) -> bool:
        matrix = variant.uses[0].matrix
        return bool(self._device.name) and matrix.outputs * matrix.width >= _LEAST_TIMED

    def _shortlists(self, variant: Variant) -> list[list[Tile]]:
        matrix, most = variant.uses[0].matrix, None if self._timed(variant) else 1
        every = [
            one for one in tiles.candidates(self._dtype, bool(matrix.kind.coding.bits)) if one not in variant.refused
        ]
        return [
            tiles.shortlist(every, *rows, matrix.outputs, self._device.processors)[:most] for rows in variant.classes
        ]

    def _candidates(self, variant: Variant) -> list[Tile]:
        return list(dict.fromkeys([PLAIN, *(tile for tried in self._shortlists(variant) for tile in tried)]))

    def _agreeing(self, one: Product, tried: list[Tile], adapted: bool) -> set[Tile]:
        """If `adapted`, every other row also has an adapter."""
        rows = min(len(one.x), len(one.out), max((tile.rows for tile in tried), default=0) + 3)
        matrix, adapters, agreeing = replace(one.matrix, downs=None, ups=None, factors={}), None, {PLAIN}
        one = replace(one, x=like(one.x, rows), matrix=matrix)
        if adapted:
            down, up = (torch.randn(shape).to(self._dtype) / 32 for shape in ((8, matrix.inputs), (matrix.outputs, 8)))
            self._products.adapt(matrix, TRIAL_ADAPTER, down, up)
            adapters = self._adapters(rows, place := self._products.places[TRIAL_ADAPTER])
            runs = [(start, rows, place) for start in range(0, rows, PLAIN.rows)]
            self._products.reduce(one, torch.tensor(runs, dtype=torch.int32, device=one.x.device), len(runs))
        right = self._results(one, PLAIN, rows, adapters)
        for tile in tried:
            try:
                fault = "" if self._results(one, tile, rows, adapters).equal(right) else "gives other bits"
            except triton.OutOfResources:
                fault = "does not fit"
            if fault:
                logger.warning(
                    f"A product of {matrix.inputs} inputs and {matrix.outputs} outputs {fault} in tiles of "
                    f"{tile.columns} by {tile.rows} on this device, so it will not use them"
                )
            else:
                agreeing.add(tile)
        self._products.forget(matrix, TRIAL_ADAPTER)
        return agreeing

    def _adapters(self, rows: int, place: int) -> Tensor | None:
        odd = torch.arange(rows, dtype=torch.int32, device=self._device.place) % 2
        return odd * place if self._products.adapters else None

    def _results(self, one: Product, tile: Tile, rows: int, adapters: Tensor | None) -> Tensor:
        """Of each kernel that has this tile, and one that writes fp32: rounding to 16 bits hides most differences."""
        results = []
        for dtype in dict.fromkeys([one.out.dtype, torch.float32]):
            for places in [None] if adapters is None else [None, adapters]:
                out = like(one.out, rows, dtype)
                self._products.multiply(replace(one, out=out), tile, rows, places)
                results.append(out.float().nan_to_num())
        return torch.stack(results)

    def _by_speed(self, variant: Variant, shortlists: list[list[Tile]]) -> list[list[Tile]]:
        """The times are kept beside the compiled kernels, for later starts."""
        facts = (
            self._device.name,
            triton.__version__,
            inspect.getsource(kernels),
            variant_of(variant.uses[0]),
            shortlists,
        )
        cache = get_cache_manager(hashlib.sha256(repr((facts, list(variant.classes))).encode()).hexdigest())
        if not cache.get_file(_RANKINGS):
            classes = zip(variant.classes, shortlists, strict=True)
            times = [self._seconds(variant, tried, min(rows, _MOST_TIMED_ROWS)) for (_, rows), tried in classes]
            cache.put(json.dumps(times), _RANKINGS, binary=False)
        kept = zip(json.loads(Path(cache.get_file(_RANKINGS)).read_text()), shortlists, strict=True)
        return [[tile for _, tile in sorted(zip(times, tried, strict=True))] for times, tried in kept]

    def _seconds(self, variant: Variant, tried: list[Tile], rows: int) -> list[float]:
        if len(tried) == 1:
            return [0]
        first = variant.uses[0]
        x, out = like(first.x, rows), like(first.out, rows)
        uses = variant.uses[: 1 + _TIMED_BYTES // first.matrix.values.nbytes]

        def work(tile: Tile) -> None:
            for one in uses:
                self._products.multiply(replace(one, x=x, out=out), tile, rows)

        return [self._device.seconds(partial(work, tile)) for tile in tried]
