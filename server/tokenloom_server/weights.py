"""Reads one rank's slices of the safetensors files."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import torch
from safetensors import safe_open
from torch import Tensor

from tokenloom_common.errors import FatalError
from tokenloom_server.models.description import Description, Source
from tokenloom_server.ops.interface import Backend, Matrix, Norm, Quantized
from tokenloom_server.quantized import join, read_packed
from tokenloom_server.sharding import length

_ALL = slice(None)


@dataclass
class Held:
    """What a rank has read so far."""

    size: int = 0  # In bytes.
    # Each matrix, and the outputs that it has of each stored weight.
    matrices: list[tuple[Matrix, list[tuple[Source, slice]]]] = field(default_factory=list)


class Weights:
    def __init__(self, description: Description, files: Mapping[str, Path], backend: Backend) -> None:
        self._description = description
        self._files = files
        self._backend = backend
        # A lookup needs the table unquantized, and then a tied head is another matrix.
        self.tied = description.tied and not description.code_bits("head")
        self.held = Held()

    @property
    def _sources(self) -> Mapping[str, Source]:
        return self._description.parameters

    def under(self, prefix: str) -> Self:
        """The modules whose names start so, named without it. What they read counts as held here too."""
        part = copy.copy(self)
        sources = {name[len(prefix) :]: one for name, one in self._sources.items() if name.startswith(prefix)}
        part._description = replace(self._description, parameters=sources)
        return part

    def matrix(
        self, outputs: Mapping[str, slice], inputs: slice = _ALL, gated: bool = False, on_host: bool = False
    ) -> Matrix:
        """One matrix from the given outputs of each module, one after another."""
        parts = [(self._sources[f"{module}.weight"], run) for module, run in outputs.items()]
        bits = [self._description.code_bits(module) for module in outputs]
        weight: Tensor | Quantized
        if all(bits):
            weight = join([self._quantized(*part, each) for part, each in zip(parts, bits, strict=True) if each])
            self.held.size += weight.codes.numel() * weight.bits // 8 + weight.scales.nbytes + weight.zeros.nbytes
        elif any(bits):
            raise FatalError(f"of {' and '.join(source.name for source, _ in parts)}, all or none must be quantized")
        else:
            weights = [self._read(source, run, inputs) for source, run in parts]
            weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        biases = [(self._vector(f"{module}.bias", run), run) for module, run in outputs.items()]
        bias = None
        if any(part is not None for part, _ in biases):
            bias = torch.cat([torch.zeros(length(run)) if part is None else part for part, run in biases])
        matrix = self._backend.matrix(weight, bias, gated, on_host)
        self.held.matrices.append((matrix, parts))
        return matrix

    def norm(self, module: str, width: int | None = None) -> Norm:
        model = self._description.architecture
        whole = slice(0, width or model.hidden)
        weight, bias = self._vector(f"{module}.weight", whole), self._vector(f"{module}.bias", whole)
        assert weight is not None
        device = self._backend.device
        weight, bias = (weight + model.norm_offset).to(device), None if bias is None else bias.to(device)
        return Norm(weight, bias, model.norm_epsilon, centered=model.norm == "layer")

    def table(self, module: str, rows: int, columns: slice) -> Tensor:
        return self._read(self._sources[f"{module}.weight"], slice(0, rows), columns).to(torch.float32, copy=True)

    def _vector(self, parameter: str, outputs: slice) -> Tensor | None:
        if (source := self._sources.get(parameter)) is None:
            return None
        vector = self._read(source, outputs, _ALL)[:, 0] if source.transposed else self._read(source, outputs)
        return vector.to(torch.float32, copy=True)

    def _quantized(self, source: Source, outputs: slice, bits: int) -> Quantized:
        if packing := self._description.packing:
            return read_packed(self._open, packing, source, outputs)
        with self._open(source.name) as file:
            return self._backend.quantize(read_outputs(file, source, outputs, _ALL), bits)

    def _open(self, tensor: str) -> safe_open:
        """For each read, so that the file's mapped pages never add up to a second copy of the model."""
        return safe_open(self._files[tensor], framework="pt")

    def _read(self, source: Source, outputs: slice, *inputs: slice) -> Tensor:
        with self._open(source.name) as file:
            tensor = read_outputs(file, source, outputs, *inputs)
        self.held.size += tensor.numel() * self._backend.dtype.itemsize
        return tensor.to(self._backend.dtype)


def read_outputs(file: safe_open, source: Source, outputs: slice, *inputs: slice) -> Tensor:
    index = (slice(source.stored(outputs.start), source.stored(outputs.stop - 1) + 1), *inputs)
    stored = file.get_slice(source.name)
    tensor: Tensor = stored[index[::-1]].T if source.transposed else stored[index]
    if source.gap:
        tensor = tensor[[source.stored(output) - index[0].start for output in range(outputs.start, outputs.stop)]]
    return tensor
