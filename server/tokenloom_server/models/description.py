"""What a family says about a model: its maths, and where its parameters are stored."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from tokenloom_server.models.packing import Packing

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Shape = tuple[int, ...]
Module = tuple[str, Shape, bool]  # Its name, its weight's shape as [outputs, inputs], and whether it has a bias.

ENCODER = "encoder."  # Starts the names of an encoder's modules.
_PROJECTIONS = {"query", "key", "value", "output", "gate", "up", "down"}


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # Radians for each position, one for each pair of rotated dimensions.
    gain: float = 1.0


@dataclass(frozen=True)
class Layer:
    """What may differ from one layer to the next."""

    attention_scale: float
    rotary: Rotary | None = None
    window: int | None = None  # A query sees this many keys, its own included.
    sparse: bool = False  # Whether its MLP is the experts.


@dataclass(frozen=True)
class Experts:
    count: int
    active: int  # For each token.
    mlp: int
    normalize: bool  # Whether the active experts' weights are rescaled to add up to 1.


@dataclass(frozen=True)
class Buckets:
    """T5's positions: each head learns a bias for each bucket of distances, and every layer shares them."""

    count: int
    max_distance: int  # Greater ones fall in the last bucket.


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    context: int
    hidden: int
    layers: tuple[Layer, ...]
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    gated: bool
    activation: Activation
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    tied: bool

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    learned_positions: bool = False
    alibi_slopes: tuple[float, ...] = ()  # One for each head.
    distance_buckets: Buckets | None = None
    embedding_scale: float = 1.0
    embedding_norm: bool = False
    norm_offset: float = 0.0  # Added to every norm's stored weight.
    qk_norm: bool = False  # A norm over each query head and each key head.
    post_norms: bool = False  # A norm on what attention and the MLP each add to the residual.
    parallel_residual: bool = False  # The MLP reads the layer's input, not attention's output.
    # The residual goes on from each norm's output. A model that norms after each addition is this, with each norm
    # counted as the first step of what follows it.
    normed_residual: bool = False
    attention_cap: float | None = None
    logit_scale: float = 1.0
    logit_cap: float | None = None
    experts: Experts | None = None
    # It shares the embedding and has no head. With one, every layer here also attends to its output.
    encoder: "Architecture | None" = None

    @property
    def window(self) -> int | None:
        """How many tokens the farthest-seeing layer sees, if every layer has a window."""
        windows = [layer.window or 0 for layer in self.layers]
        return max(windows) if all(windows) else None

    def modules(self) -> Iterator[Module]:
        yield "embedding", (self.vocab_size, self.hidden), False
        if self.encoder:
            yield from ((ENCODER + name, shape, bias) for name, shape, bias in self.encoder._stack_modules())
        yield from self._stack_modules()
        yield "head", (self.vocab_size, self.hidden), False

    def _stack_modules(self) -> Iterator[Module]:
        if self.distance_buckets:
            yield "distance_bias", (self.distance_buckets.count, self.heads), False
        if self.learned_positions:
            yield "positions", (self.context, self.hidden), False
        if self.embedding_norm:
            yield self._norm("embedding_norm")
        for index, layer in enumerate(self.layers):
            yield from ((f"{index}.{name}", shape, bias) for name, shape, bias in self._layer_modules(layer))
        yield self._norm("final_norm")

    def _layer_modules(self, layer: Layer) -> Iterator[Module]:
        yield from map(self._norm, ["attention_norm", "mlp_norm"])
        if self.post_norms:
            yield from map(self._norm, ["output_norm", "down_norm"])
        if self.qk_norm:
            yield from ((name, (self.head_dim,), False) for name in ("query_norm", "key_norm"))
        yield from self._attention("")
        if self.encoder:
            yield self._norm("cross_norm")
            yield from self._attention("cross_")
        if layer.sparse and self.experts:
            yield "router", (self.experts.count, self.hidden), False
            for expert in range(self.experts.count):
                yield from self._mlp(f"{expert}.", self.experts.mlp)
        else:
            yield from self._mlp("", self.mlp)

    def _attention(self, prefix: str) -> Iterator[Module]:
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        yield prefix + "query", (queries, hidden), self.qkv_bias
        yield prefix + "key", (keys, hidden), self.qkv_bias
        yield prefix + "value", (keys, hidden), self.qkv_bias
        yield prefix + "output", (hidden, queries), self.output_bias

    def _mlp(self, prefix: str, width: int) -> Iterator[Module]:
        if self.gated:
            yield prefix + "gate", (width, self.hidden), self.mlp_bias
        yield prefix + "up", (width, self.hidden), self.mlp_bias
        yield prefix + "down", (self.hidden, width), self.mlp_bias

    def _norm(self, name: str) -> Module:
        return name, (self.hidden,), self.norm == "layer"


@dataclass(frozen=True)
class Source:
    """Where a module or a parameter is stored."""

    name: str
    start: int = 0  # Its first output, in a tensor that holds several modules.
    transposed: bool = False  # Stored as [inputs, outputs].
    # In a tensor that interleaves modules head by head: a head's outputs, and those of the others between two heads.
    run: int = 1
    gap: int = 0

    def stored(self, output: int) -> int:
        """Where one of its outputs lies in the tensor."""
        return self.start + output + output // self.run * self.gap


@dataclass(frozen=True)
class Layout:
    """A family's names for the modules of `Architecture`. A "{}" stands for the layer, and a second for the expert.

    An entry with the number itself wins over one with a "{}".
    """

    modules: Mapping[str, Source | str]
    prefix: str  # A pattern. Checkpoints differ in it by the class that saved them.
    unused: str = "^$"  # A pattern for stored tensors that are not parameters.
    embedding_copies: tuple[str, ...] = ()  # Other modules that are always tied to it. Any one may have been saved.
    head_bias: str | None = None  # A tensor of [1, vocabulary], which a checkpoint may leave out.

    def with_modules(self, modules: Mapping[str, Source | str]) -> "Layout":
        return replace(self, modules={**self.modules, **modules})


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    parameters: Mapping[str, Source]  # Such as "3.query.weight", each checked against the checkpoint.
    prefix: str = ""  # The layout's.
    packing: Packing | None = None  # If the checkpoint is quantized.
    rounding: int | None = None  # The bits to quantize to while loading.

    @property
    def quantization(self) -> str:
        return self.packing.name if self.packing else f"int{self.rounding}" if self.rounding else ""

    def code_bits(self, module: str) -> int | None:
        """The bits that the backend holds each of a module's weights in, if they are quantized."""
        if self.packing:
            packed = self.packing.weights.get(self.parameters[f"{module}.weight"].name)
            return max(packed.bits, 4) if packed else None
        if self.rounding and module == "head":
            return 8  # Its errors reach the logits undamped.
        return self.rounding if module.rpartition(".")[2].removeprefix("cross_") in _PROJECTIONS else None

    def weight_bytes(self, itemsize: int) -> int:
        """On one shard. A group of 32 codes also has two bytes of scale and one of zero point."""
        total = 0
        for module, shape, has_bias in self.architecture.modules():
            if bits := self.code_bits(module):
                total += shape[0] * -(-shape[1] // 32) * (4 * bits + 3)
            elif not (self.tied and module == "head"):
                total += math.prod(shape) * itemsize
            total += has_bias * shape[0] * itemsize
        return total

    @property
    def tied(self) -> bool:
        """Whether one stored tensor is both the embedding and the head."""
        return self.parameters["embedding.weight"] == self.parameters["head.weight"]

    def parameter_count(self) -> int:
        modules = (entry for entry in self.architecture.modules() if not (self.tied and entry[0] == "head"))
        return sum(math.prod(shape) + has_bias * shape[0] for _, shape, has_bias in modules)

    def active_parameter_count(self) -> int:
        """Those that one token meets."""
        model, experts = self.architecture, self.architecture.experts
        if experts is None:
            return self.parameter_count()
        idle = (experts.count - experts.active) * sum(layer.sparse for layer in model.layers)
        return self.parameter_count() - idle * (2 + model.gated) * experts.mlp * model.hidden
