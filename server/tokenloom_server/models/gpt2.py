"""GPT-2, and GPTBigCode, which varies it."""

from dataclasses import replace
from typing import Any

from tokenloom_server.models import options
from tokenloom_server.models.description import Architecture, Layer, Layout, Source


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    model = _base(config)
    if config.scale_attn_by_inverse_layer_idx:
        layers = (Layer(layer.attention_scale / number) for number, layer in enumerate(model.layers, 1))
        model = replace(model, layers=tuple(layers))
    qkv = options.fused_qkv("h.{}.attn.c_attn", model.hidden, model.hidden, transposed=True)
    return model, _layout(transposed=True).with_modules(qkv)


def describe_bigcode(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    model, layout = _base(config), _layout(transposed=False)
    if not config.multi_query:
        return model, layout.with_modules(options.interleaved_qkv("h.{}.attn.c_attn", model.head_dim))
    return replace(model, kv_heads=1), layout.with_modules(
        options.fused_qkv("h.{}.attn.c_attn", model.hidden, model.head_dim)
    )


def _base(config: Any) -> Architecture:
    options.refuse_if_set(config, "add_cross_attention")
    head_dim = config.n_embd // config.n_head
    return Architecture(
        vocab_size=config.vocab_size,
        context=config.n_positions,
        hidden=config.n_embd,
        layers=(Layer(head_dim**-0.5 if config.scale_attn_weights else 1.0),) * config.n_layer,
        heads=config.n_head,
        kv_heads=config.n_head,
        head_dim=head_dim,
        mlp=config.n_inner or 4 * config.n_embd,
        gated=False,
        activation=options.activation(config, "activation_function"),
        norm="layer",
        norm_epsilon=config.layer_norm_epsilon,
        tied=config.tie_word_embeddings,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


def _layout(transposed: bool) -> Layout:
    modules: dict[str, Source | str] = {
        "embedding": "wte",
        "positions": "wpe",
        "{}.attention_norm": "h.{}.ln_1",
        "{}.output": Source("h.{}.attn.c_proj", transposed=transposed),
        "{}.mlp_norm": "h.{}.ln_2",
        "{}.up": Source("h.{}.mlp.c_fc", transposed=transposed),
        "{}.down": Source("h.{}.mlp.c_proj", transposed=transposed),
        "final_norm": "ln_f",
        "head": "lm_head",
    }
    return Layout(modules, prefix=r"transformer\.", unused=r"(\.attn|^transformer)\.(masked_)?bias$")
