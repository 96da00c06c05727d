"""A step's spans, as the kernels read them from one fixed buffer."""

import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_server.backends.interface import Span
from tokenloom_server.backends.triton.attention_tiles import Ints, Reader, pieces
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels.attention import ENTRY
from tokenloom_server.backends.triton.kernels.product import RUN
from tokenloom_server.backends.triton.kernels.recurrent import SPAN
from tokenloom_server.backends.triton.tiles import PLAIN

_MOST_TILES = 16  # For one row: 256 query heads on one KV head, in tiles of 16.
_WIDE_ROWS = 512
_NO_BLOCKS, _NOTHING = array("i"), np.zeros(0, np.int32)


class Shape(NamedTuple):
    """All that a launch may depend on. The rest is in the buffer, so one graph serves every step of a shape."""

    rows: int
    spans: int = 0
    readers: tuple[Reader, ...] = ()
    entries: tuple[int, ...] = ()  # Of attention's tiles, for each reader.
    runs: int = 0  # Of rows that share an adapter.
    wide: bool = False  # Whether attention's tiles are.
    decoding: bool = False  # Whether every span has one row, which no other span sees.

    @classmethod
    def largest(cls, rows: int, readers: tuple[Reader, ...], adapted: bool) -> "Shape":
        """It holds any step of so many rows."""
        return cls(rows, rows, readers, tuple(one.most_entries(rows) for one in readers), rows * adapted)


class Sections(NamedTuple):
    """The first two, the saves and each of the slots have an entry for each row."""

    positions: Tensor
    adapters: Tensor  # Places among each matrix's descriptors, or 0.
    runs: Tensor
    spans: Tensor
    saves: Tensor  # The slot that the recurrent state after a row goes to, or -1.
    slots: Sequence[Tensor]  # For each cache group. Where a row goes in the cache, or -1.
    entries: Sequence[Tensor]  # For each reader.
    tables: Tensor  # Every span's blocks, group by group.


class Staged(NamedTuple):
    shape: Shape
    # The cache groups whose tables have room for every span, and for every span's source.
    hold_spans: set[int]
    hold_sources: set[int]
    states: float  # The slots that the spans need. Infinite if one does not save its last state.


class Batch:
    def __init__(self, device: Device, rows: int, groups: int, table_entries: int, adapters: Mapping[int, int]) -> None:
        """`groups` counts the cache groups, and `adapters` has each adapter's place."""
        self._device, self._groups, self._adapters = device, groups, adapters
        entries = (rows * _MOST_TILES + 2 * device.processors,) * (groups + 1)
        size = self._starts(Shape(rows, rows, (), entries, rows))[-1] + table_entries
        self._buffer = torch.zeros(size, dtype=torch.int32, device=device.place)
        self._staged: tuple[object, Staged] | None = None
        self.blocks = 0  # In each cache.
        self.readers: tuple[Reader, ...] = ()  # Of all the programs.
        self.recurrent = False  # Whether any program keeps states.
        self.wide_rows = _WIDE_ROWS  # A step with more has wide tiles, unless it is padded or its spans are short.

    def _starts(self, shape: Shape) -> list[int]:
        """Of each section. A pointer that was aligned otherwise would have a kernel compiled anew."""
        sizes = [shape.rows, shape.rows, shape.runs * RUN.value, shape.spans * SPAN.value]
        sizes += [shape.rows] * (1 + self._groups) + [count * ENTRY.value for count in shape.entries]
        return list(accumulate((-(-size // 4) * 4 for size in sizes), initial=0))

    def sections(self, shape: Shape) -> Sections:
        positions, adapters, runs, spans, saves, *rest, tables = self._buffer.tensor_split(self._starts(shape)[1:])
        return Sections(positions, adapters, runs, spans, saves, rest[: self._groups], rest[self._groups :], tables)

    def stage(self, spans: Sequence[Span], padded_rows: int | None) -> Staged:
        """The programs of one step mostly have the same spans, which are then copied once."""
        key = list(spans), padded_rows, self.readers, self.recurrent
        if not (self._staged and self._staged[0] == key):
            self._staged = key, self._stage(key[0], padded_rows)
        return self._staged[1]

    def stage_padding(self, shape: Shape) -> None:
        self._staged = None
        self._upload(shape, 0)

    def _stage(self, spans: list[Span], padded_rows: int | None) -> Staged:
        start, length, source_length, adapters = (
            np.fromiter(map(attrgetter(name), spans), np.int32, len(spans))
            for name in ("start", "length", "source_length", "adapter")
        )
        by_span = list(map(attrgetter("tables"), spans))
        lists = [one[at] if at < len(one) else _NO_BLOCKS for at in range(self._groups) for one in by_span]
        if set(map(type, lists)) != {array}:
            lists = [array("i", one) for one in lists]
        tables = np.frombuffer(b"".join(lists), np.int32)
        if tables.max(initial=-1) >= self.blocks:
            raise ValueError("a block is outside the KV cache")
        sizes = np.fromiter(map(len, lists), np.int32)
        offsets, room = (one.reshape(self._groups, -1) for one in (sizes.cumsum() - sizes, sizes * BLOCK_TOKENS))
        hold_spans, hold_sources = (
            set(np.flatnonzero((room >= needed).all(axis=1)).tolist()) for needed in (start + length, source_length)
        )

        span, offset = pieces(length, 1)
        positions, first_row = start[span] + offset, length.cumsum() - length
        slots = np.full((self._groups, len(positions)), -1, np.int32)
        for at in hold_spans:
            slots[at] = tables[offsets[at, span] + positions // BLOCK_TOKENS] * BLOCK_TOKENS + positions % BLOCK_TOKENS
        places = runs = states = saves = _NOTHING
        if adapters.any():
            places = np.array([self._adapters.get(one, 0) for one in adapters.tolist()], np.int32)[span]
            runs = _runs(places)
        needed = 0.0
        if self.recurrent:
            states, saves, needed = _states(spans, first_row, length)
        wide = padded_rows is None and len(positions) > max(self.wide_rows, 4 * len(spans))
        entries = [
            one.entries(np.array([first_row, length, start, offsets[one.table], source_length], np.int32), wide)
            for one in self.readers
        ]

        shape = Shape(len(positions), len(spans), self.readers, tuple(map(len, entries)), len(runs), wide)
        if padded_rows is not None:
            shape = Shape.largest(padded_rows, self.readers, bool(len(runs)))
        if len(positions) == len(spans) and not _sees_another(tables, slots, self.blocks):
            shape = shape._replace(decoding=True)
        self._upload(shape, len(tables), positions, places, runs, states, saves, *slots, *entries, tables)
        return Staged(shape, hold_spans, hold_sources, needed)

    def _upload(self, shape: Shape, table_entries: int, *sections: Ints) -> None:
        starts = self._starts(shape)
        staged = np.empty(starts[-1] + table_entries, np.int32)
        staged[: starts[-1]] = 0
        staged[starts[4] : starts[5 + self._groups]] = -1
        for at, section in zip(starts, sections, strict=False):
            staged[at : at + section.size] = section.ravel()
        self._device.upload(torch.from_numpy(staged), self._buffer[: len(staged)])


def _sees_another(tables: Ints, slots: Ints, blocks: int) -> bool:
    """Whether a block that is written to is in a second table, as when this step completes a shared prefix."""
    written, marks = slots[slots >= 0] // BLOCK_TOKENS, np.zeros(blocks, bool)
    marks[written] = True
    return int(np.count_nonzero(marks.take(tables))) > len(written)


def _states(spans: Sequence[Span], first_row: Ints, length: Ints) -> tuple[Ints, Ints, float]:
    """The sections of spans and of saves, and the number of slots that they need."""
    states = np.stack([first_row, first_row + length, [one.state if one.start else -1 for one in spans]], axis=1)
    saves = [-1] * int(length.sum())
    for row, one in zip(first_row.tolist(), spans, strict=True):
        for end, slot in one.saves:
            saves[row + end - one.start - 1] = slot
    slots = np.array(saves, np.int32)
    return states, slots, max(slots.max(), states[:, 2].max()) + 1 if slots[states[:, 1] - 1].min() >= 0 else math.inf


def _runs(adapters: Ints) -> Ints:
    edges = np.flatnonzero(np.diff(adapters, prepend=-1, append=-1)).astype(np.int32)
    owner, offset = pieces(np.diff(edges), PLAIN.rows)
    runs = np.column_stack([edges[owner] + offset, edges[owner + 1], adapters[edges[owner]]])
    return np.compress(runs[:, 2] > 0, runs, axis=0)
