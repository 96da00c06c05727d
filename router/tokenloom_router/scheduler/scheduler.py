"""Decides what each step computes.

There is no prefill phase and no decode phase: a step closes the gap between each sequence's tokens and
how many of them are computed. Sequences are served strictly in order of arrival, so none is overtaken.
"""

from collections import OrderedDict

from tokenloom_common.config import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.errors import RequestError
from tokenloom_router.formats.matcher import Matcher
from tokenloom_router.scheduler.blocks import BlockPool
from tokenloom_router.scheduler.sequence import Sequence, Update


class Scheduler:
    def __init__(self, pool: BlockPool, prefill_budget: int, window: int | None = None, paged: bool = True) -> None:
        """If the shard's cache is not `paged`, blocks only count its memory: none is shared, and no prompt is cut."""
        self.pool = pool
        self._paged = paged
        self._window = window
        self._prefill_budget = prefill_budget
        # Both oldest first, and everything running is older than everything waiting.
        self._running: dict[int, Sequence] = {}
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._dropped: list[int] = []

    @property
    def idle(self) -> bool:
        return not (self._running or self._waiting or self._dropped)

    @property
    def unmasked(self) -> dict[Sequence, Matcher]:
        """`plan` passes over these, or stops admitting at them, until they have their masks."""
        everyone = *self._running.values(), *self._waiting.values()
        return {one: one.matcher for one in everyone if one.matcher and one.mask is None}

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.id] = sequence

    def release(self, sequence: Sequence) -> None:
        """The one way out, for a sequence that finished, failed or was cancelled. Safe to repeat, and in mid-step."""
        self._waiting.pop(sequence.id, None)
        if self._running.pop(sequence.id, None):
            self.pool.release(sequence.held_blocks)
            sequence.blocks, sequence.source_blocks, sequence.passed = [], [], 0
            self._dropped.append(sequence.id)

    def plan(self) -> wire.Step:
        step = wire.Step()
        budget = self._prefill_budget
        if self._window:
            for sequence in self._running.values():
                self._release_behind_window(sequence, self._window)
        for sequence in list(self._running.values()):
            if sequence.mask is None:
                continue
            new_blocks = self._grow(sequence)
            if new_blocks is None:
                break
            # Decoding is free of the budget, so a long prompt slows running streams but never starves them.
            decoding = sequence.remaining == 1
            count = 1 if decoding else min(sequence.remaining, budget)
            budget -= 0 if decoding else count
            self._add_span(step, sequence, count, new_blocks)

        # Budget is left only if every earlier prompt is fully planned, so the next can share all their blocks.
        # A source cannot be cut, so the last one may go over the budget.
        while self._waiting and budget > 0 and self._admit(step, sequence := next(iter(self._waiting.values()))):
            count = min(sequence.remaining, budget) if self._paged else sequence.remaining
            budget -= count + step.admit[-1].encode * len(sequence.request.source)
            self._add_span(step, sequence, count, sequence.blocks)

        step.drop.extend(self._dropped)
        self._dropped.clear()
        return step

    def commit(self, step: wire.Step, result: wire.Result) -> list[tuple[Sequence, Update | RequestError]]:
        events: list[tuple[Sequence, Update | RequestError]] = []
        for span, outcome in zip(step.spans, result.spans, strict=True):
            sequence = self._running.get(span.sequence)
            if sequence is None:  # Cancelled while the step ran.
                continue
            try:
                event: Update | RequestError | None = sequence.accept(outcome)
            except RequestError as error:
                event = error
            if event is None:
                continue
            if isinstance(event, RequestError) or event.finish:
                self.release(sequence)
            events.append((sequence, event))
        return events

    def _release_behind_window(self, sequence: Sequence, window: int) -> None:
        """Their ids stay in the table, here and on the shards, where attention never reads them again."""
        passed = max(0, sequence.computed - window + 1) // BLOCK_TOKENS
        self.pool.release(sequence.blocks[sequence.passed : passed])
        sequence.passed = passed

    def _grow(self, sequence: Sequence) -> list[int] | None:
        """Find blocks for its newest token, preempting the youngest sequences. None if it was preempted itself.

        The oldest never is: validation admits only what could finish alone in an empty pool.
        """
        while sequence.id in self._running:
            if not sequence.missing_blocks:
                return []
            if (blocks := self.pool.acquire([], sequence.missing_blocks)) is not None:
                sequence.blocks += blocks
                return blocks
            self._preempt(next(reversed(self._running.values())))
        return None

    def _preempt(self, sequence: Sequence) -> None:
        self.release(sequence)
        sequence.computed = 0
        if sequence.scored and sequence.unscored:
            del sequence.scored[1:]
        self._waiting[sequence.id] = sequence
        self._waiting.move_to_end(sequence.id, last=False)

    def _admit(self, step: wire.Step, sequence: Sequence) -> bool:
        if sequence.mask is None:
            return False
        request, source_keys = sequence.request, sequence.source_keys()
        # Leave one token uncached: sampling needs its logits. Scoring needs them all.
        reusable = 0 if sequence.unscored else (len(sequence.tokens) - 1) // BLOCK_TOKENS
        shared = self.pool.find(map(sequence.key, range(reusable)))
        cached_source = self.pool.find(source_keys)
        if encode := len(cached_source) < len(source_keys):
            cached_source = []  # A part is of no use: the encoder writes them all.
        # Blocks for the whole prompt are taken now, so a half-computed prompt never waits for more.
        fresh = sequence.missing_blocks - len(shared)
        blocks = self.pool.acquire(shared + cached_source, fresh + len(source_keys) - len(cached_source))
        if blocks is None:
            return False
        source = slice(len(shared), len(shared) + len(source_keys))
        sequence.blocks, sequence.source_blocks = blocks[: source.start] + blocks[source.stop :], blocks[source]
        for block, key in zip(sequence.source_blocks, source_keys, strict=True):
            self._publish(block, key)
        sequence.computed = len(shared) * BLOCK_TOKENS
        if sequence.cached_tokens is None:
            found = 0 if encode else len(request.source) or sequence.computed
            sequence.cached_tokens = max(0, found - request.virtual_tokens)
        self._running[sequence.id] = self._waiting.pop(sequence.id)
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
        )
        return True

    def _add_span(self, step: wire.Step, sequence: Sequence, count: int, new_blocks: list[int]) -> None:
        start, end = sequence.computed, sequence.computed + count
        sample = end == len(sequence.tokens) and sequence.request.max_new_tokens > 0
        step.spans.add(
            sequence=sequence.id,
            start=start,
            tokens=sequence.tokens[start:end],
            new_blocks=new_blocks,
            score=min(count, sequence.unscored),
            sample=sample,
            mask=sequence.mask if sample else b"",
        )
        sequence.computed = end
        # Published before they are computed, for later spans of this same step: a layer caches every span's keys
        # and values before any span attends.
        for block in range(start // BLOCK_TOKENS, end // BLOCK_TOKENS):
            self._publish(sequence.blocks[block], sequence.key(block))

    def _publish(self, block: int, key: bytes) -> None:
        if self._paged:
            self.pool.publish(block, key)
