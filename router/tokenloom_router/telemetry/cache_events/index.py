"""The prefix cache as subscribers should see it, and the events that they still lack."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, repeat
from typing import Any, NamedTuple

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_router.requests.request import Request
from tokenloom_router.scheduler.sequence import Sequence
from tokenloom_router.telemetry.cache_events.masks import Masks, packed, unpacked

Event = list[Any]

_MEDIUM = "GPU"  # On any device. To llm-d, another medium is a slower copy.
_LEAST_BACKLOG = 4096


class _Prompt(NamedTuple):
    """What all the blocks of one chain have in common."""

    adapter_id: int | None
    adapter_name: str | None
    shown_salt: str


@dataclass(slots=True, eq=False, repr=False)
class _Block:
    hash: int
    parent: "_Block | None"
    prompt: _Prompt
    mask: bytes
    shown_ids: bytes
    copies: int = 0  # In the pool. With none, it is here only because a block that follows it is.
    children: int = 0


_Change = tuple[bool, _Block]  # True if it is stored, and False if it is removed.


class CacheIndex:
    """A `CacheObserver`. It differs from the pool in two ways, which both follow from how llm-d reads events.

    llm-d has one entry for blocks that it cannot tell apart, such as two tenants' copies of a prompt, and the removal
    of either would delete it. So such copies are one block here.

    llm-d drops a block whose parent it lacks. So evicted ancestors are kept, to be stored and removed again around it.
    """

    def __init__(self, secret: str | None, plain_tokens: bool, on_change: Callable[[], None]) -> None:
        self._masks = Masks(secret.encode() if secret else secrets.token_bytes())
        self._masked_tokens, self._plain_tokens = bool(secret), plain_tokens
        self._on_change = on_change
        self.model = ""
        self._blocks: dict[int, _Block] = {}  # By hash, each after its parent.
        self._by_key: dict[bytes, _Block] = {}  # By the pool's keys.
        self._whole: Iterator[_Change] | None = None  # The rest of the whole index, while that is being sent.
        self._backlog: deque[_Change] | None = None  # The changes since. None: subscribers need the whole index.

    def stored(self, sequence: Sequence, block: int) -> None:
        start, parent = block, None
        while start and not (parent := self._by_key.get(sequence.tables.key(start - 1))):
            start -= 1
        absent = []
        for at in range(start, block + 1):
            parent = self._block_after(parent, sequence.request, packed(sequence.tokens, at))
            absent += [] if parent.copies else [parent]
        assert parent
        self._by_key[sequence.tables.key(block)] = parent
        parent.copies += 1
        if parent.copies == 1:
            self._note(True, absent)
            self._note(False, absent[:-1])

    def evicted(self, key: bytes) -> None:
        if not (block := self._by_key.pop(key, None)):
            return
        block.copies -= 1
        if not block.copies:
            self._note(False, [block])
        while block and not (block.copies or block.children):
            del self._blocks[block.hash]
            if block := block.parent:
                block.children -= 1

    def cleared(self) -> None:
        self._blocks, self._by_key = {}, {}
        self.start_over()

    def start_over(self) -> None:
        """The next events clear the subscribers' index, and fill it again."""
        self._whole = self._backlog = None
        self._on_change()

    @property
    def all_taken(self) -> bool:
        return self._backlog is not None and not (self._backlog or self._whole)

    def take_events(self, most: int) -> list[Event]:
        """The oldest that were not taken yet, for up to `most` blocks."""
        events: list[Event] = []
        if self._backlog is None:
            blocks = list(self._blocks.values())
            evicted = [block for block in blocks if not block.copies]
            self._whole, self._backlog = chain(zip(repeat(True), blocks), zip(repeat(False), evicted)), deque()
            events.append(["AllBlocksCleared"])
        changes = list(islice(self._whole or (), most))
        if len(changes) < most:
            self._whole = None
            changes += [self._backlog.popleft() for _ in range(min(most - len(changes), len(self._backlog)))]
        runs: list[tuple[bool, list[_Block]]] = []
        for stored, block in changes:
            if runs and runs[-1][0] == stored and (not stored or runs[-1][1][-1] is block.parent):
                runs[-1][1].append(block)
            else:
                runs.append((stored, [block]))
        return events + [_stored(blocks) if stored else _removed(blocks) for stored, blocks in runs]

    def _block_after(self, parent: _Block | None, request: Request, tokens: bytes) -> _Block:
        if parent:
            prompt, before = parent.prompt, parent.mask
        else:
            adapter, salt = request.adapter, request.cache_salt if self._plain_tokens else ""
            prompt = _Prompt(adapter.id, adapter.contents.name, salt) if adapter else _Prompt(None, None, salt)
            # llm-d knows no tenants. Where it could match nothing anyway, theirs are kept apart.
            tenant = "" if self._masked_tokens or self._plain_tokens else request.tenant
            before = self._masks.root(tenant, request.cache_salt, request.source)
        mask = self._masks.of_block(before, tokens)
        hash = self._masks.block_hash(mask, prompt.adapter_name or self.model)
        if not (block := self._blocks.get(hash)):
            shown = tokens if self._plain_tokens else mask if self._masked_tokens else b""
            block = self._blocks[hash] = _Block(hash, parent, prompt, mask, shown)
            if parent:
                parent.children += 1
        return block

    def _note(self, stored: bool, blocks: list[_Block]) -> None:
        if self._backlog is None or not blocks:
            return
        self._backlog.extend((stored, block) for block in blocks)
        if len(self._backlog) > _LEAST_BACKLOG + 2 * len(self._blocks):  # The whole index is then less to send.
            self._whole = self._backlog = None
        self._on_change()


def _stored(blocks: list[_Block]) -> Event:
    parent, prompt = blocks[0].parent, blocks[0].prompt
    hashes, ids = [block.hash for block in blocks], [id for block in blocks for id in unpacked(block.shown_ids)]
    extra_keys = [[prompt.shown_salt], *[None] * (len(blocks) - 1)] if prompt.shown_salt and not parent else None
    contents = hashes, parent and parent.hash, ids, BLOCK_TOKENS
    return ["BlockStored", *contents, prompt.adapter_id, _MEDIUM, prompt.adapter_name, extra_keys]


def _removed(blocks: list[_Block]) -> Event:
    return ["BlockRemoved", [block.hash for block in blocks], _MEDIUM]
