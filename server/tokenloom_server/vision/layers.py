"""Records a tower's layers, where they differ from a language model's."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from tokenloom_common.cache import BLOCK_TOKENS, ONE_GROUP, blocks_for
from tokenloom_common.images import TOWER_SLOTS
from tokenloom_model import parts
from tokenloom_model.cache_plan import CachePlan, Place
from tokenloom_model.sharding import Rows, length, listed
from tokenloom_server.backends.interface import Attention, Norm, Program
from tokenloom_server.layers.attention import AttentionLayers
from tokenloom_server.layers.layer import Layers
from tokenloom_server.layers.recorder import Output, Rank, Recorder
from tokenloom_server.weights import Weights

_LONGEST_SIDE = 4096  # In patches. The largest tile that is 200 times as long as it is wide has fewer.


def _halves_as_one(head_dim: int) -> list[int]:
    """An order of a head's dimensions in which rotating the whole equals rotating each half by itself."""
    return [quarter * head_dim // 4 + at for quarter in (0, 2, 1, 3) for at in range(head_dim // 4)]


class TowerRecorder(Recorder):
    def __init__(self, weights: Weights, rank: Rank, rows: int) -> None:
        super().__init__(weights.architecture, weights, rank, rows, None)
        self.passes: list[Program] = []

    @property
    def tower(self) -> parts.Tower:
        assert self.model.tower
        return self.model.tower

    @property
    def slot_blocks(self) -> int:
        return blocks_for(self.model.context)

    def next_program(self) -> Program:
        self.ops = self.rank.backend.side_program(TOWER_SLOTS * self.slot_blocks * BLOCK_TOKENS)
        return self.ops

    def cached(self, prefix: str) -> None:
        """No patch can go on until all have come this far, so a pass ends here."""
        self.passes.append(self.next_program())

    def project(self, outputs: Mapping[str, Rows], out: Tensor) -> None:
        if self.tower.rotates_halves:
            order, outputs = _halves_as_one(self.model.attention(0).head_dim), dict(outputs)
            for module in [module for module in outputs if module.endswith(("query", "key"))]:
                outputs[module] = [head + at for head in listed(outputs[module])[:: len(order)] for at in order]
        if not self.tower.clips:
            super().project(outputs, out)
            return
        end = 0
        for module, rows in outputs.items():
            self.clipped_linear(self.normed, module, rows, out[:, end : (end := end + length(rows))])

    def projection(self, x: Tensor, module: str) -> Output:
        if module not in self.tower.clips:
            return super().projection(x, module)

        def record(out: Tensor, add: bool) -> None:
            assert not add, "a tower that clips also norms what it adds"
            self.clipped_linear(x, module, self.hidden, out)

        return record

    def clipped_linear(self, x: Tensor, module: str, rows: Rows, out: Tensor) -> None:
        least_in, most_in, least_out, most_out = self.tower.clips[module]
        clipped = self.buffer("clipped", x.shape[1], operand=True)
        self.ops.call(lambda count: clipped[:count].copy_(x[:count]).clamp_(least_in, most_in))
        self.ops.linear(clipped, self.weights.matrix({module: rows}), out)
        self.ops.call(lambda count: out[:count].clamp_(least_out, most_out))


class TowerAttention(AttentionLayers):
    """Its caches are no part of the pool. A pass reads one layer's and writes the next one's, so there are two."""

    def __init__(self, recorder: TowerRecorder) -> None:
        layers = recorder.model.attentions
        places = {prefix: Place(0, at % 2) for at, prefix in enumerate(layers)}
        super().__init__(
            recorder, CachePlan(ONE_GROUP, places, [[(one,) for one in layers.values()]] * 2), causal=False
        )

    def bind(self, spec: parts.Attention, prefix: str) -> Attention:
        bound, tower = super().bind(spec, prefix), self._recorder.model.tower
        if not (tower and tower.rotates_halves):
            return bound

        def reordered(norm: Norm | None) -> Norm | None:
            return norm and replace(norm, weight=norm.weight[_halves_as_one(spec.head_dim)])

        return replace(bound, query_norm=reordered(bound.query_norm), key_norm=reordered(bound.key_norm))

    @property
    def _positions(self) -> int:
        return min(self._recorder.model.context, _LONGEST_SIDE)

    def _new_cache(self, size: int) -> Tensor:
        backend = self._recorder.rank.backend
        return backend.zeros(TOWER_SLOTS * blocks_for(self._recorder.model.context), size, backend.dtype)


class TowerLayers(Layers):
    def _record_mlp(self, mlp: parts.Mlp, prefix: str) -> Output:
        recorder = self._recorder
        if not (isinstance(recorder, TowerRecorder) and recorder.tower.clips):
            return super()._record_mlp(mlp, prefix)
        assert isinstance(mlp, parts.DenseMlp)
        pieces, own = recorder.split_features(mlp.width)
        gate, up = (recorder.buffer(name, length(own)) for name in ("gate", "up"))
        recorder.clipped_linear(recorder.normed, f"{prefix}gate", own, gate)
        recorder.clipped_linear(recorder.normed, f"{prefix}up", own, up)
        activated = recorder.buffer("activated", mlp.width, operand=True, gathered=True)
        recorder.ops.gate(up, gate, activated[:, own], mlp.activation)
        recorder.gather(activated, pieces)
        return recorder.projection(activated, f"{prefix}down")
