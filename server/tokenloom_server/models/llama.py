"""Llama, and the models that share its config, such as SmolLM2."""

from typing import Any

from tokenloom_server.models import options
from tokenloom_server.models.description import Architecture, Layout


def describe(config: Any) -> tuple[Architecture, Layout]:
    architecture = Architecture(
        vocab_size=config.vocab_size,
        context=config.max_position_embeddings,
        hidden=config.hidden_size,
        layers=config.num_hidden_layers,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=config.head_dim,
        attention_scales=(config.head_dim**-0.5,) * config.num_hidden_layers,
        attention_bias=config.attention_bias,
        mlp=config.intermediate_size,
        mlp_bias=config.mlp_bias,
        gated=True,
        activation=options.activation(config, "hidden_act"),
        norm="rms",
        norm_epsilon=config.rms_norm_eps,
        rotary=options.rotary(config, config.head_dim),
        tied=config.tie_word_embeddings,
    )
    modules = {
        "embedding": "embed_tokens",
        "{}.attention_norm": "layers.{}.input_layernorm",
        "{}.query": "layers.{}.self_attn.q_proj",
        "{}.key": "layers.{}.self_attn.k_proj",
        "{}.value": "layers.{}.self_attn.v_proj",
        "{}.output": "layers.{}.self_attn.o_proj",
        "{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "{}.gate": "layers.{}.mlp.gate_proj",
        "{}.up": "layers.{}.mlp.up_proj",
        "{}.down": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
        "head": "lm_head",
    }
    return architecture, Layout(modules, prefix="model.", unused=r"rotary_emb\.inv_freq$")
