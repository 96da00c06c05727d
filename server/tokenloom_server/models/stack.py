"""A stack of layers, as one rank runs it: a decoder, or an encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenloom_common.config import BLOCK_TOKENS, Limits
from tokenloom_server.exchange import Exchange
from tokenloom_server.models import tables
from tokenloom_server.models.description import Architecture, Experts
from tokenloom_server.ops.interface import Attention, Backend, Matrix, Span
from tokenloom_server.sharding import kv_heads_for, length, scaled, split, split_features
from tokenloom_server.weights import Weights


class Stack:
    """Loads this rank's weights, and records the way from tokens to the last layer's `residual`."""

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        backend: Backend,
        exchange: Exchange,
        limits: Limits,
        embedding: Matrix,
        causal: bool,
    ) -> None:
        self._architecture = architecture
        self._weights = weights
        self._backend = backend
        self._exchange = exchange
        self._causal = causal
        self._blocks = limits.max_batch_total_tokens // BLOCK_TOKENS
        self._rows = limits.step_rows(encoder=not causal)

        self._head_parts = split(architecture.heads, exchange.ranks)
        self._hidden_parts = split_features(architecture.hidden, exchange.ranks)
        self._heads = self._head_parts[exchange.rank]
        self._kv_heads = kv_heads_for(self._heads, architecture)
        self._queries, self._keys = (scaled(heads, architecture.head_dim) for heads in (self._heads, self._kv_heads))
        self._hidden = self._hidden_parts[exchange.rank]

        rotaries = {layer.rotary for layer in architecture.layers if layer.rotary}
        self._rotaries = {one: tables.rotary_table(one, limits.max_total_tokens).to(backend.device) for one in rotaries}
        self._distance_bias = None
        if buckets := architecture.distance_buckets:
            biases = weights.table("distance_bias", buckets.count, self._heads)
            self._distance_bias = tables.distance_table(biases, buckets, causal).to(backend.device)
        # An encoder is done with a layer's keys before the next layer starts, so one cache serves them all.
        self._scratch_cache = None if causal else self._new_cache()
        self._cross_attentions: list[Attention] = []

        self._buffers: dict[str, Tensor] = {}
        self.residual = self._buffer("residual", architecture.hidden, gathered=True)
        self._normed = self._buffer("normed", architecture.hidden, operand=True)
        self._embedded = (self._branch() if architecture.embedding_norm else self.residual)[:, self._hidden]
        # The ending is what follows a decoder's last keys and values. Only rows that get logits need it.
        self._lookup, self._body, self._ending = backend.program(), backend.program(), backend.program()
        self._ops = self._body  # The one being recorded.
        self._record_embedding(embedding)
        for index in range(len(architecture.layers)):
            self._record_layer(index)

    def run(
        self, tokens: list[int], spans: Sequence[Span], virtual_tokens: Mapping[int, Tensor], answered: int = 0
    ) -> None:
        """A decoder leaves a `residual` only for its first `answered` spans.

        An adapter's `virtual_tokens` stand for the embeddings of its sequences' first positions.
        """
        self._lookup.run(tokens)
        row = 0
        for span in spans if virtual_tokens else ():
            if (table := virtual_tokens.get(span.adapter)) is not None and span.start < len(table):
                virtual = table[span.start : span.start + span.length, self._hidden]
                self._embedded[row : row + len(virtual)] = virtual
            row += span.length
        self._body.run(tokens, spans)
        if answered:
            self._ending.run(tokens[: sum(span.length for span in spans[:answered])], spans[:answered])

    def feed(self, decoder: "Stack") -> None:
        """End this encoder's run by caching its output's keys and values for every layer of the decoder."""
        self._ops.norm(self.residual, self._weights.norm("final_norm"), self._normed)
        keys = decoder._keys
        projected = self._buffer("cross keys and values", 2 * length(keys))
        for index, attention in enumerate(decoder._cross_attentions):
            matrix = decoder._weights.matrix({f"{index}.cross_key": keys, f"{index}.cross_value": keys})
            self._ops.linear(self._normed, matrix, projected)
            self._ops.write_cache(projected, attention)

    def _buffer(self, name: str, columns: int, operand: bool = False, gathered: bool = False, slots: int = 1) -> Tensor:
        """Made when first asked for, and then shared by every layer."""
        if name not in self._buffers:
            dtype = self._backend.operand_dtype if operand else torch.float32
            self._buffers[name] = self._exchange.buffer(self._rows * slots, columns, dtype, gathered)
        return self._buffers[name]

    def _new_cache(self) -> Tensor:
        return self._backend.kv_cache(self._blocks, length(self._kv_heads), self._architecture.head_dim)

    def _record_embedding(self, embedding: Matrix) -> None:
        model = self._architecture
        self._lookup.embed(embedding, self._embedded)
        if model.embedding_scale != 1:
            self._lookup.scale(self._embedded, self._embedded, model.embedding_scale)
        if model.learned_positions:
            positions = self._weights.matrix({"positions": slice(0, model.context)}, inputs=self._hidden)
            self._ops.add_positions(positions, self._embedded)
        if model.embedding_norm:
            self._record_branch_norm("embedding_norm", add=False)
        self._gather_residual()

    def _record_layer(self, index: int) -> None:
        model, attention = self._architecture, self._attention(index)
        attended = self._record_self_attention(index, attention)
        if not model.parallel_residual:
            self._record_addition(attended, f"{index}.output")
            self._gather_residual()
        if model.encoder:
            self._record_cross_attention(index, replace(attention, causal=False, distance_bias=None))
        self._record_norm(f"{index}.mlp_norm")
        if model.layers[index].sparse and model.experts:
            self._record_experts(index, model.experts)
        else:
            self._record_mlp(index)
        if model.parallel_residual:
            self._record_addition(attended, f"{index}.output")
        self._gather_residual()

    def _attention(self, index: int) -> Attention:
        model, layer = self._architecture, self._architecture.layers[index]
        group = model.heads // model.kv_heads
        return Attention(
            cache=self._new_cache() if self._scratch_cache is None else self._scratch_cache,
            rotary=self._rotaries[layer.rotary] if layer.rotary else None,
            heads=length(self._heads),
            head_dim=model.head_dim,
            group=group,
            first_head=self._heads.start % group,
            scale=layer.attention_scale,
            window=layer.window,
            soft_cap=model.attention_cap,
            slopes=model.alibi_slopes[self._heads],
            query_norm=self._weights.norm(f"{index}.query_norm", model.head_dim) if model.qk_norm else None,
            key_norm=self._weights.norm(f"{index}.key_norm", model.head_dim) if model.qk_norm else None,
            causal=self._causal,
            distance_bias=self._distance_bias,
        )

    def _record_self_attention(self, index: int, attention: Attention) -> Tensor:
        queries, keys = self._queries, self._keys
        matrix = self._weights.matrix({f"{index}.query": queries, f"{index}.key": keys, f"{index}.value": keys})
        qkv = self._buffer("qkv", length(queries) + 2 * length(keys))
        self._record_norm(f"{index}.attention_norm")
        self._ops.linear(self._normed, matrix, qkv)
        self._ops.write_cache(qkv[:, length(queries) :], attention)
        if self._causal and index == len(self._architecture.layers) - 1:
            self._gather_residual()  # Without an ending, a rank could overwrite it while another still reads it.
            self._ops = self._ending
        return self._record_attending(qkv[:, : length(queries)], attention)

    def _record_cross_attention(self, index: int, attention: Attention) -> None:
        """A source's keys and values lie in the same cache as the layer's own, in blocks from the same pool."""
        self._cross_attentions.append(attention)
        queries = self._buffer("cross queries", length(self._queries))
        self._record_norm(f"{index}.cross_norm")
        self._ops.linear(self._normed, self._weights.matrix({f"{index}.cross_query": self._queries}), queries)
        self._record_addition(self._record_attending(queries, attention), f"{index}.cross_output")
        self._gather_residual()

    def _record_attending(self, queries: Tensor, attention: Attention) -> Tensor:
        model = self._architecture
        attended = self._buffer("attended", model.heads * model.head_dim, operand=True, gathered=True)
        self._ops.attention(queries, attention, attended[:, self._queries])
        self._exchange.gather(self._ops, attended, [scaled(heads, model.head_dim) for heads in self._head_parts])
        return attended

    def _record_mlp(self, index: int) -> None:
        model, parts = self._architecture, split_features(self._architecture.mlp, self._exchange.ranks)
        own, activated = parts[self._exchange.rank], self._buffer("activated", model.mlp, operand=True, gathered=True)
        self._ops.linear(self._normed, self._up_matrix(f"{index}", own), activated[:, own], model.activation)
        self._exchange.gather(self._ops, activated, parts)
        self._record_addition(activated, f"{index}.down")

    def _record_experts(self, index: int, experts: Experts) -> None:
        """Every rank has a slice of every expert, so their work is even whichever experts are chosen."""
        model, ops, slots = self._architecture, self._ops, experts.active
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
        ops.merge(outputs, routing, self.residual[:, self._hidden])

    def _up_matrix(self, mlp: str, outputs: slice) -> Matrix:
        gated = self._architecture.gated
        return self._weights.matrix(
            {f"{mlp}.{part}": outputs for part in (["gate", "up"] if gated else ["up"])}, gated=gated
        )

    def _record_norm(self, module: str) -> None:
        norm = self._weights.norm(module)
        self._ops.norm(self.residual, norm, self._normed)
        if self._architecture.normed_residual:
            self._ops.norm(self.residual, norm, self._next_residual())

    def _next_residual(self) -> Tensor:
        """Waits here until the addition, since other ranks read the residual until the next gather."""
        return self._buffer("next residual", self._architecture.hidden)

    def _record_addition(self, x: Tensor, module: str) -> None:
        """Add a module's output to this rank's columns of the residual."""
        if self._architecture.normed_residual:
            self._ops.scale(self._next_residual()[:, self._hidden], self.residual[:, self._hidden])
        matrix = self._weights.matrix({module: self._hidden})
        if self._architecture.post_norms:
            self._ops.linear(x, matrix, self._branch()[:, self._hidden])
            self._record_branch_norm(f"{module}_norm", add=True)
        else:
            self._ops.linear(x, matrix, self.residual[:, self._hidden], add=True)

    def _branch(self) -> Tensor:
        """For what is normed before it reaches the residual. A norm needs whole rows, and so one more gather."""
        return self._buffer("branch", self._architecture.hidden, gathered=True)

    def _record_branch_norm(self, module: str, add: bool) -> None:
        normed = self._buffer("normed branch", self._architecture.hidden)
        self._exchange.gather(self._ops, self._branch(), self._hidden_parts)
        self._ops.norm(self._branch(), self._weights.norm(module), normed)
        self._ops.scale(normed[:, self._hidden], self.residual[:, self._hidden], add=add)

    def _gather_residual(self) -> None:
        self._exchange.gather(self._ops, self.residual, self._hidden_parts)
