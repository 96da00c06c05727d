"""Runs the router's steps on one rank, for a model that gives one vector for each text."""

from collections.abc import Sequence

import numpy as np

from tokenloom_common.wire import shard_pb2 as wire
from tokenloom_model.cache_plan import CachePlan
from tokenloom_model.sharding import split_features
from tokenloom_server.adapters import Adapters
from tokenloom_server.backends.interface import Span
from tokenloom_server.heads.pooled import PooledHead
from tokenloom_server.layers.recorder import Rank
from tokenloom_server.layers.stack import Stack
from tokenloom_server.runner import Answer, Sequences
from tokenloom_server.weights import Weights


class PoolingRunner:
    def __init__(self, weights: Weights, rank: Rank, cache: CachePlan) -> None:
        model, exchange = weights.architecture, rank.exchange
        assert model.pooler
        hidden = split_features(model.hidden, exchange.ranks)[exchange.rank]
        embedding = weights.table("embedding", model.vocab_size, hidden, rank.cpu_embedding)
        self._model, self._stack = model, Stack(model, weights, rank, embedding, cache, model.causal)
        self._sequences = Sequences(Adapters(weights, rank.backend), len(cache.groups))
        self._head = PooledHead(weights, rank, model.pooler, self._stack.residual) if exchange.rank == 0 else None
        self._fence = rank.backend.fence

    def start(self, step: wire.Step) -> Answer | None:
        self._sequences.apply(step)
        order = sorted(step.spans, key=lambda span: (not span.pool, self._sequences.running[span.sequence].adapter))
        rows = self._compute(order)
        pooled = [span.sequence for span in order if span.pool]
        unpooled = [self._sequences.running[id].admit.unpooled if self._model.reads_whole else 0 for id in pooled]
        self._sequences.forget(pooled)
        if not self._head:
            return None
        vectors = dict(zip(pooled, self._head.run(rows[: len(pooled)], unpooled) if pooled else (), strict=True))
        self._fence()()
        result = wire.Result()
        for span in step.spans:
            outcome = result.spans.add()
            if (vector := vectors.get(span.sequence)) is not None:
                outcome.vector = vector.tobytes()
                outcome.error = "" if np.isfinite(vector).all() else "the model's output for this input is not finite"
        return lambda: result

    def _compute(self, order: Sequence[wire.Span]) -> list[range]:
        """Returns each span's rows."""
        tokens, types, spans, rows = list[int](), list[int](), list[Span](), list[range]()
        for span in order:
            one, count = self._sequences.running[span.sequence], len(span.tokens)
            saves = [(save.end, save.slot) for save in span.saves]
            spans.append(Span(span.start, count, one.tables, count, one.adapter, span.state, saves))
            rows.append(range(len(tokens), len(tokens) + count))
            tokens += span.tokens
            first = (one.admit.second_text or count) if self._model.token_types > 1 else count
            types += [0] * first + [1] * (count - first)
        if tokens:
            self._stack.look_up(tokens, spans, {}, types)
            self._stack.compute(tokens, spans, sum(span.pool for span in order))
        return rows
