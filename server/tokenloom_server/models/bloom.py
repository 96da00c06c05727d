"""BLOOM."""

from typing import Any

from tokenloom_server.models import options
from tokenloom_server.models.description import Architecture, Layer, Layout, Source

# ALiBi sets no limit, and most of these configs give none. This is the length that the models were trained on.
_CONTEXT = 2048


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    head_dim = config.hidden_size // config.n_head
    architecture = Architecture(
        vocab_size=config.vocab_size,
        context=getattr(config, "seq_length", _CONTEXT),
        hidden=config.hidden_size,
        layers=(Layer(head_dim**-0.5),) * config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp=4 * config.hidden_size,
        gated=False,
        activation="gelu_tanh",
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        alibi_slopes=_slopes(config.n_head),
        embedding_norm=True,
        normed_residual=config.apply_residual_connection_post_layernorm,
    )
    modules: dict[str, Source | str] = {
        "embedding": "word_embeddings",
        "embedding_norm": "word_embeddings_layernorm",
        "{}.attention_norm": "h.{}.input_layernorm",
        **options.interleaved_qkv("h.{}.self_attention.query_key_value", head_dim),
        "{}.output": "h.{}.self_attention.dense",
        "{}.mlp_norm": "h.{}.post_attention_layernorm",
        "{}.up": "h.{}.mlp.dense_h_to_4h",
        "{}.down": "h.{}.mlp.dense_4h_to_h",
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return architecture, Layout(modules, prefix=r"transformer\.")


def _slopes(heads: int) -> tuple[float, ...]:
    """A geometric series down to 2^-8 for a power of two of the heads. The rest fall between its first terms."""
    even = 1 << heads.bit_length() - 1
    steps = [*range(1, even + 1), *(extra + 0.5 for extra in range(heads - even))]
    return tuple(2 ** (-8 * step / even) for step in steps)
