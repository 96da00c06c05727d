"""GPT-2."""

from typing import Any

from tokenloom_server.models import options
from tokenloom_server.models.description import Architecture, Layout, Source


def describe(config: Any) -> tuple[Architecture, Layout]:
    if config.add_cross_attention:
        raise options.unsupported("add_cross_attention", True)
    hidden, head_dim = config.n_embd, config.n_embd // config.n_head
    scale = head_dim**-0.5 if config.scale_attn_weights else 1.0
    architecture = Architecture(
        vocab_size=config.vocab_size,
        context=config.n_positions,
        hidden=hidden,
        layers=config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        attention_scales=tuple(
            scale / (layer + 1) if config.scale_attn_by_inverse_layer_idx else scale for layer in range(config.n_layer)
        ),
        attention_bias=True,
        mlp=config.n_inner or 4 * hidden,
        mlp_bias=True,
        gated=False,
        activation=options.activation(config, "activation_function"),
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        rotary=None,
        tied=config.tie_word_embeddings,
    )
    modules: dict[str, Source | str] = {
        "embedding": "wte",
        "positions": "wpe",
        "{}.attention_norm": "h.{}.ln_1",
        "{}.query": Source("h.{}.attn.c_attn", transposed=True),
        "{}.key": Source("h.{}.attn.c_attn", start=hidden, transposed=True),
        "{}.value": Source("h.{}.attn.c_attn", start=2 * hidden, transposed=True),
        "{}.output": Source("h.{}.attn.c_proj", transposed=True),
        "{}.mlp_norm": "h.{}.ln_2",
        "{}.up": Source("h.{}.mlp.c_fc", transposed=True),
        "{}.down": Source("h.{}.mlp.c_proj", transposed=True),
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return architecture, Layout(modules, prefix="transformer.", unused=r"\.attn\.(masked_)?bias$")
