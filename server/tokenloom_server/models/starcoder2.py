"""StarCoder2."""

from dataclasses import replace
from typing import Any

from tokenloom_server.models import llama
from tokenloom_server.models.description import Architecture, Layout


def describe(config: Any, length: int | None) -> tuple[Architecture, Layout]:
    base, bias = llama.base(config, length, epsilon="norm_epsilon"), config.use_bias
    architecture = replace(base, gated=False, norm="layer", qkv_bias=bias, output_bias=bias, mlp_bias=bias)
    return architecture, llama.LAYOUT.with_modules({"{}.up": "layers.{}.mlp.c_fc", "{}.down": "layers.{}.mlp.c_proj"})
