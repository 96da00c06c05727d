"""A step's spans, as the kernels read them from one fixed buffer."""

from array import array
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_server.gpu.device import Device
from tokenloom_server.gpu.kernels.attention import QUERIES, TILE
from tokenloom_server.gpu.kernels.product import RUN
from tokenloom_server.gpu.tiles import PLAIN
from tokenloom_server.ops.interface import Span

Ints: TypeAlias = NDArray[np.int32]


class Shape(NamedTuple):
    """All that a launch may depend on. The rest is in the buffer, so one graph serves every step of a shape."""

    rows: int
    tiles: int = 0  # Of attention's queries.
    runs: int = 0  # Of rows that share an adapter.

    @classmethod
    def largest(cls, rows: int, group: int, adapted: bool) -> "Shape":
        """It holds any step of so many rows. `group` is the query heads for each KV head."""
        return cls(rows, rows * -(-group // QUERIES.value), rows * adapted)

    def starts(self) -> list[int]:
        """Of each section. A pointer that was aligned otherwise would have a kernel compiled anew."""
        starts = [0]
        for size in *[self.rows] * 4, self.tiles * TILE.value, self.runs * RUN.value:
            starts.append(starts[-1] + -(-size // 4) * 4)
        return starts


class Sections(NamedTuple):
    """The first four have an entry for each row."""

    positions: Tensor
    slots: Tensor  # In the cache, or -1.
    source_lengths: Tensor
    adapters: Tensor  # Places among each matrix's descriptors, or 0.
    tiles: Tensor
    runs: Tensor
    tables: Tensor  # Each span's blocks, and then its source's.


class Batch:
    def __init__(self, device: Device, rows: int, table_entries: int, adapters: Mapping[int, int]) -> None:
        """`adapters` has each one's place."""
        self._device, self._adapters = device, adapters
        size = Shape(rows, 4 * rows, rows).starts()[-1] + table_entries
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self._staged: tuple[tuple[list[Span], int | None, int], Shape] | None = None
        self.blocks = 0  # In each cache.

    def sections(self, shape: Shape) -> Sections:
        return Sections(*self._buffer.tensor_split(shape.starts()[1:]))

    def stage(self, spans: Sequence[Span], padded_rows: int | None, group: int) -> Shape:
        """The programs of one step mostly have the same spans, which are then copied once."""
        key = list(spans), padded_rows, group
        if not (self._staged and self._staged[0] == key):
            self._staged = key, self._stage(*key)
        return self._staged[1]

    def stage_padding(self, shape: Shape) -> None:
        self._staged = None
        self._upload(shape, 0)

    def _stage(self, spans: list[Span], padded_rows: int | None, group: int) -> Shape:
        facts = [
            (one.start, one.length, one.source_length, self._adapters.get(one.adapter, 0), len(one.blocks))
            for one in spans
        ]
        start, length, source_length, adapter, blocks = np.array(facts, np.int32).reshape(-1, 5).T
        lists = [array("i", one.blocks) + array("i", one.source_blocks) for one in spans]
        tables = np.frombuffer(b"".join(lists), np.int32)
        entries = np.array([len(one) for one in lists], np.int32)
        first_row, table = length.cumsum() - length, entries.cumsum() - entries
        if (start + length > blocks * BLOCK_TOKENS).any() or (source_length > (entries - blocks) * BLOCK_TOKENS).any():
            raise ValueError("a span is outside its blocks")
        if tables.max(initial=-1) >= self.blocks:
            raise ValueError("a block is outside the KV cache")

        span, offset = _pieces(length, 1)
        positions = start[span] + offset
        slots = tables[table[span] + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        by_row = positions, slots, source_length[span], adapter[span]
        span, first_query = _pieces(length * group, QUERIES.value)
        of_span = np.stack([first_row, length, start, table, source_length, table + blocks], axis=1)
        tiles = np.column_stack([first_query, of_span[span]])[::-1]  # A prompt's last tiles take longest.
        runs = _runs(by_row[-1]) if adapter.any() else np.zeros(0, np.int32)

        shape = Shape(len(positions), len(tiles), len(runs))
        if padded_rows is not None:
            shape = Shape.largest(padded_rows, group, bool(len(runs)))
        self._upload(shape, len(tables), *by_row, tiles, runs, tables)
        return shape

    def _upload(self, shape: Shape, table_entries: int, *sections: Ints) -> None:
        starts = shape.starts()
        staged = np.zeros(starts[-1] + table_entries, np.int32)
        staged[starts[1] : starts[2]] = -1
        for at, section in zip(starts, sections, strict=False):
            staged[at : at + section.size] = section.ravel()
        self._device.upload(torch.from_numpy(staged), self._buffer[: len(staged)])


def _pieces(sizes: Ints, most: int) -> tuple[Ints, Ints]:
    """Cuts each size into pieces. Returns which size each is of, and where in it it starts."""
    counts = -(-sizes // most)
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
    return owners, (np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]) * most


def _runs(adapters: Ints) -> Ints:
    edges = np.flatnonzero(np.diff(adapters, prepend=-1, append=-1)).astype(np.int32)
    owner, offset = _pieces(np.diff(edges), PLAIN.rows)
    runs = np.column_stack([edges[owner] + offset, edges[owner + 1], adapters[edges[owner]]])
    return np.compress(runs[:, 2] > 0, runs, axis=0)
