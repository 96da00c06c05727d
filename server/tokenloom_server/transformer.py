"""The one transformer, as one rank runs it."""

from collections.abc import Sequence
from itertools import accumulate, chain

from torch import Tensor

from tokenloom_model.architecture import ENCODER
from tokenloom_model.cache_plan import CachePlan
from tokenloom_model.sharding import length, split_features
from tokenloom_server.adapters import Adapters
from tokenloom_server.backends.interface import Span
from tokenloom_server.heads.logits import LogitsHead
from tokenloom_server.layers.hidden_states import HiddenStates
from tokenloom_server.layers.recorder import Rank
from tokenloom_server.layers.stack import Stack
from tokenloom_server.vision.inputs import ImageInputs, Tiles
from tokenloom_server.weights import Weights


class Transformer:
    """A decoder and its head, behind an encoder if the model has one."""

    def __init__(
        self,
        weights: Weights,
        rank: Rank,
        cache: CachePlan,
        vocab_size: int,
        keeps_hidden: bool = False,
        images: ImageInputs | None = None,
    ) -> None:
        """`vocab_size` is the served model's. One that `keeps_hidden` can have a `DraftHead`."""
        model, exchange = weights.architecture, rank.exchange
        self.vocab_size, self.cache_groups = model.vocab_size, len(cache.groups)
        self.images, self.recurrent = images, rank.limits.state_slots > 0
        hidden, vocabulary = (
            split_features(size, exchange.ranks)[exchange.rank] for size in (model.hidden, model.vocab_size)
        )
        embedding = head = weights.matrix({"head": vocabulary})
        # Several ranks cut a tied table in two directions, so only a lone rank can keep one copy.
        if exchange.ranks > 1 or not weights.head_is_embedding:
            embedding = weights.table("embedding", model.vocab_size, hidden, rank.cpu_embedding)

        self._decoder = Stack(model, weights, rank, embedding, cache, True, keeps_hidden)
        self.tables, self.hidden = (embedding, head), HiddenStates(rank, length(hidden)) if keeps_hidden else None
        self._encoder = None
        if model.encoder:
            own = cache.of_encoder(model.encoder)
            self._encoder = Stack(model.encoder, weights.under(ENCODER), rank, embedding, own, causal=False)
            self._encoder.feed(self._decoder)
        self.adapters = Adapters(weights, rank.backend)
        self._head = LogitsHead(weights, rank, head, self._decoder.residual, vocab_size)

    def encode(self, tokens: list[int], spans: Sequence[Span]) -> None:
        """Fill the blocks of these sources. A `forward` must come before the next call, as it holds the gathers."""
        assert self._encoder
        self._encoder.run(tokens, spans, self.adapters.virtual_tokens)

    def forward(self, tokens: list[int], spans: Sequence[Span], answered: int, tiles: Sequence[Tiles] = ()) -> None:
        """Only rows of the first `answered` spans can then have logits. `tiles` has an entry for each span."""
        virtual_tokens = {} if self._encoder else self.adapters.virtual_tokens
        if images := self.images:
            self._decoder.look_up(images.with_stand_ins(tokens, spans, tiles), spans, virtual_tokens)
            images.fill(self._decoder, spans, tiles)
            pieces = images.split(spans, tiles)
            self._decoder.compute(tokens, list(chain(*pieces)), sum(map(len, pieces[:answered])))
        else:
            self._decoder.run(tokens, spans, virtual_tokens, answered)
        if self.hidden:
            self.hidden.store(self._decoder.hidden, spans)

    def logits(self, rows: list[int]) -> Tensor:
        """The logits for up to `Backend.logit_rows` rows of the last `forward`, in the buffer's first rows."""
        return self._head.run(rows)


class DraftHead:
    """Guesses the token after next. A token's row is at the position before its own, whose hidden state it joins."""

    def __init__(self, weights: Weights, rank: Rank, cache: CachePlan, served: Transformer) -> None:
        assert served.hidden
        (embedding, head), self._hidden, self.vocab_size = served.tables, served.hidden, served.vocab_size
        self._stack = Stack(weights.architecture, weights, rank, embedding, cache, causal=True, keeps_hidden=True)
        self._head = LogitsHead(weights, rank, head, self._stack.residual, self.vocab_size)

    def forward(self, tokens: list[int], spans: Sequence[Span], answered: int, tiles: Sequence[Tiles] = ()) -> None:
        """No span may start at 0. Each answered one ends beyond what the served model has computed."""
        earlier = [span._replace(start=span.start - 1) for span in spans]
        self._hidden.load(self._stack.previous, earlier)
        self._stack.run(tokens, earlier, {})
        if answered:  # For the next draft token, its own hidden state stands in for the served model's.
            lasts = [end - 1 for end in accumulate(span.length for span in spans[:answered])]
            ends = [span._replace(start=span.start + span.length - 1, length=1) for span in spans[:answered]]
            self._hidden.store(self._stack.hidden[lasts], ends)

    def logits(self, rows: list[int]) -> Tensor:
        return self._head.run(rows)
