"""Stand-ins for token ids, which can be compared and not read.

llm-d finds a prompt by its token ids, but does nothing with them except hash them. It gets a request's ids from a URL,
so any numbers will do, as long as that URL and the events give the same ones.
"""

import hashlib
import struct
from collections.abc import Sequence

from tokenloom_common.cache import BLOCK_TOKENS

# As long as BLAKE2b's longest digest.
_BLOCK = struct.Struct(f"<{BLOCK_TOKENS}I")


class Masks:
    def __init__(self, secret: bytes) -> None:
        self._keyed = hashlib.blake2b(key=hashlib.sha256(secret).digest(), digest_size=_BLOCK.size)

    def root(self, *scope: str | Sequence[int]) -> bytes:
        """The parent of a prompt's first block. Prompts have the same masks only within one scope."""
        return self._digest(b"root", repr(scope).encode() if any(scope) else b"")

    def of_block(self, parent: bytes, block: bytes) -> bytes:
        """A whole block is hashed at once. With a mask for each token, a prompt could be guessed token by token."""
        return self._digest(b"mask", parent + block)

    def of_prompt(self, tokens: Sequence[int]) -> list[int]:
        """In the empty scope. Zeros stand for a last block that is not full, since llm-d also counts the tokens."""
        mask, ids = self.root(), list[int]()
        for block in range(len(tokens) // BLOCK_TOKENS):
            mask = self.of_block(mask, packed(tokens, block))
            ids += unpacked(mask)
        return ids + [0] * (len(tokens) - len(ids))

    def block_hash(self, mask: bytes, model: str) -> int:
        # The top bit is set because MessagePack shortens small numbers, and llm-d takes only those of 64 bits.
        return int.from_bytes(self._digest(b"hash", mask + model.encode())[:8]) | 1 << 63

    def _digest(self, purpose: bytes, data: bytes) -> bytes:
        state = self._keyed.copy()
        state.update(purpose + data)
        return state.digest()


def packed(tokens: Sequence[int], block: int) -> bytes:
    return _BLOCK.pack(*tokens[block * BLOCK_TOKENS : (block + 1) * BLOCK_TOKENS])


def unpacked(block: bytes) -> tuple[int, ...]:
    return _BLOCK.unpack(block) if block else ()
