"""Config options that several families read. One that changes the maths is implemented or refused by name."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tokenloom_common.errors import FatalError
from tokenloom_model.parameters import Entry, Source
from tokenloom_model.parts import Activation, DenseMlp

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "relu2",
}


def unsupported(option: str, value: object) -> FatalError:
    problem = f"config.json sets {option} to {value!r}, which Tokenloom's kernels do not implement"
    return FatalError(f"{problem}; --backend transformers may serve it")


def activation(config: Any, option: str) -> Activation:
    name = getattr(config, option)
    if name not in _ACTIVATIONS:
        raise unsupported(option, name)
    return _ACTIVATIONS[name]


def refuse_if_set(config: Any, *options: str) -> None:
    for option in options:
        if getattr(config, option, None):
            raise unsupported(option, getattr(config, option))


def fused_qkv(name: str, queries: int, keys: int, transposed: bool = False) -> dict[str, Source]:
    """One tensor that holds all the queries, then the keys, then the values."""
    starts = {"{}.query": 0, "{}.key": queries, "{}.value": queries + keys}
    return {module: Source(name, start, transposed) for module, start in starts.items()}


def interleaved_qkv(name: str, head_dim: int) -> dict[str, Source]:
    """One tensor that holds the first head's query, key and value, then the second's."""
    return {
        module: replace(source, run=head_dim, gap=2 * head_dim)
        for module, source in fused_qkv(name, head_dim, head_dim).items()
    }


def require(config: Any, option: str, value: object) -> None:
    """A version of transformers that lacks the option always computes with this value."""
    if getattr(config, option, value) != value:
        raise unsupported(option, getattr(config, option))


def one_after_another(name: str, outputs: Mapping[str, int], gap: bool = False) -> dict[str, Source]:
    """One tensor that holds so many outputs of each module in turn. With a `gap`, that pattern repeats."""
    starts, period = accumulate(outputs.values(), initial=0), sum(outputs.values())
    return {
        module: Source(name, start, run=run, gap=period - run) if gap else Source(name, start)
        for (module, run), start in zip(outputs.items(), starts, strict=False)
    }


def experts(
    block: str, mlp: DenseMlp, names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
) -> dict[str, Entry]:
    """Under `block`, one by one with these `names`, or stacked as transformers holds them in memory."""
    first = f"{block}.gate_up_proj" if mlp.gated else f"{block}.up_proj"
    return {
        **{"{}.{}." + role: f"{block}.{{}}.{name}" for role, name in zip(("gate", "up", "down"), names, strict=True)},
        "{}.{}.gate.weight": Source(first, index=0),
        "{}.{}.up.weight": Source(first, mlp.width if mlp.gated else 0, index=0),
        "{}.{}.down.weight": Source(f"{block}.down_proj", index=0),
    }


def shared_expert(block: str) -> dict[str, Entry]:
    return {"{}.shared_" + role: f"{block}.{role}_proj" for role in ("gate", "up", "down")}
