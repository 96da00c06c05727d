"""What a family says about a model: its maths, and where its parameters are stored."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

Activation = Literal["silu", "gelu", "gelu_tanh", "relu"]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # Radians for each position, one for each pair of dimensions.
    gain: float = 1.0


@dataclass(frozen=True)
class Architecture:
    vocab_size: int
    context: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    attention_scales: tuple[float, ...]  # One for each layer.
    attention_bias: bool
    mlp: int
    mlp_bias: bool
    gated: bool
    activation: Activation
    norm: Literal["rms", "layer"]
    norm_epsilon: float
    rotary: Rotary | None  # None: learned positions.
    tied: bool

    def modules(self) -> Iterator[tuple[str, Shape, bool]]:
        """Each module's name, the shape of its weight as [outputs, inputs], and whether it has a bias."""
        hidden, queries, keys = self.hidden, self.heads * self.head_dim, self.kv_heads * self.head_dim
        norm_bias = self.norm == "layer"
        yield "embedding", (self.vocab_size, hidden), False
        if self.rotary is None:
            yield "positions", (self.context, hidden), False
        for layer in range(self.layers):
            yield f"{layer}.attention_norm", (hidden,), norm_bias
            yield f"{layer}.query", (queries, hidden), self.attention_bias
            yield f"{layer}.key", (keys, hidden), self.attention_bias
            yield f"{layer}.value", (keys, hidden), self.attention_bias
            yield f"{layer}.output", (hidden, queries), self.attention_bias
            yield f"{layer}.mlp_norm", (hidden,), norm_bias
            if self.gated:
                yield f"{layer}.gate", (self.mlp, hidden), self.mlp_bias
            yield f"{layer}.up", (self.mlp, hidden), self.mlp_bias
            yield f"{layer}.down", (hidden, self.mlp), self.mlp_bias
        yield "final_norm", (hidden,), norm_bias
        yield "head", (self.vocab_size, hidden), False


@dataclass(frozen=True)
class Source:
    """Where a module or a parameter is stored."""

    name: str
    start: int = 0  # Its first output, in a tensor that holds several modules.
    transposed: bool = False  # Stored as [inputs, outputs].


@dataclass(frozen=True)
class Layout:
    """A family's names for the modules of `Architecture`. "{}" stands for the layer."""

    modules: Mapping[str, Source | str]
    prefix: str  # Present or not, depending on the class that saved the checkpoint.
    unused: str  # A pattern for stored tensors that are not parameters.


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    parameters: Mapping[str, Source]  # Such as "3.query.weight", each checked against the checkpoint.

    @property
    def tied(self) -> bool:
        """Whether one stored tensor is both the embedding and the head."""
        return self.parameters["embedding.weight"] == self.parameters["head.weight"]

    def parameter_count(self) -> int:
        modules = (entry for entry in self.architecture.modules() if not (self.tied and entry[0] == "head"))
        return sum(math.prod(shape) + has_bias * shape[0] for _, shape, has_bias in modules)
