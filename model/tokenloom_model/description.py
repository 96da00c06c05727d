"""An architecture, bound to the checkpoint that holds its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from tokenloom_common.errors import FatalError
from tokenloom_model.architecture import Architecture, Layer
from tokenloom_model.checkpoints.codes import Format, rounded
from tokenloom_model.checkpoints.interface import ITEMSIZES, Checkpoint
from tokenloom_model.parameters import Layout, Parameter, Role, Shape, Source
from tokenloom_model.parts import Recurrent


@dataclass(frozen=True)
class Description:
    architecture: Architecture
    checkpoint: Checkpoint
    sources: Mapping[str, Source]  # By parameter, each checked against the checkpoint.
    prefix: str = ""  # The layout's.
    rounding: int | None = None  # The bits to quantize to while loading.
    published: Mapping[str, Source] | None = None  # The sources in the family's own layout, if these are in another.

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self.architecture.parameters()}

    @property
    def quantization(self) -> str:
        return self.checkpoint.quantization or (f"int{self.rounding}" if self.rounding else "")

    def format(self, parameter: str) -> Format | None:
        """That the backend holds a parameter in, if it is quantized. Only matrices that are multiplied stay so."""
        role = self.parameters[parameter].role
        if not self.rounding:
            return (
                None
                if role in (Role.TABLE, Role.PLAIN)
                else self.checkpoint.tensors[self.sources[parameter].name].format
            )
        # The head keeps more bits, because its errors reach the logits undamped.
        bits = {Role.PROJECTION: self.rounding, Role.EXPERT: self.rounding, Role.HEAD: max(self.rounding, 6)}.get(role)
        return rounded(bits) if bits else None

    def weight_bytes(self, itemsize: float) -> int:
        """On one shard."""
        total = 0.0
        for one in self.parameters.values():
            if format := self.format(one.name):
                total += one.shape[0] * format.row_bytes(one.shape[1])
            elif not (self.one_table and one.name == "embedding.weight"):
                total += one.size * (ITEMSIZES[one.dtype] if one.dtype else itemsize)
        return round(total)

    def adapter_source(self, parameter: str) -> Source:
        """Where the model's safetensors have it, since adapters go by that."""
        return (self.published or self.sources)[parameter]

    @property
    def tied(self) -> bool:
        """Whether one stored tensor is both the embedding and the head."""
        return "head.weight" in self.sources and self.sources["embedding.weight"] == self.sources["head.weight"]

    @property
    def one_table(self) -> bool:
        """Whether the embedding has the head's very values, rounded or not. A quantized checkpoint's is widened."""
        return self.tied and (bool(self.rounding) or not self.format("head.weight"))

    def parameter_count(self) -> int:
        return sum(one.size for one in self.parameters.values() if not (self.tied and one.role is Role.HEAD))

    def active_parameter_count(self) -> int:
        """Those that one token meets."""
        model = self.architecture
        idle = sum(layer.mlp.idle_parameters(model.hidden) for layer in model.layers if layer.mlp)
        if model.layer_embedding:
            idle += self.parameters["layer_embedding.weight"].size
        if model.pooler and not self.tied:  # Its embedding is only looked up, and may be most of it.
            idle += model.vocab_size * model.hidden
        return self.parameter_count() - idle


def bind(architecture: Architecture, layout: Layout, checkpoint: Checkpoint) -> Description:
    """Match parameters to stored tensors, so that each is filled once and nothing stored is left over."""
    for mixer in architecture.mixers.values():
        if mixer.heads % (mixer.key_heads if isinstance(mixer, Recurrent) else getattr(mixer, "kv_heads", 1)):
            raise FatalError(f"config.json has {mixer.heads} heads, not a multiple of its KV heads")
    names = {re.sub(f"^{layout.prefix}", "", name): name for name in checkpoint.tensors}
    wanted: dict[str, tuple[Source, Shape]] = {}
    for parameter in architecture.parameters():
        choices = layout.sources_of(parameter)
        stored = {one: checkpoint.tensors[names[one.name]].shape for one in choices if one.name in names}
        # Where one name may be stored either way round, its shape tells.
        fitting = [one for one, shape in stored.items() if shape[::-1][one.transposed :][:1] == parameter.shape[-1:]]
        source = [*fitting, *stored, choices[-1]][0]
        if source.name in names and checkpoint.tensors[names[source.name]].format:
            source = replace(source, transposed=False)
            # AutoGPTQ saved a bias with every module, whether or not the model has one.
            if source.name.endswith("weight") and (bias := source.name.removesuffix("weight") + "bias") in names:
                wanted[parameter.name.removesuffix("weight") + "bias"] = replace(source, name=bias), parameter.shape[:1]
        wanted[parameter.name] = source, parameter.shape
    copies = [f"{module}.weight" for module in layout.embedding_copies if f"{module}.weight" in names]
    if copies and wanted["embedding.weight"][0].name not in names:
        wanted["embedding.weight"] = Source(copies[0]), wanted["embedding.weight"][1]
    if layout.head_bias in names:
        wanted["head.bias"] = Source(layout.head_bias, transposed=True), (architecture.vocab_size, 1)
    if architecture.tied and "head.weight" in wanted:
        # Either may be the copy that was saved. If both were, both are used, as in transformers.
        for absent, present in ("head.weight", "embedding.weight"), ("embedding.weight", "head.weight"):
            if wanted[absent][0].name not in names:
                wanted[absent] = wanted[present]

    expected = {names[copy]: wanted["embedding.weight"][1] for copy in copies}
    for source, (outputs, *inputs) in wanted.values():
        if source.name not in names:
            codes = source.name.removesuffix("weight") + "qweight" in names
            hint = "; it is quantized, but config.json has no quantization_config" if codes else ""
            raise FatalError(f"the checkpoint lacks the parameter {source.name}{hint}")
        shape = (source.stored(outputs - 1) + 1, *inputs)
        shape = (*(() if source.index is None else [source.index + 1]), *(shape[::-1] if source.transposed else shape))
        # A tensor that holds several parameters ends where the last of them does.
        expected[names[source.name]] = tuple(map(max, shape, expected.get(names[source.name], shape)))
    for name, (shape, *_) in checkpoint.tensors.items():
        if name not in expected and not re.search(layout.unused, name):
            raise FatalError(f"the checkpoint holds {name}, which the model in its config.json does not have")
        if expected.get(name, shape) != shape:
            raise FatalError(f"{name} has shape {list(shape)}, but config.json implies {list(expected[name])}")
    sources = {parameter: replace(source, name=names[source.name]) for parameter, (source, _) in wanted.items()}
    return Description(architecture, checkpoint, sources, layout.prefix)


def bind_draft_head(architecture: Architecture, layout: Layout, checkpoint: Checkpoint) -> Description | None:
    """Its layer is like the last that attends, with the last one's MLP."""
    names = layout.draft_head
    if not (names and architecture.attentions):
        return None
    mixer = architecture.mixers[list(architecture.attentions)[-1]]
    head = replace(architecture, layers=(Layer(mixer, architecture.layers[-1].mlp),), draft_head=True)
    join = names.sources_of(next(one for one in head.parameters() if one.name == "join.weight"))[-1].name
    if not any(re.sub(f"^{names.prefix}", "", name) == join for name in checkpoint.tensors):
        return None
    return bind(head, names, checkpoint)
