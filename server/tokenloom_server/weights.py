"""Reads one rank's slices of the safetensors files."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tokenloom_server.models.description import Description
from tokenloom_server.ops.interface import Backend, Matrix, Norm

_ALL = slice(None)


class Weights:
    def __init__(self, description: Description, files: Mapping[str, Path], backend: Backend) -> None:
        self._architecture = description.architecture
        self._sources = description.parameters
        self._files = files
        self._backend = backend
        self.tied = description.tied
        self.bytes_held = 0

    def matrix(self, outputs: Mapping[str, slice], inputs: slice = _ALL, gated: bool = False) -> Matrix:
        """One matrix from the given outputs of each module, one after another."""
        weights = [self._read(f"{module}.weight", run, inputs) for module, run in outputs.items()]
        biases = [self._vector(f"{module}.bias", run) for module, run in outputs.items()]
        bias = torch.cat([part for part in biases if part is not None]) if biases[0] is not None else None
        return self._backend.matrix(torch.cat(weights) if len(weights) > 1 else weights[0], bias, gated)

    def norm(self, module: str, width: int | None = None) -> Norm:
        model = self._architecture
        whole = slice(0, width or model.hidden)
        weight, bias = self._vector(f"{module}.weight", whole), self._vector(f"{module}.bias", whole)
        assert weight is not None
        return Norm(weight + model.norm_offset, bias, model.norm_epsilon, centered=model.norm == "layer")

    def _vector(self, parameter: str, outputs: slice) -> Tensor | None:
        return self._read(parameter, outputs).to(torch.float32, copy=True) if parameter in self._sources else None

    def _read(self, parameter: str, outputs: slice, *inputs: slice) -> Tensor:
        source = self._sources[parameter]
        index = (slice(source.stored(outputs.start), source.stored(outputs.stop - 1) + 1), *inputs)
        # Opened for each read, so that the file's mapped pages never add up to a second copy of the model.
        with safe_open(self._files[source.name], framework="pt") as file:
            stored = file.get_slice(source.name)
            tensor: Tensor = stored[index[::-1]].T if source.transposed else stored[index]
        if source.gap:
            tensor = tensor[[source.stored(output) - index[0].start for output in range(outputs.start, outputs.stop)]]
        self.bytes_held += tensor.numel() * self._backend.dtype.itemsize
        return tensor.to(self._backend.dtype)
