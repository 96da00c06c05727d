"""The mixers that keep keys and values for every token."""

from collections.abc import Iterator
from dataclasses import dataclass

from tokenloom_common.cache import CacheGroup
from tokenloom_model.parameters import Parameter, Role, linear
from tokenloom_model.parts.norm import Norm
from tokenloom_model.sharding import groups_of, length, split


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]  # Radians for each position, one for each pair of rotated dimensions.
    gain: float = 1.0
    # If an image's tokens have several positions, the one that each pair goes by: 0 for time, 1 for row, 2 for column.
    axes: tuple[int, ...] = ()


@dataclass(frozen=True)
class QueryGrowth:
    """Sharpens attention in long sequences: queries are multiplied by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    window: int | None = None  # A query sees this many keys, its own included, in each direction that it looks.
    soft_cap: float | None = None
    alibi_slopes: tuple[float, ...] = ()  # One for each head.
    qkv_bias: bool = False
    output_bias: bool = False
    head_norm: Norm | None = None  # Over each query head and each key head.
    wide_norm: Norm | None = None  # Over all of a token's query heads together, and over all its key heads.
    value_norm: Norm | None = None  # Over each value head. It has no weight.
    keys_as_values: bool = False  # One projection gives both, before their norms.
    query_growth: QueryGrowth | None = None  # Only where every dimension is rotated.
    sinks: bool = False  # Each head learns a score that joins its softmax, and stands for no value.
    gated: bool = False  # The sigmoid of another projection scales the heads' outputs.
    shares: int | None = None  # The earlier layer whose keys and values it reads, having none of its own.
    sees_tiles: bool = False  # Whether an image's token also sees the rest of its tile, which lies ahead.
    cross: bool = False  # Its keys and values come from the encoder's output.

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        outputs = {"query": queries} | ({} if self.shares is not None else {"key": keys})
        for module, width in outputs.items():
            if norm := self.head_norm or self.wide_norm:
                yield from norm.parameters(f"{module}_norm", self.head_dim if self.head_norm else width)
        if self.shares is None and not self.keys_as_values:
            outputs["value"] = keys
        if self.gated:
            outputs["output_gate"] = queries
        for module, width in outputs.items():
            yield from linear(module, width, hidden, self.qkv_bias)
        yield from linear("output", hidden, queries, self.output_bias)
        if self.sinks:
            yield Parameter("sinks.weight", (self.heads,), dtype="float32")

    @property
    def paged(self) -> "Attention":
        """What reads the KV pool."""
        return self

    @property
    def cache(self) -> CacheGroup:
        return CacheGroup(self.window, self.cross)

    def cached_values(self, shards: int, int8: bool = False) -> int:
        """For one token, summed over the shards. In int8, each key and each value has two more, for its scale."""
        kv_heads = sum(length(self.kv_heads_for(heads)) for heads in split(self.heads, shards))
        return 2 * kv_heads * (-(-self.head_dim // 16) * 16 + (2 if int8 else 0))

    def kv_heads_for(self, heads: slice) -> slice:
        """The KV heads that these query heads read. Neighbouring ranks may each keep a copy of one."""
        return groups_of(heads, self.heads // self.kv_heads)

    def state_values(self, shards: int) -> int:
        return 0

    def row_values(self, hidden: int) -> int:
        """In its buffers, for each row of a step."""
        copies = 2 + self.gated + 2 * bool(self.wide_norm)
        return copies * (self.heads + self.kv_heads) * self.head_dim

    @property
    def work_per_key(self) -> int:
        """Two multiply-adds for each value of a query, and about as much as one more for the softmax."""
        return 3 * self.heads * self.head_dim


@dataclass(frozen=True)
class LatentAttention:
    """DeepSeek's. Every head's key and value are projections of one small vector for each token, the latent.

    Those projections are applied to the queries and to the outputs instead, so that only the latent is cached.
    """

    heads: int
    latent_dim: int
    query_rank: int | None  # Of a bottleneck before the queries.
    plain_dim: int  # A key's dimensions that come from the latent.
    rotary_dim: int  # The rest, which every head shares.
    value_dim: int
    scale: float
    rotary: Rotary
    interleaved: bool  # Whether a rotated pair is two neighbours.
    norm: Norm
    bias: bool = False

    def parameters(self, hidden: int) -> Iterator[Parameter]:
        if self.query_rank:
            yield from linear("query_down", self.query_rank, hidden, self.bias)
            yield from self.norm.parameters("query_down_norm", self.query_rank)
        queries = self.heads * (self.plain_dim + self.rotary_dim)
        yield from linear("query", queries, self.query_rank or hidden, bias=False)
        yield from linear("latent", self.latent_dim + self.rotary_dim, hidden, self.bias)
        yield from self.norm.parameters("latent_norm", self.latent_dim)
        expanded = self.heads * (self.plain_dim + self.value_dim)
        yield from linear("latent_up", expanded, self.latent_dim, bias=False, role=Role.PLAIN)
        yield from linear("output", hidden, self.heads * self.value_dim, self.bias)

    @property
    def paged(self) -> Attention:
        """Its one key head is the rotated dimensions and then the latent, and so is its one value head."""
        return Attention(self.heads, 1, self.rotary_dim + self.latent_dim, self.scale, self.rotary)

    def state_values(self, shards: int) -> int:
        return 0

    def row_values(self, hidden: int) -> int:
        projected = self.heads * (self.plain_dim + self.rotary_dim + self.value_dim) + 2 * (self.query_rank or 0)
        return self.paged.row_values(hidden) + projected
