"""The one transformer, as one rank runs it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom_common.config import BLOCK_TOKENS, Limits
from tokenloom_server.config import LOGIT_ROWS
from tokenloom_server.exchange import Exchange
from tokenloom_server.models.description import Architecture, Rotary
from tokenloom_server.ops.interface import Attention, Backend, Matrix, Span
from tokenloom_server.sharding import kv_heads_for, length, scaled, split, split_features
from tokenloom_server.weights import Weights


class Transformer:
    """Loads this rank's weights and records two programs: the layers, and the head."""

    def __init__(
        self, architecture: Architecture, weights: Weights, backend: Backend, exchange: Exchange, limits: Limits
    ) -> None:
        self._architecture = architecture
        self._weights = weights
        self._backend = backend
        self._exchange = exchange
        self._limits = limits
        self._rotary = _rotary_table(architecture.rotary, limits.max_total_tokens) if architecture.rotary else None
        self.caches: list[Tensor] = []

        rank, ranks = exchange.rank, exchange.ranks
        self._head_parts = split(architecture.heads, ranks)
        self._hidden_parts = split_features(architecture.hidden, ranks)
        self._mlp_parts = split_features(architecture.mlp, ranks)
        self._heads = self._head_parts[rank]
        self._kv_heads = kv_heads_for(self._heads, architecture)
        self._hidden = self._hidden_parts[rank]

        # A step has its budget of prompt tokens, and one token of each other sequence.
        rows = limits.max_batch_prefill_tokens + limits.max_concurrent_requests
        head_dim, operand = architecture.head_dim, backend.operand_dtype
        self._residual = exchange.buffer(rows, architecture.hidden, torch.float32, gathered=True)
        self._normed = exchange.buffer(rows, architecture.hidden, operand)
        self._qkv = exchange.buffer(rows, (length(self._heads) + 2 * length(self._kv_heads)) * head_dim, torch.float32)
        self._attended = exchange.buffer(rows, architecture.heads * head_dim, operand, gathered=True)
        self._activated = exchange.buffer(rows, architecture.mlp, operand, gathered=True)
        self._logits = exchange.buffer(LOGIT_ROWS, architecture.vocab_size, torch.float32, gathered=True)

        self._body, self._head = backend.program(), backend.program()
        embedding = self._record_embedding()
        for layer in range(architecture.layers):
            self._record_attention(layer)
            self._record_mlp(layer)
        self._record_head(embedding)

    def forward(self, tokens: list[int], spans: Sequence[Span]) -> None:
        self._body.run(tokens, spans)

    def logits(self, rows: list[int]) -> Tensor:
        """The logits for up to LOGIT_ROWS rows of the last `forward`, in the buffer's first rows."""
        self._head.run(rows)
        return self._logits

    def _record_embedding(self) -> Matrix:
        architecture, own = self._architecture, self._residual[:, self._hidden]
        embedding = self._weights.matrix({"embedding": slice(0, architecture.vocab_size)}, inputs=self._hidden)
        self._body.embed(embedding, own)
        if architecture.rotary is None:
            positions = self._weights.matrix({"positions": slice(0, architecture.context)}, inputs=self._hidden)
            self._body.add_positions(positions, own)
        self._exchange.gather(self._body, self._residual, self._hidden_parts)
        return embedding

    def _record_attention(self, layer: int) -> None:
        architecture, ops = self._architecture, self._body
        head_dim, group = architecture.head_dim, architecture.heads // architecture.kv_heads
        queries, keys = scaled(self._heads, head_dim), scaled(self._kv_heads, head_dim)
        blocks = self._limits.max_batch_total_tokens // BLOCK_TOKENS
        self.caches.append(self._backend.kv_cache(blocks, length(self._kv_heads), head_dim))
        attention = Attention(
            cache=self.caches[layer],
            rotary=self._rotary,
            heads=length(self._heads),
            head_dim=head_dim,
            group=group,
            first_head=self._heads.start % group,
            scale=architecture.attention_scales[layer],
        )
        qkv = self._weights.matrix({f"{layer}.query": queries, f"{layer}.key": keys, f"{layer}.value": keys})

        ops.norm(self._residual, self._weights.norm(f"{layer}.attention_norm"), self._normed)
        ops.linear(self._normed, qkv, self._qkv)
        ops.attention(self._qkv, attention, self._attended[:, queries])
        self._exchange.gather(ops, self._attended, [scaled(heads, head_dim) for heads in self._head_parts])
        self._record_residual(self._attended, f"{layer}.output")

    def _record_mlp(self, layer: int) -> None:
        architecture, ops, own = self._architecture, self._body, self._mlp_parts[self._exchange.rank]
        modules = ["gate", "up"] if architecture.gated else ["up"]
        up = self._weights.matrix({f"{layer}.{module}": own for module in modules}, gated=architecture.gated)

        ops.norm(self._residual, self._weights.norm(f"{layer}.mlp_norm"), self._normed)
        ops.linear(self._normed, up, self._activated[:, own], architecture.activation)
        self._exchange.gather(ops, self._activated, self._mlp_parts)
        self._record_residual(self._activated, f"{layer}.down")

    def _record_residual(self, x: Tensor, module: str) -> None:
        self._body.linear(x, self._weights.matrix({module: self._hidden}), self._residual[:, self._hidden], add=True)
        self._exchange.gather(self._body, self._residual, self._hidden_parts)

    def _record_head(self, embedding: Matrix) -> None:
        exchange, ops = self._exchange, self._head
        parts = split_features(self._architecture.vocab_size, exchange.ranks)
        own = parts[exchange.rank]
        # Several ranks cut a tied table in two directions, so only a lone rank can keep one copy.
        head = embedding if self._weights.tied and exchange.ranks == 1 else self._weights.matrix({"head": own})
        selected = exchange.buffer(LOGIT_ROWS, self._architecture.hidden, torch.float32, gathered=True)

        ops.select(self._residual[:, self._hidden], selected[:, self._hidden])
        # This gather also holds the other ranks back until rank 0 has sampled the previous logits.
        exchange.gather(ops, selected, self._hidden_parts)
        normed = exchange.buffer(LOGIT_ROWS, self._architecture.hidden, self._backend.operand_dtype)
        ops.norm(selected, self._weights.norm("final_norm"), normed)
        ops.linear(normed, head, self._logits[:, own])
        exchange.gather(ops, self._logits, parts)


def _rotary_table(rotary: Rotary, positions: int) -> Tensor:
    # The angles are rounded to fp32, as in training. Their cosines are not: fp32 vector routines may round an
    # element differently by its place in the table, and the table's length must not reach the output.
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(rotary.frequencies, np.float32)).astype(float)
    return torch.from_numpy((np.hstack([np.cos(angles), np.sin(angles)]) * rotary.gain).astype(np.float32))
