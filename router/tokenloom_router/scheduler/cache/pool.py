"""The one pool of KV blocks, and the prefix cache."""

from collections import OrderedDict
from collections.abc import Callable, Iterable


class BlockPool:
    """Each block is free, held by sequences, or cached: held by none, and kept until its space is needed."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._free = list(reversed(range(size)))  # A stack, so that memory already touched is used again first.
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._holders: dict[int, int] = {}
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self.drafted: set[int] = set()  # The full blocks that a draft model has computed too.
        self.on_evict: Callable[[bytes], None] | None = None  # Given the block's key.

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def available(self) -> int:
        return len(self._free) + len(self._cached)

    def find(self, key: bytes) -> int | None:
        return self._block_of.get(key)

    def fits(self, shared: Iterable[int], fresh: int) -> bool:
        """Whether it can give `fresh` blocks once the `shared` ones are held."""
        return fresh + sum(block in self._cached for block in shared) <= self.available

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def allocate(self, count: int) -> list[int]:
        blocks = [self._free.pop() if self._free else self._evict() for _ in range(count)]
        self.drafted.difference_update(blocks)
        self.hold(blocks)
        return blocks

    def publish(self, block: int, key: bytes) -> bool:
        """Offer a full block for sharing. Returns False if the pool already had the same tokens."""
        if (other := self._block_of.get(key)) is not None:
            if other not in self._cached:
                return False
            # This block takes its place. The other could be evicted, and leave a gap before the blocks that follow.
            del self._cached[other], self._key_of[other]
            self._free.append(other)
        self._block_of[key] = block
        self._key_of[block] = key
        return other is None

    def release(self, blocks: list[int], evict_first: bool = False) -> None:
        # Last first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._cached[block] = None
                self._cached.move_to_end(block, last=not evict_first)
            else:
                self._free.append(block)

    def discard(self, key: bytes) -> None:
        """Frees its block now, if that is cached."""
        if (block := self.find(key)) is not None and block in self._cached:
            self._cached.move_to_end(block, last=False)
            self._free.append(self._evict())

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_of[key := self._key_of.pop(block)]
        if self.on_evict:
            self.on_evict(key)
        return block
