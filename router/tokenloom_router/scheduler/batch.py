"""The sequences that hold KV blocks, and how they get and lose them."""

from collections import deque

from tokenloom_common.cache import BLOCK_TOKENS, CacheGroup
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.scheduler.cache.observer import CacheObserver
from tokenloom_router.scheduler.cache.pool import BlockPool
from tokenloom_router.scheduler.cache.states import StatePool, StateTable
from tokenloom_router.scheduler.cache.tables import BlockTables
from tokenloom_router.scheduler.cache.tiles import on_wire
from tokenloom_router.scheduler.sequence import Sequence


class Batch:
    """It mirrors what the shards hold, so a restart of theirs takes a new one."""

    def __init__(self, blocks: int, groups: tuple[CacheGroup, ...], chunk: int, paged: bool, states: int) -> None:
        """A span has at most `chunk` known tokens."""
        self.pool = BlockPool(blocks)
        self.states = StatePool(states)
        self.running: dict[int, Sequence] = {}
        self.dropped: list[int] = []  # For the next step to tell the shards.
        # For each step in flight, the sequences that still want its answer. A dropped one computes its part again.
        self.awaiting: deque[dict[int, Sequence]] = deque()
        self._free_slots: list[int] = []
        self._groups, self._chunk, self._paged = groups, chunk, paged
        self._observer: CacheObserver | None = None

    def observe(self, observer: CacheObserver | None) -> None:
        self._observer, self.pool.on_evict = observer, observer.evicted if observer else None
        if observer:
            observer.cleared()

    def needed_blocks(self, sequence: Sequence) -> int:
        """To be admitted."""
        own, source = len(sequence.tokens), len(sequence.request.source)
        return sum(group.most_blocks(source if group.cross else own, self._chunk) for group in self._groups)

    def awaits_state(self, sequence: Sequence) -> bool:
        """Whether the step being planned takes a snapshot that it could start from in the next."""
        most = sequence.reusable // BLOCK_TOKENS
        return any(at <= most and sequence.keys.of_tokens(at - 1) == key for key, at in self.states.unwritten.items())

    def admit(self, step: wire.Step, sequence: Sequence) -> bool:
        """Changes nothing if its blocks do not fit."""
        request, choice = sequence.request, sequence.choice
        states = StateTable(self.states, sequence.keys, len(sequence.tokens)) if self.states.size else None
        tables = BlockTables.find(self.pool, self._groups, self._chunk, sequence.keys, sequence.reusable, states)
        # The most that the prompt will hold is taken now, so that a half-computed prompt does not wait for more.
        shared, missing = tables.held, tables.missing(len(sequence.tokens))
        if not self.pool.fits(shared, sum(missing)) or (states and not states.fits):
            return False
        self.pool.hold(shared)
        if states:
            states.hold()
        tables.extend(self.pool, missing)
        if self._paged:
            tables.publish_source()
        sequence.tables, sequence.computed = tables, tables.hit
        if choice.cached_tokens is None:
            found = 0 if tables.encode else len(request.source) or min(tables.hit, len(request.prompt))
            choice.cached_tokens = max(0, found - request.virtual_tokens)
        sequence.slot = self._free_slots.pop() if self._free_slots else len(self.running)
        self.running[sequence.id] = sequence
        step.admit.add(
            sequence=sequence.id,
            tokens=sequence.tokens,
            prompt_length=len(request.prompt),
            choice=choice.index,
            decoding=b"" if request.pooled else request.decoding_json,
            adapter=request.adapter.id if request.adapter else 0,
            virtual_tokens=0 if request.source else request.virtual_tokens,
            source=request.source,
            encode=tables.encode,
            slot=sequence.slot,
            tiles=map(on_wire, request.tiles),
            second_text=request.pooled.second_text if request.pooled else 0,
            unpooled=request.pooled.unpooled if request.pooled else 0,
        )
        tables.send(step, sequence.id)
        return True

    @property
    def can_grow(self) -> bool:
        """Whether every sequence can have the blocks for its next span."""
        return sum(sum(self._missing(one)) for one in self.running.values()) <= self.pool.available

    def grow(self, sequence: Sequence) -> bool:
        """Find the blocks for its next span."""
        missing = self._missing(sequence)
        return not missing or self._extend(sequence, missing, spare=0)

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Find blocks for draft tokens up to this length, unless another sequence might then lack one for a token."""
        if length <= sequence.tables.covered:
            return True
        spare = (len(self.running) - 1) * len(self._groups)
        return self._extend(sequence, sequence.tables.missing(length, whole=True), spare)

    def _missing(self, sequence: Sequence) -> list[int]:
        end = sequence.computed + sequence.remaining
        return [] if end <= sequence.tables.covered else sequence.tables.missing(end)

    def _extend(self, sequence: Sequence, missing: list[int], spare: int) -> bool:
        if sum(missing) + spare > self.pool.available:
            return False
        sequence.tables.extend(self.pool, missing)
        return True

    def release_behind_windows(self) -> None:
        for sequence in self.running.values():
            sequence.tables.release_behind(sequence.computed)

    def drop(self, sequence: Sequence) -> None:
        if self.running.pop(sequence.id, None):
            self.pool.release(sequence.tables.held)
            if sequence.tables.states:
                sequence.tables.states.release()
            # The shards forget a text themselves when they pool it.
            if not (sequence.request.pooled and sequence.computed == len(sequence.tokens)):
                self.dropped.append(sequence.id)
            sequence.forget_cache()
            self._free_slots.append(sequence.slot)
            for awaiting in self.awaiting:
                awaiting.pop(sequence.id, None)

    def add_span(self, step: wire.Step, sequence: Sequence, count: int) -> None:
        start, end = sequence.computed, sequence.computed + count
        request, carried = sequence.request, end > len(sequence.tokens)
        sample = end >= len(sequence.tokens) and request.max_new_tokens > 0
        tokens = sequence.tokens[start:end] or [0]
        span = step.spans.add(sequence=sequence.id, start=start, tokens=tokens, sample=sample, carried=carried)
        if request.pooled:
            span.pool = end == len(sequence.tokens)
        sequence.tables.send(step, sequence.id)
        if sequence.tables.states:
            sequence.tables.states.plan(span)
        sequence.started = True
        if sequence.choice.unscored:
            span.score = max(0, min(count, len(request.prompt) - 1 - start))
        if sample and sequence.mask:
            span.masks.append(sequence.mask)
        self.awaiting[-1][sequence.id] = sequence
        # Published before they are computed, for later spans of this same step: a layer caches every span's keys
        # and values before any span attends.
        self.count_computed(sequence, end)

    def count_computed(self, sequence: Sequence, end: int) -> None:
        """Draft tokens count only once they are accepted, so none that is rejected is ever shared."""
        sequence.computed = end
        if sequence.tables.states:
            sequence.tables.states.accept_drafts(end)
        self.publish_known(sequence)

    def publish_known(self, sequence: Sequence) -> None:
        """A block that ends in a carried token can be named only when that token has come."""
        if self._paged:
            for block in sequence.tables.publish(min(sequence.computed, len(sequence.tokens))):
                if self._observer:
                    self._observer.stored(sequence, block)

    def find_drafted(self, sequence: Sequence) -> None:
        """Pass over the blocks that the draft model has computed for another sequence."""
        block, last = sequence.draft.computed // BLOCK_TOKENS, (len(sequence.tokens) - 1) // BLOCK_TOKENS
        while block < last and self._draft_blocks(sequence)[block] in self.pool.drafted:
            block += 1
            sequence.draft.computed = block * BLOCK_TOKENS

    def mark_drafted(self, sequence: Sequence, start: int) -> None:
        known = min(sequence.draft.computed, len(sequence.tokens))
        self.pool.drafted.update(self._draft_blocks(sequence)[start // BLOCK_TOKENS : known // BLOCK_TOKENS])

    def _draft_blocks(self, sequence: Sequence) -> list[int]:
        """A draft model keeps all its layers under the first group's block ids, in a cache of its own."""
        return sequence.tables.all[0].blocks

    def add_draft_span(self, step: wire.Step, sequence: Sequence, most: int) -> int:
        """Returns its length."""
        draft, known = sequence.draft, len(sequence.tokens)
        due = sequence.tokens[draft.computed : draft.computed + most] + draft.tokens[max(0, draft.computed - known) :]
        tokens = due[:most]
        mask = draft.masks[-1] if draft.masks else sequence.mask
        step.spans.add(
            sequence=sequence.id,
            start=draft.computed,
            tokens=tokens,
            sample=draft.computed + len(tokens) == known + len(draft.tokens),
            masks=[mask] if mask else [],
            draft_tokens=draft.tokens,
        )
        draft.computed += len(tokens)
        sequence.tables.send(step, sequence.id)
        return len(tokens)
