"""What a model asks of a machine, and how long its sequences may be."""

from dataclasses import dataclass, replace
from typing import Any

from tokenloom_common.cache import ONE_GROUP, CacheGroup, growing
from tokenloom_common.images import BAND_PATCHES, TOWER_SLOTS
from tokenloom_model.architecture import Architecture
from tokenloom_model.cache_plan import plan_cache
from tokenloom_model.description import Description

# On a CPU, logits are computed for this many rows at a time, which bounds their memory.
LOGIT_ROWS = 64
# The fallback holds all of a scored prompt's logits at once, so this many bound the prompt.
_FALLBACK_LOGITS = 1 << 28
_FALLBACK_CONTEXT = 2048
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")


@dataclass(frozen=True)
class Footprint:
    """Sizes are in bytes, summed over the shards."""

    heads: int
    context: int  # The decoder's.
    source_context: int  # The encoder's, or 0.
    scored_context: int  # The longest prompt that can have logprobs.
    active_parameters: int  # Those that one token meets.
    doubling_depth: int  # A token that attends to this many others takes twice the time of a first one. 0: unknown.
    fixed_bytes: int
    row_bytes: int  # For each row that a step may have.
    position_bytes: int  # For each position of the longest sequence.
    token_bytes: int  # For each token in the KV pool.
    cache_groups: tuple[CacheGroup, ...] = ONE_GROUP
    state_bytes: int = 0  # For each recurrent state.
    generates: bool = True
    least_step: int = 0  # Tokens that cannot be computed apart.

    def beside(self, draft: "Footprint") -> "Footprint":
        """A draft model has a row of its own cache for every block, and the first group must keep all of its blocks."""
        return replace(
            self,
            **{
                name: getattr(self, name) + getattr(draft, name)
                for name in ("fixed_bytes", "row_bytes", "position_bytes")
            },
            token_bytes=self.token_bytes + draft.token_bytes * len(growing(self.cache_groups)),
            cache_groups=(*ONE_GROUP, *self.cache_groups[1:]),
        )


def of_description(
    description: Description,
    itemsize: int,
    shards: int,
    cpu_embedding: bool = False,
    draft: bool = False,
    int8_cache: bool = False,
) -> Footprint:
    model, encoder = description.architecture, description.architecture.encoder
    mixers, cache = (
        [one for one in model.attentions.values() if not one.cross],
        plan_cache(model, draft and not encoder),
    )
    # Several shards keep a tied table twice, and loading holds one more matrix for a moment.
    tables = 0 if model.draft_head else 1 if cpu_embedding else 2
    weights = description.weight_bytes(itemsize) + tables * model.vocab_size * model.hidden * itemsize
    position = sum(
        {(one.rotary, one.query_growth): one.head_dim * (1 + bool(one.query_growth)) for one in mixers}.values()
    )
    cached = (
        cache.values_per_block_token(shards, True) if int8_cache else cache.values_per_block_token(shards) * itemsize
    )
    cached += model.hidden * itemsize if model.draft_head else 0
    if model.reads_whole:
        position += _row_values(model)
    if encoder:
        position += _row_values(encoder)  # A source is encoded whole.
        cached += cache.of_encoder(encoder).values_per_block_token(shards) * itemsize
    return Footprint(
        heads=model.fewest_heads,
        context=model.context,
        source_context=encoder.context if encoder else 0,
        generates=not model.pooler,
        scored_context=0 if encoder or model.pooler else model.context,
        active_parameters=(active := description.active_parameter_count()),
        doubling_depth=active // max(1, sum(mixer.work_per_key for mixer in mixers)),
        fixed_bytes=weights + shards * 4 * LOGIT_ROWS * model.vocab_size,
        row_bytes=shards * 4 * (_row_values(model) + (_row_values(encoder) if encoder else 0)),
        position_bytes=shards * 4 * position,
        token_bytes=max(1, cached * cache.blocks_per_position),
        cache_groups=cache.groups,
        state_bytes=4 * model.state_values(shards),
    )


def tower_bytes(description: Description, itemsize: int, shards: int, cached_tokens: int) -> int:
    """Its weights, its buffers, and the embeddings of so many tokens."""
    model, tower = description.architecture, description.architecture.tower
    assert tower
    buffers = shards * 4 * min(model.context, BAND_PATCHES) * (_row_values(model) + 4 * model.hidden)
    # Of each tile in the works: its residual and its queries, and two layers' keys and values.
    buffers += TOWER_SLOTS * model.context * model.hidden * (2 * 4 + 4 * itemsize)
    return description.weight_bytes(itemsize) + buffers + 4 * cached_tokens * tower.outputs * len(tower.mergers)


def of_fallback(config: Any, encoder_decoder: bool, parameters: int, itemsize: int, total: int | None) -> Footprint:
    """An estimate, which takes the decoder for an ordinary transformer. `total` is --max-total-tokens."""
    limits = (getattr(config, name, None) for name in _CONTEXT_NAMES)
    context = next((limit for limit in limits if isinstance(limit, int) and limit > 1), total or _FALLBACK_CONTEXT)
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None)
    cached = 2 * config.num_hidden_layers * hidden * (kv_heads if isinstance(kv_heads, int) else heads) // heads
    return Footprint(
        heads=1,
        context=context,
        source_context=context if encoder_decoder else 0,
        scored_context=0 if encoder_decoder else _FALLBACK_LOGITS // config.vocab_size,
        active_parameters=parameters,
        doubling_depth=0,
        fixed_bytes=parameters * itemsize,
        row_bytes=0,
        position_bytes=4 * 8 * hidden,  # A prompt is computed whole.
        token_bytes=cached * itemsize,
    )


def _row_values(model: Architecture) -> int:
    """Parts of the same sizes share their buffers."""
    parts = (part for layer in model.layers for part in (layer.mixer, layer.mlp) if part)
    own = {(type(part), part.row_values(model.hidden)) for part in parts}
    embeddings = 2 * len(model.layers) * model.layer_embedding.width if model.layer_embedding else 0
    return 4 * model.hidden + embeddings + sum(values for _, values in own)
