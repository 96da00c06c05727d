"""GPT-NeoX, such as Pythia."""

from dataclasses import replace
from typing import Any

from tokenloom_server.models import llama, options
from tokenloom_server.models.description import Architecture, Layout, Source


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    architecture = replace(
        llama.base(config, length, windowed=False, partial_rotary=True, epsilon="layer_norm_eps"),
        gated=False,
        norm="layer",
        qkv_bias=config.attention_bias,
        output_bias=config.attention_bias,
        mlp_bias=True,
        parallel_residual=config.use_parallel_residual,
    )
    modules: dict[str, Source | str] = {
        "embedding": "embed_in",
        "{}.attention_norm": "layers.{}.input_layernorm",
        **options.interleaved_qkv("layers.{}.attention.query_key_value", architecture.head_dim),
        "{}.output": "layers.{}.attention.dense",
        "{}.mlp_norm": "layers.{}.post_attention_layernorm",
        "{}.up": "layers.{}.mlp.dense_h_to_4h",
        "{}.down": "layers.{}.mlp.dense_4h_to_h",
        "final_norm": "final_layer_norm",
        "head": "embed_out",
    }
    return architecture, Layout(modules, prefix=r"gpt_neox\.", unused=r"\.attention\.(masked_)?bias$|\.inv_freq$")
