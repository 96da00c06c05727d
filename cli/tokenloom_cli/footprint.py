"""What a model asks of a machine, and how long its sequences may be."""

from dataclasses import dataclass, replace
from typing import Any

from tokenloom_cli.settings import Dtype
from tokenloom_server.config import LOGIT_ROWS
from tokenloom_server.models.description import Architecture, Description
from tokenloom_server.sharding import kv_heads_for, length, split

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

    def beside(self, draft: "Footprint") -> "Footprint":
        sizes = "fixed_bytes", "row_bytes", "position_bytes", "token_bytes"
        return replace(self, **{name: getattr(self, name) + getattr(draft, name) for name in sizes})


def of_description(description: Description, dtype: Dtype, shards: int, cpu_embedding: bool = False) -> Footprint:
    model, encoder = description.architecture, description.architecture.encoder
    # Several shards keep a tied table twice, and loading holds one more matrix for a moment.
    weights = (
        description.weight_bytes(dtype.itemsize)
        + (2 - cpu_embedding) * model.vocab_size * model.hidden * dtype.itemsize
    )
    # Each rotary table, and as much as five more while one is being made.
    position = (len({layer.rotary for layer in model.layers}) + 5) * model.head_dim
    cached = len(model.layers) * _cached_values(model, shards)
    if encoder:
        position += _row_values(encoder)  # A source is encoded whole.
        cached += _cached_values(encoder, shards)
    # Two multiply-adds for each value of a query, and about as much as one more for the softmax.
    attending = 3 * model.heads * model.head_dim * len(model.layers)
    return Footprint(
        heads=min(model.heads, (encoder or model).heads),
        context=model.context,
        source_context=encoder.context if encoder else 0,
        scored_context=0 if encoder else model.context,
        active_parameters=description.active_parameter_count(),
        doubling_depth=description.active_parameter_count() // attending,
        fixed_bytes=weights + shards * 4 * LOGIT_ROWS * model.vocab_size,
        row_bytes=shards * 4 * (_row_values(model) + (_row_values(encoder) if encoder else 0)),
        position_bytes=shards * 4 * position,
        token_bytes=cached * dtype.itemsize,
    )


def of_fallback(config: Any, encoder_decoder: bool, parameters: int, dtype: Dtype, total: int | None) -> Footprint:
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
        fixed_bytes=parameters * dtype.itemsize,
        row_bytes=0,
        position_bytes=4 * 8 * hidden,  # A prompt is computed whole.
        token_bytes=cached * dtype.itemsize,
    )


def _row_values(model: Architecture) -> int:
    values = 4 * model.hidden + 2 * (model.heads + model.kv_heads) * model.head_dim + model.mlp
    return values + (model.experts.active * (2 * model.hidden + model.experts.mlp) if model.experts else 0)


def _cached_values(model: Architecture, shards: int) -> int:
    """For one token in one layer."""
    kv_heads = sum(length(kv_heads_for(heads, model)) for heads in split(model.heads, shards))
    padded_head_dim = -(-model.head_dim // 16) * 16
    return 2 * kv_heads * padded_head_dim
