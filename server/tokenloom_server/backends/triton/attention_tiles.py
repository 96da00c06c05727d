"""Cuts a step's queries into the tiles that attention's programs take, and shares a long context among programs."""

from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tokenloom_server.backends.triton.kernels.attention import (
    ENTRY,
    FIRST_QUERY,
    FIRST_ROW,
    PART,
    SHARER,
    SHARERS,
    STRETCH,
)

Ints: TypeAlias = NDArray[np.int32]


class Reader(NamedTuple):
    """Attention layers that share their tiles."""

    table: int
    group: int  # Query heads for each KV head.
    window: int
    queries: int  # In a tile.
    wide_queries: int  # In a tile of a step with long spans.
    shared_queries: int  # The most in a tile that programs share.
    spare_entries: int  # For sharers. So many fill the device.
    places: int  # For the stretches of shared tiles.

    def most_entries(self, rows: int) -> int:
        return rows * -(-self.group // self.queries) + self.spare_entries

    def entries(self, spans: Ints, wide: bool) -> Ints:
        """`spans` has a column for each, with the fields of an entry from FIRST_ROW to SOURCE_LENGTH."""
        _, length, start, _, source_length = spans
        size = self.wide_queries if wide else self.queries
        span, first_query = pieces(length * self.group, size)
        # At least as many as any of a span's tiles reads.
        last, first = np.maximum(start + length, source_length) - 1, np.maximum(start - self.window + 1, 0)
        stretches = (last // STRETCH.value - first // STRETCH.value + 1)[span]
        entries = np.zeros((ENTRY.value, len(span)), np.int32)
        entries[FIRST_QUERY], entries[FIRST_ROW:SHARER], entries[SHARERS] = first_query, spans[:, span], 1
        fair_share = -(-int(stretches.sum()) // max(1, self.spare_entries))
        if stretches.max() > fair_share and not wide:
            live = np.minimum(length[span] * self.group - first_query, size)
            needed = stretches * ((stretches > fair_share) & (live <= self.shared_queries))
            ends = needed.cumsum()
            sharers = np.where((needed > 0) & (ends <= self.places), -(-stretches // fair_share), 1)
            entries[SHARERS], entries[PART] = sharers, ends - needed
            tile, sharer = pieces(sharers, 1)
            entries = entries[:, tile]
            entries[SHARER] = sharer
        return entries.T[::-1]  # The last ones take longest.


def pieces(sizes: Ints, most: int) -> tuple[Ints, Ints]:
    """Cuts each size into pieces. Returns which size each is of, and where in it it starts."""
    if sizes.max() <= most and sizes.all():  # As in every step that only decodes.
        return np.arange(len(sizes), dtype=np.int32), np.zeros_like(sizes)
    counts = -(-sizes // most)
    owners = np.repeat(np.arange(len(sizes), dtype=np.int32), counts)
    return owners, (np.arange(len(owners), dtype=np.int32) - (counts.cumsum() - counts)[owners]) * most
