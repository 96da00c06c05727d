"""Accounts for the KV blocks, which the shards hold."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable


def block_key(parent: bytes, tokens: list[int]) -> bytes:
    """Names a full block by all that decides its contents. A strong hash, as callers choose the tokens."""
    return hashlib.blake2b(parent + array("i", tokens).tobytes(), digest_size=16).digest()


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

    @property
    def free(self) -> int:
        return len(self._free)

    @property
    def cached(self) -> int:
        return len(self._cached)

    @property
    def held(self) -> int:
        return len(self._holders)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """The blocks of the longest prefix that is known."""
        blocks = []
        for key in keys:
            if key not in self._block_of:
                break
            blocks.append(self._block_of[key])
        return blocks

    def acquire(self, shared: list[int], fresh: int) -> list[int] | None:
        """Hold the `shared` blocks and `fresh` more, and return them all; or change nothing, if they do not fit."""
        if fresh + sum(block in self._cached for block in shared) > self.free + self.cached:
            return None
        for block in shared:
            self._cached.pop(block, None)
        blocks = shared + [self._free.pop() if self._free else self._evict() for _ in range(fresh)]
        self.drafted.difference_update(blocks[len(shared) :])
        for block in blocks:
            self._holders[block] = self._holders.get(block, 0) + 1
        return blocks

    def publish(self, block: int, key: bytes) -> None:
        """Offer a full block for sharing, unless another already holds the same tokens."""
        if key not in self._block_of:
            self._block_of[key] = block
            self._key_of[block] = key

    def release(self, blocks: list[int]) -> None:
        # Last first, so that a prefix outlives what follows it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._cached[block] = None
            else:
                self._free.append(block)

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        del self._block_of[self._key_of.pop(block)]
        return block
