"""One sequence's block tables, one for each cache group."""

from collections.abc import Sequence
from itertools import zip_longest

from tokenloom_common.cache import BLOCK_TOKENS, CacheGroup, blocks_for
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.scheduler.cache.groups import CrossTable, FullTable, WindowTable
from tokenloom_router.scheduler.cache.keys import BlockKeys
from tokenloom_router.scheduler.cache.pool import BlockPool
from tokenloom_router.scheduler.cache.states import StateTable


class BlockTables:
    """Without tables, it stands for a sequence that is not running."""

    def __init__(
        self, tables: Sequence[FullTable] = (), hit: int = 0, encode: bool = False, states: StateTable | None = None
    ) -> None:
        self.all = tables
        self.states = states  # If the model has recurrent layers.
        self.hit = hit  # Tokens that were found cached.
        self.encode = encode  # Whether there is a source that was not.
        self.covered = 0  # Tokens that every table has room for.
        self._growing = [table for table in tables if not isinstance(table, CrossTable)]
        self._windows = [table for table in tables if isinstance(table, WindowTable)]
        self._published = hit // BLOCK_TOKENS
        self._unsent = False

    @classmethod
    def find(
        cls,
        pool: BlockPool,
        groups: Sequence[CacheGroup],
        chunk: int,
        keys: BlockKeys,
        reusable: int,
        states: StateTable | None,
    ) -> "BlockTables":
        """With the longest prefix of at most `reusable` tokens that every group has cached. It holds nothing yet."""
        tables = [_table(index, pool, keys, group, chunk) for index, group in enumerate(groups)]
        crossing = [table for table in tables if isinstance(table, CrossTable)]
        growing = [table for table in tables if table not in crossing]
        whole, agreed = reusable // BLOCK_TOKENS, -1
        length = branch = growing[0].longest_hit(whole)  # With a full group, where this prompt leaves a known one.
        while length != agreed:  # A window may have a long prefix's blocks and lack a shorter one's.
            agreed = length
            for table in growing:
                length = table.longest_hit(length)
            length = states.longest_hit(length) if states else length
        encode = not all(table.cached for table in crossing)
        for table in growing:
            table.take_hit(length)
            if isinstance(table, WindowTable):
                table.resume_points = length, branch, whole
        for table in () if encode else crossing:
            table.take_hit(table.wanted(0))
        if states:
            states.take_hit(length, branch)
        return cls(tables, length * BLOCK_TOKENS, encode, states)

    @property
    def held(self) -> list[int]:
        """Those of the first tokens first."""
        by_position = zip_longest(*([None] * one.first + one.blocks[one.first :] for one in self.all))
        return [block for blocks in by_position for block in blocks if block is not None]

    @property
    def count(self) -> int:
        return sum(len(table.blocks) - table.first for table in self.all)

    def missing(self, tokens: int, whole: bool = False) -> list[int]:
        """The blocks that each table lacks, for the next span of a sequence of so many tokens or for the `whole`."""
        return [
            max(
                0,
                (blocks_for(tokens) if whole and table in self._windows else table.wanted(tokens)) - len(table.blocks),
            )
            for table in self.all
        ]

    def extend(self, pool: BlockPool, missing: list[int]) -> None:
        for table, count in zip(self.all, missing, strict=True):
            table.blocks += pool.allocate(count)
        self.covered = min(len(table.blocks) for table in self._growing) * BLOCK_TOKENS
        self._unsent = True

    def send(self, step: wire.Step, sequence: int) -> None:
        for table in self.all if self._unsent else ():
            if table.sent < len(table.blocks):
                step.new_blocks.add(sequence=sequence, group=table.index, blocks=table.blocks[table.sent :])
                table.sent = len(table.blocks)
        self._unsent = False

    def key(self, block: int) -> bytes:
        """In the first group."""
        return self._growing[0].key(block)

    def publish(self, tokens: int) -> list[int]:
        """Offer the full blocks among so many first tokens for sharing. Returns those that the first group lacked."""
        new = []
        while (self._published + 1) * BLOCK_TOKENS <= tokens:
            for table in self._growing:
                if table.publish(self._published) and table is self._growing[0]:
                    new.append(self._published)
            self._published += 1
        if self.states:
            self.states.publish(tokens)
        return new

    def publish_source(self) -> None:
        for table in self.all:
            for block in range(len(table.blocks)) if isinstance(table, CrossTable) else ():
                table.publish(block)

    def release_behind(self, computed: int) -> None:
        for table in self._windows:
            table.release_behind(computed)


def _table(index: int, pool: BlockPool, keys: BlockKeys, group: CacheGroup, chunk: int) -> FullTable:
    if group.cross:
        return CrossTable(index, pool, keys)
    return WindowTable(index, pool, keys, group, chunk) if group.window else FullTable(index, pool, keys)
