"""Phi-3, and Phi-4, which shares its config."""

from typing import Any

from tokenloom_server.models import llama, options
from tokenloom_server.models.description import Architecture, Layout, Source


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    model = llama.base(config, length, partial_rotary=True)
    modules = {
        **options.fused_qkv(
            "layers.{}.self_attn.qkv_proj", model.heads * model.head_dim, model.kv_heads * model.head_dim
        ),
        "{}.gate": Source("layers.{}.mlp.gate_up_proj"),
        "{}.up": Source("layers.{}.mlp.gate_up_proj", start=model.mlp),
    }
    return model, llama.LAYOUT.with_modules(modules)
