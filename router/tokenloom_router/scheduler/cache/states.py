"""The states of recurrent layers: one slot for each running sequence, and snapshots in the rest.

A state cannot be rewound, so a prefix hit needs a snapshot of it at the prefix's end. Taking one copies nothing: a span
saves its state to a slot of its own, and the next reads from there.
"""

from collections import deque
from collections.abc import Collection

from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.scheduler.cache.keys import BlockKeys
from tokenloom_router.scheduler.cache.pool import BlockPool

# Of a reply, the last so many are kept. The next turn may lack its last tokens, such as a stop string.
_REPLY_SNAPSHOTS = 2


class StatePool(BlockPool):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        # The snapshots that the step being planned computes, with their lengths in blocks. Only a later step can read
        # one: a step's spans go through a layer side by side.
        self.unwritten: dict[bytes, int] = {}
        self._in_use: list[int] = []

    def release_after_step(self, slot: int) -> None:
        """No other span of the step being planned may be given a slot that one reads or writes."""
        self._in_use.append(slot)

    def start_step(self) -> None:
        self.release(self._in_use[::-1])
        self._in_use, self.unwritten = [], {}


class StateTable:
    """One sequence's slots."""

    def __init__(self, pool: StatePool, keys: BlockKeys, known: int) -> None:
        """The sequence has `known` tokens so far."""
        self._pool, self._keys = pool, keys
        self._own: list[int] = []  # The one that it may overwrite.
        self._current: list[int] = []  # The one with its latest state, if it has any. That may be a snapshot.
        self._unnamed: dict[int, int] = {}  # Snapshots whose last token is not known yet, by their ends.
        self._drafted: dict[int, int] = {}  # The state after each draft token, by its end.
        self._of_reply: deque[bytes] = deque()
        self._prompt_ends: Collection[int] = ()
        self._known = known

    @property
    def held(self) -> list[int]:
        return [*self._own, *self._current, *self._unnamed.values(), *self._drafted.values()]

    def longest_hit(self, most: int) -> int:
        return next((length for length in range(most, 0, -1) if self._pool.find(self._key(length)) is not None), 0)

    def take_hit(self, length: int, branch: int) -> None:
        """It holds nothing yet. `branch` is where the sequence leaves a known prompt, in blocks."""
        self._current = [self._pool.find(self._key(length)) or 0] if length else []
        # A chat's next turn often differs in the prompt's last few tokens, which open the model's thoughts. So the
        # prompt's snapshot is a block early. For the same reason, a branch just after the hit is not worth one.
        lengths = {self._known // BLOCK_TOKENS - 1, *([branch] if branch > length + 1 else [])}
        self._prompt_ends = sorted(one * BLOCK_TOKENS for one in lengths)

    @property
    def fits(self) -> bool:
        return self._pool.fits(self._current, 1)

    def hold(self) -> None:
        self._pool.hold(self._current)
        self._own = self._pool.allocate(1)

    def release(self) -> None:
        self._pool.release(self.held)

    def plan(self, span: wire.Span) -> None:
        """Says where its state comes from and goes. A snapshot is left out if no slot is spare."""
        start, end = span.start, span.start + len(span.tokens)
        ends = [at for at in self._prompt_ends if start < at <= end]
        ends = [at for at in ends if self._pool.find(self._key(at // BLOCK_TOKENS)) is None]
        if end >= self._known and end % BLOCK_TOKENS == 0:  # Any block may turn out to be a reply's last.
            ends.append(end)
        for at in ends[: self._pool.available]:
            (self._unnamed[at],) = self._pool.allocate(1)
            span.saves.add(end=at, slot=self._unnamed[at])
        if end not in self._unnamed:
            span.saves.add(end=end, slot=self._own[0])
        span.state = self._current[0] if self._current else 0
        self._go_on_from(span.saves[-1].slot)

    def plan_drafts(self, span: wire.Span, count: int) -> int:
        """Before they join the span. Each gets a slot, since any may be the last accepted. Returns how many did."""
        slots = self._pool.allocate(min(count, self._pool.available))
        self._drafted = dict(enumerate(slots, span.start + len(span.tokens) + 1))
        span.saves.extend(wire.StateSave(end=end, slot=slot) for end, slot in self._drafted.items())
        return len(slots)

    def accept_drafts(self, computed: int) -> None:
        if computed in self._drafted:
            self._go_on_from(self._drafted[computed])
        for end, slot in self._drafted.items():
            if end <= computed and end % BLOCK_TOKENS == 0:
                self._unnamed[end] = slot
            else:
                self._pool.release([slot])
        self._drafted = {}

    def publish(self, tokens: int) -> None:
        """Offer the snapshots of so many first tokens for sharing."""
        for end in [end for end in self._unnamed if end <= tokens]:
            slot, key = self._unnamed.pop(end), self._key(end // BLOCK_TOKENS)
            if (earlier := self._pool.find(key)) is not None:  # It counts as used, since this one would have been new.
                self._pool.hold([earlier])
                self._pool.release_after_step(earlier)
            else:
                self._pool.publish(slot, key)
                self._pool.unwritten[key] = end // BLOCK_TOKENS
                if end >= self._known:
                    self._of_reply.append(key)
            self._pool.release_after_step(slot)
        while len(self._of_reply) > _REPLY_SNAPSHOTS:
            self._pool.discard(self._of_reply.popleft())

    def _go_on_from(self, slot: int) -> None:
        for last in self._current:
            self._pool.release_after_step(last)
        self._current = [slot]
        self._pool.hold(self._current)

    def _key(self, length: int) -> bytes:
        return self._keys.of_tokens(length - 1)
