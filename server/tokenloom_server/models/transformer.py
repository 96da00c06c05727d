"""The one transformer, as one rank runs it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tokenloom_common.config import Limits
from tokenloom_server.adapters import Adapters
from tokenloom_server.exchange import Exchange
from tokenloom_server.models.description import ENCODER, Architecture
from tokenloom_server.models.stack import Stack
from tokenloom_server.ops.interface import Backend, Span
from tokenloom_server.sharding import split_features
from tokenloom_server.weights import Weights

_NEVER = -1e30  # A logit. The sampler refuses a row with an infinite one.


class Transformer:
    """A decoder and its head, behind an encoder if the model has one."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        exchange: Exchange,
        limits: Limits,
        vocab_size: int,
        cpu_embedding: bool = False,
    ) -> None:
        """`vocab_size` is the served model's. A draft model may pad the same vocabulary to another size."""
        self.vocab_size = architecture.vocab_size
        hidden_parts = split_features(architecture.hidden, exchange.ranks)
        vocabulary_parts = split_features(architecture.vocab_size, exchange.ranks)
        hidden, vocabulary = hidden_parts[exchange.rank], vocabulary_parts[exchange.rank]
        embedding = head = weights.matrix({"head": vocabulary})
        # Several ranks cut a tied table in two directions, so only a lone rank can keep one copy.
        if exchange.ranks > 1 or not weights.tied:
            embedding = weights.matrix({"embedding": slice(0, architecture.vocab_size)}, hidden, on_host=cpu_embedding)

        common = backend, exchange, limits, embedding
        self._decoder = Stack(architecture, weights, *common, causal=True)
        self._encoder = None
        if architecture.encoder:
            self._encoder = Stack(architecture.encoder, weights.under(ENCODER), *common, causal=False)
            self._encoder.feed(self._decoder)
        self.adapters = Adapters(weights, backend)

        self._head = ops = backend.program()
        selected = exchange.buffer(backend.logit_rows, architecture.hidden, torch.float32, gathered=True)
        normed = exchange.buffer(backend.logit_rows, architecture.hidden, backend.operand_dtype)
        whole = exchange.buffer(backend.logit_rows, max(vocab_size, self.vocab_size), torch.float32, gathered=True)
        whole[:, self.vocab_size :] = _NEVER
        self._logits, logits = whole[:, :vocab_size], whole[:, vocabulary]
        ops.select(self._decoder.residual[:, hidden], selected[:, hidden])
        # This gather also holds the other ranks back until rank 0 has sampled the previous logits.
        exchange.gather(ops, selected, hidden_parts)
        ops.norm(selected, weights.norm("final_norm"), normed)
        ops.linear(normed, head, logits)
        if architecture.logit_scale != 1:
            ops.scale(logits, logits, architecture.logit_scale)
        if architecture.logit_cap:
            ops.soft_cap(logits, architecture.logit_cap)
        exchange.gather(ops, whole, vocabulary_parts)

    def encode(self, tokens: list[int], spans: Sequence[Span]) -> None:
        """Fill the blocks of these sources. A `forward` must come before the next call, as it holds the gathers."""
        assert self._encoder
        self._encoder.run(tokens, spans, self.adapters.virtual_tokens)

    def forward(self, tokens: list[int], spans: Sequence[Span], answered: int) -> None:
        """Only rows of the first `answered` spans can then have logits."""
        self._decoder.run(tokens, spans, {} if self._encoder else self.adapters.virtual_tokens, answered)

    def logits(self, rows: list[int]) -> Tensor:
        """The logits for up to `Backend.logit_rows` rows of the last `forward`, in the buffer's first rows."""
        self._head.run(rows)
        return self._logits
