"""One choice of one request, as the scheduler sees it: its tokens, and the blocks that cache them."""

from collections.abc import Iterable, Iterator

from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_router.output.choice import Choice, Finish, Update
from tokenloom_router.scheduler.cache.keys import BlockKeys
from tokenloom_router.scheduler.cache.tables import BlockTables
from tokenloom_router.scheduler.speculation.draft import Draft


class Sequence:
    def __init__(self, id: int, choice: Choice, age: int | None = None) -> None:
        """`age` is the id of an older sequence whose place in line it takes."""
        self.id = id
        self.choice = choice
        self.request = request = choice.request
        self.rank = request.priority, age or id, id  # Among its tenant's sequences, the lowest goes first.
        self.tokens = request.prompt + choice.resumed
        self.keys = BlockKeys(
            request.cache_scope, request.source, self.tokens, [(tile.start, tile.key) for tile in request.tiles]
        )
        self.draft = Draft()
        # Whether it can draw before the router has seen its last token. Masks and longer bans depend on that.
        longer_bans = request.decoding.no_repeat_ngram_size or any(len(one) > 1 for one in request.decoding.bad_words)
        self.carries = not (request.grammar or longer_bans or (request.reading and request.reading.cap))
        self._longest = len(request.prompt) + request.max_new_tokens
        self.held: wire.Token | None = None  # A token that was drawn, and waits for a slow grammar to take it.
        # These hold while it runs.
        self.tables = BlockTables()
        self.computed = 0  # Tokens whose KV exists, or will when the steps in flight end.
        self.started = False  # Whether it has had a span since it was admitted.
        self.slot = 0

    @property
    def mask(self) -> bytes | None:
        return self.choice.mask

    @property
    def remaining(self) -> int:
        """Tokens to compute. A token that a step in flight draws is one, if it is carried and may not be the last."""
        if self.computed < len(self.tokens):
            return len(self.tokens) - self.computed
        return 1 if self.carries and self.computed + 1 < self._longest else 0

    @property
    def reusable(self) -> int:
        """Leave one token uncached: sampling needs its logits. Scoring needs them all."""
        return 0 if self.choice.unscored else len(self.tokens) - 1

    def forget_cache(self) -> None:
        self.tables, self.computed, self.started = BlockTables(), 0, False
        self.draft.clear(0)
        self.choice.restart_scoring()

    def propose(self, tokens: Iterable[int]) -> None:
        """As draft tokens, for as long as more are wanted."""
        draft, thinking = self.draft, self.choice.thinking
        for token in tokens:
            # A token that closes the thoughts needs its mask, so it is never drawn after a draft token.
            if thinking and len(draft.tokens) + 1 >= thinking.free_tokens:
                draft.wanted = len(draft.tokens)
            if len(draft.tokens) < draft.wanted:
                draft.add(token, self.choice.matcher, self.request.decoding.end_ids)

    def accept(self, span: wire.Span, result: wire.SpanResult) -> Iterator[Update]:
        """Take a span's result, token by token. Yields nothing in mid-prompt, and may raise a RequestError."""
        if self._must_hold(span, result):
            self.held, result = result.sampled[0], wire.SpanResult(scored=result.scored)
        yield from self._take(result)
        if not self.request.max_new_tokens and span.start + len(span.tokens) == len(self.tokens):
            yield Update(self.choice.index, "", [], Finish.LENGTH, vector=result.vector)

    def accept_held(self) -> Iterator[Update]:
        result, self.held = wire.SpanResult(sampled=[self.held] if self.held else []), None
        return self._take(result)

    def _must_hold(self, span: wire.Span, result: wire.SpanResult) -> bool:
        matcher = self.choice.matcher
        if not (matcher and matcher.slow_to_advance and result.sampled) or span.draft_tokens:
            return False
        matcher.mask = None  # So that the sequence sits out the steps meanwhile.
        return result.sampled[0].id not in self.request.decoding.end_ids

    def _take(self, result: wire.SpanResult) -> Iterator[Update]:
        for update in self.choice.accept(result):
            self.tokens.append(update.tokens[0].id)
            yield update
