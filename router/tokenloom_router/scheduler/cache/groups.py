"""One sequence's block table in one cache group. Each kind of group has its own rules for hits, growth and release."""

from collections.abc import Sequence

from tokenloom_common.cache import BLOCK_TOKENS, CacheGroup, blocks_for
from tokenloom_router.scheduler.cache.keys import BlockKeys
from tokenloom_router.scheduler.cache.pool import BlockPool


class FullTable:
    """It keeps every block of the sequence."""

    def __init__(self, index: int, pool: BlockPool, keys: BlockKeys) -> None:
        self.index = index
        self.blocks: list[int] = []
        self.first = 0  # It holds no block before this one. Their ids stay in the table, and are never read.
        self.sent = 0  # How many of the blocks the shards know.
        self._pool = pool
        self._keys = keys
        self._tag = index.to_bytes(2)

    def key(self, block: int) -> bytes:
        return self._keys.of_tokens(block) + self._tag

    def longest_hit(self, most: int) -> int:
        """The longest prefix, in blocks and up to `most`, after which this group could go on from the cache."""
        return next((block for block in range(most) if self._pool.find(self.key(block)) is None), most)

    def take_hit(self, length: int) -> None:
        """Fill the table from the cache, for a prefix that is a hit. The caller then has the pool hold the blocks."""
        self.first = self.first_needed(length * BLOCK_TOKENS)
        self.blocks = [0] * self.first + [self._pool.find(self.key(at)) or 0 for at in range(self.first, length)]

    def first_needed(self, computed: int) -> int:
        """The oldest block that the next token reads."""
        return 0

    def wanted(self, tokens: int) -> int:
        """How long the table must be before the next span of a sequence that has so many tokens."""
        return blocks_for(tokens)

    def publish(self, block: int) -> bool:
        """Returns whether the pool lacked it."""
        return block >= self.first and self._pool.publish(self.blocks[block], self.key(block))


class WindowTable(FullTable):
    """It holds the window and the next chunk, however long the prompt is."""

    def __init__(self, index: int, pool: BlockPool, keys: BlockKeys, group: CacheGroup, chunk: int) -> None:
        super().__init__(index, pool, keys)
        assert group.window
        self._group, self._window, self._chunk = group, group.window, chunk
        self.resume_points: Sequence[int] = ()  # The lengths, in blocks, at which a later request is likely to hit.

    def longest_hit(self, most: int) -> int:
        length = block = most
        while block > self.first_needed(length * BLOCK_TOKENS):
            block -= 1
            if self._pool.find(self.key(block)) is None:
                length = block
        return length

    def first_needed(self, computed: int) -> int:
        return max(0, computed - self._window + 1) // BLOCK_TOKENS

    def wanted(self, tokens: int) -> int:
        # It takes its most from the start. A prompt that needed more with each chunk would be admitted, then preempted.
        return min(blocks_for(tokens), self.first + self._group.most_blocks(tokens, self._chunk))

    def release_behind(self, computed: int) -> None:
        """A long prompt passes many blocks. So that they push no others out of the cache, most are evicted first."""
        first = self.first_needed(computed)
        for block in range(self.first, first):
            likely = any(self.first_needed(end * BLOCK_TOKENS) <= block < end for end in self.resume_points)
            self._pool.release([self.blocks[block]], evict_first=not likely)
        self.first = max(self.first, first)


class CrossTable(FullTable):
    """It holds the encoder's source, which is cached whole or not at all."""

    def key(self, block: int) -> bytes:
        return self._keys.of_source(block) + self._tag

    def wanted(self, tokens: int) -> int:
        return blocks_for(self._keys.source_length)

    @property
    def cached(self) -> bool:
        return self.longest_hit(self.wanted(0)) == self.wanted(0)
