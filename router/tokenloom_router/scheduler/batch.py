"""The sequences that hold KV blocks, and how they get and lose them."""

from collections import deque

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.scheduler.blocks import BlockPool
from tokenloom_router.scheduler.sequence import Sequence


class Batch:
    """It mirrors what the shards hold, so a restart of theirs takes a new one."""

    def __init__(self, blocks: int, paged: bool) -> None:
        self.pool = BlockPool(blocks)
        self.running: dict[int, Sequence] = {}
        self.dropped: list[int] = []  # For the next step to tell the shards.
        # For each step in flight, the sequences that still want its answer. A dropped one computes its part again.
        self.awaiting: deque[dict[int, Sequence]] = deque()
        self._free_slots: list[int] = []
        self._paged = paged

    def admit(self, step: wire.Step, sequence: Sequence) -> bool:
        """Changes nothing if its blocks do not fit."""
        request, source_keys = sequence.request, sequence.source_keys()
        # Leave one token uncached: sampling needs its logits. Scoring needs them all.
        reusable = 0 if sequence.unscored else (len(sequence.tokens) - 1) // BLOCK_TOKENS
        shared = self.pool.find(map(sequence.key, range(reusable)))
        cached_source = self.pool.find(source_keys)
        if encode := len(cached_source) < len(source_keys):
            cached_source = []  # A part is of no use: the encoder writes them all.
        # Blocks for the whole prompt are taken now, so a half-computed prompt never waits for more.
        blocks = self.pool.acquire(shared + cached_source, sequence.needed_blocks - len(shared) - len(cached_source))
        if blocks is None:
            return False
        source = slice(len(shared), len(shared) + len(source_keys))
        sequence.blocks, sequence.source_blocks = blocks[: source.start] + blocks[source.stop :], blocks[source]
        for block, key in zip(sequence.source_blocks, source_keys, strict=True):
            self._publish(block, key)
        sequence.computed = len(shared) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            found = 0 if encode else len(request.source) or min(sequence.computed, len(request.prompt))
            sequence.cached_tokens = max(0, found - request.virtual_tokens)
        sequence.published = len(shared)
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.running)
        self.running[sequence.id] = sequence
        step.admit.add(
            sequence=sequence.id,
            tokens=sequence.tokens,
            prompt_length=len(request.prompt),
            choice=sequence.choice,
            decoding=request.decoding_json,
            adapter=request.adapter.id if request.adapter else 0,
            virtual_tokens=0 if request.source else request.virtual_tokens,
            source=request.source,
            source_blocks=sequence.source_blocks,
            encode=encode,
            slot=sequence.slot,
        )
        return True

    @property
    def can_grow(self) -> bool:
        """Whether there is a block for each sequence that needs one."""
        if (spare := self.pool.free + self.pool.cached) >= len(self.running):
            return True
        return spare >= sum(one.needs_block for one in self.running.values())

    def grow(self, sequence: Sequence) -> bool:
        """Find a block for its newest token, if that needs one."""
        return not sequence.needs_block or self._extend(sequence, sequence.computed + 1, spare=0)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Find blocks for guesses up to this length, unless another sequence might then lack one for a token."""
        return self._extend(sequence, length, spare=len(self.running) - 1)

    def _extend(self, sequence: Sequence, length: int, spare: int) -> bool:
        missing = -(-length // BLOCK_TOKENS) - len(sequence.blocks)
        if missing <= 0:
            return True
        if missing + spare > self.pool.free + self.pool.cached:
            return False
        sequence.blocks += self.pool.acquire([], missing) or []
        return True

    def release_behind(self, window: int) -> None:
        """Their ids stay in the table, here and on the shards, where attention never reads them again."""
        for sequence in self.running.values():
            passed = max(0, sequence.computed - window + 1) // BLOCK_TOKENS
            self.pool.release(sequence.blocks[sequence.passed : passed])
            sequence.passed = passed

    def drop(self, sequence: Sequence) -> None:
        if self.running.pop(sequence.id, None):
            self.pool.release(sequence.held_blocks)
            sequence.forget_cache()
            self.dropped.append(sequence.id)
            self._free_slots.append(sequence.slot)
            for awaiting in self.awaiting:
                awaiting.pop(sequence.id, None)

    def add_span(self, step: wire.Step, sequence: Sequence, count: int) -> None:
        start, end = sequence.computed, sequence.computed + count
        request, carried = sequence.request, end > len(sequence.tokens)
        sample = end >= len(sequence.tokens) and request.max_new_tokens > 0
        tokens = sequence.tokens[start:end] or [0]
        span = step.spans.add(sequence=sequence.id, start=start, tokens=tokens, sample=sample, carried=carried)
        if sequence.sent_blocks < len(sequence.blocks):
            span.new_blocks.extend(sequence.blocks[sequence.sent_blocks :])
            sequence.sent_blocks = len(sequence.blocks)
        if sequence.unscored:
            span.score = max(0, min(count, len(request.prompt) - 1 - start))
        if sample and sequence.mask:
            span.masks.append(sequence.mask)
        self.awaiting[-1][sequence.id] = sequence
        # Published before they are computed, for later spans of this same step: a layer caches every span's keys
        # and values before any span attends.
        self.count_computed(sequence, end)

    def count_computed(self, sequence: Sequence, end: int) -> None:
        """Guesses count only once they stand, so none that is rejected is ever shared."""
        sequence.computed = end
        self.publish_known(sequence)

    def publish_known(self, sequence: Sequence) -> None:
        """A block that ends in a carried token can be named only when that token has come."""
        while (end := (sequence.published + 1) * BLOCK_TOKENS) <= sequence.computed and end <= len(sequence.tokens):
            self._publish(sequence.blocks[sequence.published], sequence.key(sequence.published))
            sequence.published += 1

    def find_drafted(self, sequence: Sequence) -> None:
        """Pass over the blocks that the draft model has computed for another sequence."""
        block, last = sequence.draft.computed // BLOCK_TOKENS, (len(sequence.tokens) - 1) // BLOCK_TOKENS
        while block < last and sequence.blocks[block] in self.pool.drafted:
            block += 1
            sequence.draft.computed = block * BLOCK_TOKENS

    def add_draft_span(self, step: wire.Step, sequence: Sequence, most: int) -> int:
        """Returns its length."""
        draft, known = sequence.draft, len(sequence.tokens)
        due = sequence.tokens[draft.computed : draft.computed + most] + draft.guesses[max(0, draft.computed - known) :]
        tokens = due[:most]
        mask = draft.masks[-1] if draft.masks else sequence.mask
        step.spans.add(
            sequence=sequence.id,
            start=draft.computed,
            tokens=tokens,
            new_blocks=sequence.blocks[sequence.sent_blocks :],
            sample=draft.computed + len(tokens) == known + len(draft.guesses),
            masks=[mask] if mask else [],
            guesses=draft.guesses,
        )
        draft.computed += len(tokens)
        sequence.sent_blocks = len(sequence.blocks)
        return len(tokens)

    def _publish(self, block: int, key: bytes) -> None:
        if self._paged:
            self.pool.publish(block, key)
