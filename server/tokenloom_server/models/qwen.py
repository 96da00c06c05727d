"""Qwen2, Qwen3 and Qwen3-MoE."""

from dataclasses import replace
from typing import Any

from tokenloom_server.models import llama
from tokenloom_server.models.description import Architecture, Experts, Layout


def describe_2(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    return replace(llama.base(config, length), qkv_bias=True), llama.LAYOUT


def describe_3(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    bias = config.attention_bias
    return replace(llama.base(config, length), qkv_bias=bias, output_bias=bias, qk_norm=True), llama.LAYOUT


def describe_3_moe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    dense, layout = describe_3(config, length)
    if not config.num_experts:
        return dense, layout
    experts = Experts(
        config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    )
    layers = tuple(
        replace(layer, sparse=index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0)
        for index, layer in enumerate(dense.layers)
    )
    modules = {
        "{}.router": "layers.{}.mlp.gate",
        "{}.{}.gate": "layers.{}.mlp.experts.{}.gate_proj",
        "{}.{}.up": "layers.{}.mlp.experts.{}.up_proj",
        "{}.{}.down": "layers.{}.mlp.experts.{}.down_proj",
    }
    return replace(dense, layers=layers, experts=experts), layout.with_modules(modules)
