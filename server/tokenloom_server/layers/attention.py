"""Records attention: to a sequence's own tokens, or to an encoder's output."""

from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from tokenloom_model import parts
from tokenloom_model.cache_plan import CachePlan, Row
from tokenloom_model.sharding import length, scaled, split
from tokenloom_server.backends.interface import Attention
from tokenloom_server.layers import tables
from tokenloom_server.layers.recorder import Output, Recorder


class AttentionLayers:
    """What a stack's attention layers share on one rank: caches, and tables of positions."""

    def __init__(self, recorder: Recorder, plan: CachePlan, causal: bool) -> None:
        self._recorder, self._places, self._causal = recorder, plan.places, causal
        self._int8 = recorder.rank.int8_cache and causal  # An encoder's own keys last only for a layer.
        self._caches = [self._new_cache(max(map(self._size, rows))) for rows in plan.tensors]
        self.angles: dict[parts.Rotary, tables.RowAngles] = {}  # They must be filled before each run.
        self._rotary = cache(self._rotary_table)
        self._distance_bias = cache(self._distance_table)
        self._crossing: list[tuple[str, slice, Attention]] = []

    def record(self, spec: parts.Attention, prefix: str) -> Output:
        recorder, ranks = self._recorder, self._recorder.rank.exchange.ranks
        heads, attention = self.heads(spec), self.bind(spec, prefix)
        own, keys = scaled(heads, spec.head_dim), scaled(spec.kv_heads_for(heads), spec.head_dim)
        caches = not spec.cross and spec.shares is None
        outputs = {"query": own} | ({"key": keys, "value": keys} if caches else {})
        outputs |= {"output_gate": own} if spec.gated else {}
        projected = recorder.buffer("projected", sum(map(length, outputs.values())))
        columns = dict(
            zip(outputs, torch.split(projected, [length(one) for one in outputs.values()], dim=1), strict=True)
        )
        self._project(spec, prefix, outputs, projected, columns)
        self.queries = columns["query"]  # The last layer's buffer.
        if spec.cross:
            self._crossing.append((prefix, keys, attention))
        if caches:
            recorder.ops.write_cache(projected[:, length(own) : length(own) + 2 * length(keys)], attention)
            recorder.cached(prefix)
        if spec.query_growth:
            attention = replace(attention, rotary=self._rotary(spec.rotary, spec.query_growth))
        attended = recorder.buffer("attended", spec.heads * spec.head_dim, operand=True, gathered=True)
        recorder.ops.attention(columns["query"], attention, attended[:, own])
        if spec.gated:
            recorder.ops.gate(attended[:, own], columns["output_gate"], attended[:, own], "sigmoid")
        recorder.gather(attended, [scaled(part, spec.head_dim) for part in split(spec.heads, ranks)])
        return recorder.projection(attended, f"{prefix}output")

    def record_sources(self, encoder: Recorder) -> None:
        """Have the encoder's program cache the keys and values of its `normed` output, for every layer here."""
        for prefix, keys, attention in self._crossing:
            projected = encoder.buffer("cross keys and values", 2 * length(keys))
            matrix = self._recorder.weights.matrix({f"{prefix}key": keys, f"{prefix}value": keys})
            encoder.ops.linear(encoder.normed, matrix, projected)
            encoder.ops.write_cache(projected, attention)

    def heads(self, spec: parts.Attention) -> slice:
        """This rank's."""
        exchange = self._recorder.rank.exchange
        return split(spec.heads, exchange.ranks)[exchange.rank]

    def bind(self, spec: parts.Attention, prefix: str) -> Attention:
        weights, place, heads = self._recorder.weights, self._places[prefix], self.heads(spec)
        group, start, norm = spec.heads // spec.kv_heads, self._size(place.before), spec.head_norm
        return Attention(
            cache=self._caches[place.tensor][:, start : start + self._size((spec,))],
            rotary=self._rotary(spec.rotary, None) if spec.rotary else None,
            heads=length(heads),
            head_dim=spec.head_dim,
            group=group,
            first_head=heads.start % group,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            slopes=spec.alibi_slopes[heads],
            query_norm=weights.norm(f"{prefix}query_norm", norm, spec.head_dim) if norm else None,
            key_norm=weights.norm(f"{prefix}key_norm", norm, spec.head_dim) if norm and spec.shares is None else None,
            table=place.group,
            causal=self._causal and not spec.cross,
            distance_bias=None if spec.cross else self._distance_bias(heads.start, heads.stop),
            sees_source=spec.sees_tiles,
            rotary_by_row=bool(spec.rotary and spec.rotary.axes),
            sinks=weights.on_device(f"{prefix}sinks.weight", heads) if spec.sinks else None,
        )

    def _project(
        self, spec: parts.Attention, prefix: str, outputs: dict[str, slice], out: Tensor, columns: dict[str, Tensor]
    ) -> None:
        """`columns` are those of `out` for each of the `outputs`."""
        recorder, ops, weights = self._recorder, self._recorder.ops, self._recorder.weights
        own = {prefix + name: run for name, run in outputs.items()}
        if spec.wide_norm:
            for name, heads in ("query", spec.heads), ("key", spec.kv_heads):
                whole = recorder.buffer(f"whole {name}", width := heads * spec.head_dim, gathered=True)
                recorder.project_whole(recorder.normed, prefix + name, slice(0, width), whole)
                normed = recorder.buffer(f"normed {name}", width)
                ops.norm(whole, weights.norm(f"{prefix}{name}_norm", spec.wide_norm, width), normed)
                ops.scale(normed[:, own.pop(prefix + name)], columns[name])
            out = out[:, -sum(map(length, own.values())) :]
        elif spec.keys_as_values and "value" in outputs:
            out = out[:, : -length(own.pop(f"{prefix}value"))]
        recorder.project(own, out)
        if spec.value_norm and "value" in outputs:
            norm = weights.norm(None, spec.value_norm, length(outputs["value"]), group=spec.head_dim)
            ops.norm(columns["key" if spec.keys_as_values else "value"], norm, columns["value"])

    def _size(self, row: Row) -> int:
        backend = self._recorder.rank.backend
        return sum(backend.kv_size(length(one.kv_heads_for(self.heads(one))), one.head_dim, self._int8) for one in row)

    def _rotary_table(self, rotary: parts.Rotary, growth: parts.QueryGrowth | None) -> Tensor:
        backend = self._recorder.rank.backend
        table = tables.rotary_table(rotary, self._positions, growth).to(backend.device)
        if not rotary.axes:
            return table
        rows = backend.zeros(len(self._recorder.residual), table.shape[1], torch.float32)
        self.angles[rotary] = tables.RowAngles(table, rotary.axes, rows)
        return rows

    @property
    def _positions(self) -> int:
        return self._recorder.rank.limits.max_total_tokens

    def _new_cache(self, size: int) -> Tensor:
        return self._recorder.rank.backend.kv_cache(self._recorder.rank.blocks, size, self._int8)

    def _distance_table(self, first_head: int, end: int) -> Tensor | None:
        recorder = self._recorder
        if not (buckets := recorder.model.distance_buckets):
            return None
        biases = recorder.weights.tensor("distance_bias.weight", slice(0, buckets.count), slice(first_head, end))
        return tables.distance_table(biases, buckets, self._causal).to(recorder.rank.backend.device)
