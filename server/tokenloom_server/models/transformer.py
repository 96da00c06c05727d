"""The one transformer, as one rank runs it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from tokenloom_common.config import BLOCK_TOKENS, Limits
from tokenloom_server.config import LOGIT_ROWS
from tokenloom_server.exchange import Exchange
from tokenloom_server.models.description import Architecture, Experts, Rotary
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
        rotaries = {layer.rotary for layer in architecture.layers}
        self._rotaries = {rotary: _rotary_table(rotary, limits.max_total_tokens) for rotary in rotaries if rotary}

        rank, ranks = exchange.rank, exchange.ranks
        self._head_parts = split(architecture.heads, ranks)
        self._hidden_parts = split_features(architecture.hidden, ranks)
        self._heads = self._head_parts[rank]
        self._kv_heads = kv_heads_for(self._heads, architecture)
        self._hidden = self._hidden_parts[rank]

        self._buffers: dict[str, Tensor] = {}
        self._residual = self._buffer("residual", architecture.hidden, gathered=True)
        self._normed = self._buffer("normed", architecture.hidden, operand=True)
        self._logits = exchange.buffer(LOGIT_ROWS, architecture.vocab_size, torch.float32, gathered=True)

        self._body, self._head = backend.program(), backend.program()
        embedding = self._record_embedding()
        for index in range(len(architecture.layers)):
            self._record_layer(index)
        self._record_head(embedding)

    def forward(self, tokens: list[int], spans: Sequence[Span]) -> None:
        self._body.run(tokens, spans)

    def logits(self, rows: list[int]) -> Tensor:
        """The logits for up to LOGIT_ROWS rows of the last `forward`, in the buffer's first rows."""
        self._head.run(rows)
        return self._logits

    def _buffer(self, name: str, columns: int, operand: bool = False, gathered: bool = False, slots: int = 1) -> Tensor:
        """Made when first asked for, and then shared by every layer."""
        if name not in self._buffers:
            # A step has its budget of prompt tokens, and one token of each other sequence.
            rows = self._limits.max_batch_prefill_tokens + self._limits.max_concurrent_requests
            dtype = self._backend.operand_dtype if operand else torch.float32
            self._buffers[name] = self._exchange.buffer(rows * slots, columns, dtype, gathered)
        return self._buffers[name]

    def _record_embedding(self) -> Matrix:
        model, ops = self._architecture, self._body
        own = (self._branch() if model.embedding_norm else self._residual)[:, self._hidden]
        embedding = self._weights.matrix({"embedding": slice(0, model.vocab_size)}, inputs=self._hidden)
        ops.embed(embedding, own)
        if model.embedding_scale != 1:
            ops.scale(own, own, model.embedding_scale)
        if model.learned_positions:
            ops.add_positions(self._weights.matrix({"positions": slice(0, model.context)}, inputs=self._hidden), own)
        if model.embedding_norm:
            self._record_branch_norm("embedding_norm", add=False)
        self._gather_residual()
        return embedding

    def _record_layer(self, index: int) -> None:
        model = self._architecture
        attended = self._record_attention(index)
        if not model.parallel_residual:
            self._record_addition(attended, f"{index}.output")
            self._gather_residual()
        self._body.norm(self._residual, self._weights.norm(f"{index}.mlp_norm"), self._normed)
        if model.layers[index].sparse and model.experts:
            self._record_experts(index, model.experts)
        else:
            self._record_mlp(index)
        if model.parallel_residual:
            self._record_addition(attended, f"{index}.output")
        self._gather_residual()

    def _record_attention(self, index: int) -> Tensor:
        model, layer, ops = self._architecture, self._architecture.layers[index], self._body
        head_dim, group = model.head_dim, model.heads // model.kv_heads
        queries, keys = scaled(self._heads, head_dim), scaled(self._kv_heads, head_dim)
        blocks = self._limits.max_batch_total_tokens // BLOCK_TOKENS
        attention = Attention(
            cache=self._backend.kv_cache(blocks, length(self._kv_heads), head_dim),
            rotary=self._rotaries[layer.rotary] if layer.rotary else None,
            heads=length(self._heads),
            head_dim=head_dim,
            group=group,
            first_head=self._heads.start % group,
            scale=layer.attention_scale,
            window=layer.window,
            soft_cap=model.attention_cap,
            slopes=model.alibi_slopes[self._heads],
            query_norm=self._weights.norm(f"{index}.query_norm", head_dim) if model.qk_norm else None,
            key_norm=self._weights.norm(f"{index}.key_norm", head_dim) if model.qk_norm else None,
        )
        matrix = self._weights.matrix({f"{index}.query": queries, f"{index}.key": keys, f"{index}.value": keys})
        qkv = self._buffer("qkv", length(queries) + 2 * length(keys))
        attended = self._buffer("attended", model.heads * head_dim, operand=True, gathered=True)

        ops.norm(self._residual, self._weights.norm(f"{index}.attention_norm"), self._normed)
        ops.linear(self._normed, matrix, qkv)
        ops.attention(qkv, attention, attended[:, queries])
        self._exchange.gather(ops, attended, [scaled(heads, head_dim) for heads in self._head_parts])
        return attended

    def _record_mlp(self, index: int) -> None:
        model, parts = self._architecture, split_features(self._architecture.mlp, self._exchange.ranks)
        own, activated = parts[self._exchange.rank], self._buffer("activated", model.mlp, operand=True, gathered=True)
        self._body.linear(self._normed, self._up_matrix(f"{index}", own), activated[:, own], model.activation)
        self._exchange.gather(self._body, activated, parts)
        self._record_addition(activated, f"{index}.down")

    def _record_experts(self, index: int, experts: Experts) -> None:
        """Every rank has a slice of every expert, so their work is even whichever experts are chosen."""
        model, ops, slots = self._architecture, self._body, experts.active
        parts = split_features(experts.mlp, self._exchange.ranks)
        own, names = parts[self._exchange.rank], [f"{index}.{expert}" for expert in range(experts.count)]
        logits = self._buffer("expert logits", experts.count)
        spread = self._buffer("expert inputs", model.hidden, operand=True, slots=slots)
        activated = self._buffer("expert activations", experts.mlp, operand=True, gathered=True, slots=slots)
        outputs = self._buffer("expert outputs", length(self._hidden), slots=slots)

        ops.linear(self._normed, self._weights.matrix({f"{index}.router": slice(0, experts.count)}), logits)
        routing = ops.route(logits, self._normed, experts, spread)
        ops.expert_linear(
            spread, [self._up_matrix(name, own) for name in names], routing, activated[:, own], model.activation
        )
        self._exchange.gather(ops, activated, parts, slots)
        ops.expert_linear(
            activated, [self._weights.matrix({f"{name}.down": self._hidden}) for name in names], routing, outputs
        )
        ops.merge(outputs, routing, self._residual[:, self._hidden])

    def _up_matrix(self, mlp: str, outputs: slice) -> Matrix:
        gated = self._architecture.gated
        return self._weights.matrix(
            {f"{mlp}.{part}": outputs for part in (["gate", "up"] if gated else ["up"])}, gated=gated
        )

    def _record_addition(self, x: Tensor, module: str) -> None:
        """Add a module's output to this rank's columns of the residual."""
        matrix = self._weights.matrix({module: self._hidden})
        if self._architecture.post_norms:
            self._body.linear(x, matrix, self._branch()[:, self._hidden])
            self._record_branch_norm(f"{module}_norm", add=True)
        else:
            self._body.linear(x, matrix, self._residual[:, self._hidden], add=True)

    def _branch(self) -> Tensor:
        """For what is normed before it reaches the residual. A norm needs whole rows, and so one more gather."""
        return self._buffer("branch", self._architecture.hidden, gathered=True)

    def _record_branch_norm(self, module: str, add: bool) -> None:
        normed = self._buffer("normed branch", self._architecture.hidden)
        self._exchange.gather(self._body, self._branch(), self._hidden_parts)
        self._body.norm(self._branch(), self._weights.norm(module), normed)
        self._body.scale(normed[:, self._hidden], self._residual[:, self._hidden], add=add)

    def _gather_residual(self) -> None:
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
        if self._architecture.logit_cap:
            ops.soft_cap(self._logits[:, own], self._architecture.logit_cap)
        exchange.gather(ops, self._logits, parts)


def _rotary_table(rotary: Rotary, positions: int) -> Tensor:
    # The angles are rounded to fp32, as in training. Their cosines are not: fp32 vector routines may round an
    # element differently by its place in the table, and the table's length must not reach the output.
    angles = np.outer(np.arange(positions, dtype=np.float32), np.array(rotary.frequencies, np.float32)).astype(float)
    return torch.from_numpy((np.hstack([np.cos(angles), np.sin(angles)]) * rotary.gain).astype(np.float32))
