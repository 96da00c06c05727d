"""Sorts a decoder's layers into cache groups whose blocks are all of one size, so that one pool can serve them.

A block is one row of each of `depth` tensors. The layers of a group each use one of those tensors, and different
groups use the same tensors at different rows. Gemma 3 has five windowed layers to each full one, so with 48 layers it
gets one full group and five windowed ones, of depth 8. Layers that cache less than others share a row.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tokenloom_common.cache import ONE_GROUP, CacheGroup, growing
from tokenloom_model.architecture import Architecture
from tokenloom_model.parts import Attention

_MOST_GROUPS = 12  # Each is one more block table for every sequence.
_FULL_WEIGHT = 8  # In a long sequence, a full group holds many times what a windowed one does.


Row = tuple[Attention, ...]  # Layers whose keys and values lie side by side in one tensor.


class Place(NamedTuple):
    group: int
    tensor: int
    before: Row = ()  # The layers that come first in its row.


@dataclass(frozen=True)
class CachePlan:
    groups: tuple[CacheGroup, ...]  # Any full group is first.
    places: Mapping[str, Place]  # By the prefix of each attention's modules.
    tensors: Sequence[Sequence[Row]]  # For each, the rows that the groups keep in it.

    @property
    def blocks_per_position(self) -> int:
        """The pool has this many blocks for every 16 of its tokens."""
        return len(growing(self.groups))

    def values_per_block_token(self, shards: int, int8: bool = False) -> int:
        return sum(max(_values(row, shards, int8) for row in rows) for rows in self.tensors)

    def of_encoder(self, encoder: Architecture) -> "CachePlan":
        """An encoder is done with a layer's keys before the next layer starts, so one more tensor serves them all."""
        source = next(index for index, group in enumerate(self.groups) if group.cross)
        rows = [(attention,) for attention in encoder.attentions.values()]
        return CachePlan(self.groups, dict.fromkeys(encoder.attentions, Place(source, 0)), [rows])


def plan_cache(architecture: Architecture, draft: bool = False) -> CachePlan:
    """A draft model has all its layers in one group, since it borrows the served model's first block table."""
    own = {prefix: one for prefix, one in architecture.attentions.items() if one.shares is None}
    if not own:
        return CachePlan(ONE_GROUP, {}, [])
    if not architecture.causal:  # It is done with a layer's keys before the next layer starts.
        return CachePlan(ONE_GROUP, dict.fromkeys(own, Place(0, 0)), [[(one,) for one in own.values()]])
    draft |= architecture.reads_whole  # Windows would hold only a chunk.
    widest, by_kind = max(one.cached_values(1) for one in own.values()), dict[CacheGroup, list[dict[str, Attention]]]()
    for prefix, one in own.items():
        rows = by_kind.setdefault(ONE_GROUP[0] if draft else one.cache, [{}])
        if _values((*rows[-1].values(), one), 1) > widest:
            rows.append({})
        rows[-1][prefix] = one
    depth = _depth({kind: len(rows) for kind, rows in by_kind.items()})
    groups, places, tensors = list[CacheGroup](), dict[str, Place](), [list[Row]() for _ in range(depth)]
    for kind in sorted(by_kind, key=lambda kind: (kind.cross, kind.window is not None, -(kind.window or 0))):
        for at, layers in enumerate(by_kind[kind]):
            if at % depth == 0:
                groups.append(kind)
            tensors[at % depth].append(row := tuple(layers.values()))
            places |= {prefix: Place(len(groups) - 1, at % depth, row[:nth]) for nth, prefix in enumerate(layers)}
    places |= {prefix: places[f"{one.shares}."] for prefix, one in architecture.attentions.items() if prefix not in own}
    return CachePlan(tuple(groups), places, tensors)


def _values(row: Row, shards: int, int8: bool = False) -> int:
    return sum(one.cached_values(shards, int8) for one in row)


def _depth(layers: Mapping[CacheGroup, int]) -> int:
    """The one that wastes the least memory on the unused tensors of its groups, and then has the fewest groups."""

    def cost(depth: int) -> tuple[int, int]:
        groups = {kind: -(-count // depth) for kind, count in layers.items()}
        held = sum(count * (1 if kind.window else _FULL_WEIGHT) for kind, count in groups.items())
        return held * depth, sum(groups.values())

    depths = range(1, max(layers.values()) + 1)
    return min((depth for depth in depths if cost(depth)[1] <= max(_MOST_GROUPS, len(layers))), key=cost)
