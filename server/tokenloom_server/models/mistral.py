"""Mistral and Mixtral."""

from dataclasses import replace
from typing import Any

from tokenloom_server.models import llama
from tokenloom_server.models.description import Architecture, Experts, Layout


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    return llama.base(config, length), llama.LAYOUT


def describe_mixtral(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    dense = llama.base(config, length)
    experts = Experts(config.num_local_experts, config.num_experts_per_tok, config.intermediate_size, normalize=True)
    layers = tuple(replace(layer, sparse=True) for layer in dense.layers)
    modules = {
        "{}.router": "layers.{}.block_sparse_moe.gate",
        "{}.{}.gate": "layers.{}.block_sparse_moe.experts.{}.w1",
        "{}.{}.up": "layers.{}.block_sparse_moe.experts.{}.w3",
        "{}.{}.down": "layers.{}.block_sparse_moe.experts.{}.w2",
    }
    return replace(dense, layers=layers, experts=experts), llama.LAYOUT.with_modules(modules)
