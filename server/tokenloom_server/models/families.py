"""From a transformers config and a checkpoint's tensors to a checked description."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from tokenloom_common.errors import FatalError
from tokenloom_server.models import bart, bloom, gemma, gpt2, gpt_neox, llama, mistral, phi3, qwen, starcoder2, t5
from tokenloom_server.models.description import Architecture, Description, Layout, Shape, Source
from tokenloom_server.models.packing import Packing

# Takes a config, and --max-total-tokens if it was given. A derived limit must not decide any maths.
Family = Callable[[Any, int | None], tuple[Architecture, Layout]]

FAMILIES: dict[str, Family] = {
    "bart": bart.describe,
    "bloom": bloom.describe,
    "gemma2": gemma.describe_2,
    "gemma3": gemma.describe_3,
    "gemma3_text": gemma.describe_3_text,
    "gpt2": gpt2.describe,
    "gpt_bigcode": gpt2.describe_bigcode,
    "gpt_neox": gpt_neox.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "mixtral": mistral.describe_mixtral,
    "phi3": phi3.describe,
    "qwen2": qwen.describe_2,
    "qwen3": qwen.describe_3,
    "qwen3_moe": qwen.describe_3_moe,
    "starcoder2": starcoder2.describe,
    "t5": t5.describe,
}


def bind(
    architecture: Architecture, layout: Layout, stored: Mapping[str, Shape], packing: Packing | None = None
) -> Description:
    """Match parameters to stored tensors, so that each is filled once and nothing stored is left over."""
    if architecture.heads % architecture.kv_heads:
        raise FatalError(f"config.json has {architecture.heads} heads, not a multiple of its KV heads")
    packed = packing.weights if packing else {}
    parts = {part for name, weight in packed.items() for part in weight.tensors(name).values()}
    stored = {name: shape for name, shape in stored.items() if name not in parts}
    stored |= {name: (weight.outputs, weight.inputs) for name, weight in packed.items()}
    names = {re.sub(f"^{layout.prefix}", "", name): name for name in stored}
    wanted = {parameter: (source, shape) for parameter, source, shape in _parameters(architecture, layout)}
    for parameter, (source, shape) in list(wanted.items()):
        if names.get(source.name) in packed:
            if parameter.rpartition(".")[0].rpartition(".")[2] in ("embedding", "positions", "distance_bias"):
                raise FatalError(f"{source.name} is quantized, and Tokenloom reads no quantized table")
            wanted[parameter] = (source := replace(source, transposed=False)), shape
            # AutoGPTQ saved a bias with every module, whether or not the model has one.
            if (bias := source.name.removesuffix("weight") + "bias") in names:
                wanted[parameter.removesuffix("weight") + "bias"] = replace(source, name=bias), shape[:1]
    copies = [f"{module}.weight" for module in layout.embedding_copies if f"{module}.weight" in names]
    if copies and wanted["embedding.weight"][0].name not in names:
        wanted["embedding.weight"] = Source(copies[0]), wanted["embedding.weight"][1]
    if layout.head_bias in names:
        wanted["head.bias"] = Source(layout.head_bias, transposed=True), (architecture.vocab_size, 1)
    if architecture.tied:
        # Either may be the copy that was saved. If both were, both are used, as in transformers.
        for absent, present in ("head.weight", "embedding.weight"), ("embedding.weight", "head.weight"):
            if wanted[absent][0].name not in names:
                wanted[absent] = wanted[present]

    expected = {names[copy]: wanted["embedding.weight"][1] for copy in copies}
    for source, (outputs, *inputs) in sorted(wanted.values(), key=lambda entry: entry[0].start):
        if source.name not in names:
            codes = source.name.removesuffix("weight") + "qweight" in names
            hint = "; it is quantized, but config.json has no quantization_config" if codes else ""
            raise FatalError(f"the checkpoint lacks the parameter {source.name}{hint}")
        shape = (source.stored(outputs - 1) + 1, *inputs)
        expected[names[source.name]] = shape[::-1] if source.transposed else shape
    for name, shape in stored.items():
        if name not in expected and not re.search(layout.unused, name):
            raise FatalError(f"the checkpoint holds {name}, which the model in its config.json does not have")
        if expected.get(name, shape) != shape:
            raise FatalError(f"{name} has shape {list(shape)}, but config.json implies {list(expected[name])}")
    parameters = {parameter: replace(source, name=names[source.name]) for parameter, (source, _) in wanted.items()}
    return Description(architecture, parameters, layout.prefix, packing)


def _parameters(architecture: Architecture, layout: Layout) -> Iterator[tuple[str, Source, Shape]]:
    for module, shape, has_bias in architecture.modules():
        entry = layout.modules.get(module) or layout.modules[re.sub(r"\d+", "{}", module)]
        source = Source(entry) if isinstance(entry, str) else entry
        name = source.name.format(*re.findall(r"\d+", module))
        yield f"{module}.weight", replace(source, name=f"{name}.weight"), shape
        if has_bias:
            yield f"{module}.bias", replace(source, name=f"{name}.bias", transposed=False), shape[:1]
