"""The shapes in which a matrix product may be cut, and which are worth trying for a step."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from triton import cdiv

from tokenloom_server.backends.triton.device import Device


class Tile(NamedTuple):
    columns: int
    rows: int
    depth: int  # For 16-bit values.
    warps: int
    stages: int  # Of loads in flight.
    # Whether it is computed as rows times weights. Otherwise the weights take the tensor cores' long side.
    flipped: bool = False

    def constants(self, dtype: torch.dtype, device: Device) -> dict[str, int]:
        depth = self.depth * 2 // dtype.itemsize
        stages = min(self.stages, (device.shared_memory - 1024) // ((self.columns + self.rows) * self.depth * 2))
        shape = {"COLUMNS": self.columns, "ROWS": self.rows, "DEPTH": depth, "FLIPPED": self.flipped}
        return shape | {"num_warps": self.warps, "num_stages": stages}

    def programs(self, rows: int, outputs: int) -> int:
        return cdiv(rows, self.rows) * cdiv(outputs, self.columns)  # type: ignore[no-any-return]


# Its bits are the right ones. Any other tile is used only on a device where it is seen to give the same.
PLAIN = Tile(64, 64, 128, 4, 4, True)
# A start times the others, so a poor one costs only its compilation.
# Few rows are bound by memory, and want many bytes in flight. Many are bound by arithmetic, and want a large tile.
THIN = Tile(64, 16, 128, 4, 5)
LARGE = Tile(128, 128, 64, 8, 4, True)
_ALL = (
    *(Tile(16, 16, 256, 2, 6, True), Tile(32, 16, 256, 4, 4), THIN),
    *(Tile(32, 32, 256, 4, 5), Tile(64, 32, 128, 4, 4)),
    *(Tile(16, 64, 256, 4, 5, True), Tile(32, 64, 256, 4, 4, True), PLAIN),
    *(Tile(64, 128, 128, 4, 4, True), LARGE, Tile(256, 128, 64, 8, 4, True)),
)
# Steps fall into these classes, by their most rows. Each class has its tile.
CLASSES = 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 1 << 30
_TRIED = 4


def candidates(dtype: torch.dtype, quantized: bool = False) -> list[Tile]:
    if dtype == torch.float32:  # Each step in depth then takes three products, so the depth shows in the bits.
        return [PLAIN]
    if quantized:  # Only in these do widened weights pass through shared memory. In registers they stall the pipeline.
        return [one for one in _ALL if one.flipped and one.rows >= PLAIN.rows and one.columns <= LARGE.columns]
    return list(_ALL)


def shortlist(tiles: Sequence[Tile], fewest_rows: int, most_rows: int, outputs: int, processors: int) -> list[Tile]:
    """The likeliest first: the largest of those that their rows half fill, and that leave few processors idle."""
    fitting = [one for one in tiles if one.rows < 2 * max(most_rows, min(one.rows for one in tiles))]
    enough = min(max(one.programs(fewest_rows, outputs) for one in fitting), 0.95 * processors)
    filling = [one for one in fitting if one.programs(fewest_rows, outputs) >= enough]
    return sorted(filling, key=lambda one: (-one.rows * one.columns, -one.rows))[:_TRIED]


def for_runs(most_rows: int, quantized: bool) -> Tile:
    if most_rows > PLAIN.rows:
        return LARGE
    return THIN if most_rows <= THIN.rows and not quantized else PLAIN
