"""Reads one rank's slices of the weights, and hands them to the backend."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenloom_model import parts
from tokenloom_model.checkpoints.codes import rounded
from tokenloom_model.checkpoints.interface import read_outputs, stored_rows
from tokenloom_model.description import Description
from tokenloom_model.parameters import Source
from tokenloom_model.sharding import Rows, length
from tokenloom_server import balancing
from tokenloom_server.backends.interface import Backend, Matrix, Norm
from tokenloom_server.backends.quantized import Quantized

_ALL = slice(None)
_WIDENED_ROWS = 512  # Of a quantized table, at a time.


@dataclass
class Held:
    """What a rank has read so far."""

    size: int = 0  # Of its matrices, in bytes.
    # Each matrix, and the outputs that it has of each stored weight.
    matrices: list[tuple[Matrix, list[tuple[Source, Rows]]]] = field(default_factory=list)


class Weights:
    def __init__(self, description: Description, backend: Backend) -> None:
        self._description = description
        self._backend = backend
        self._prefix = ""
        self.architecture = description.architecture
        self.head_is_embedding = description.one_table and (backend.looks_up_codes or not description.rounding)
        self.held = Held()

    def under(self, prefix: str) -> Self:
        """The parameters whose names start so, named without it. What they read counts as held here too."""
        part = copy.copy(self)
        part._prefix += prefix
        return part

    def table(self, module: str, rows: int, columns: slice, on_host: bool = False) -> Matrix:
        """For looking up these columns."""
        name, description = f"{self._prefix}{module}.weight", self._description
        if name == "embedding.weight" and description.one_table and description.rounding:
            runs = (slice(at, min(rows, at + _WIDENED_ROWS)) for at in range(0, rows, _WIDENED_ROWS))
            pieces = (cast(Quantized, self._weight("head", run)) for run in runs)
            weight = torch.cat([one.values()[:, columns].to("cpu", self._backend.dtype) for one in pieces])
        else:
            weight = self._read(name, slice(0, rows), columns)
        return self._counted(self._backend.matrix(weight, on_host=on_host))

    def derived(self, weight: Tensor) -> Matrix:
        """A matrix that was computed from parameters, which no adapter changes."""
        return self._counted(self._backend.matrix(weight.to(self._backend.dtype)))

    def matrix(self, outputs: Mapping[str, Rows], gated: bool = False) -> Matrix:
        """One matrix from the given outputs of each module. Unless they are quantized alike, it is not quantized."""
        return self._joined(outputs, list(self._weights(outputs)), gated)

    def matrices(self, outputs: Mapping[str, Rows]) -> Iterator[tuple[Matrix, slice]]:
        """As few as keep every module in its own format, each with its part of all the outputs."""
        runs: list[dict[str, Tensor | Quantized]] = []
        for module, weight in zip(outputs, self._weights(outputs), strict=True):
            if not (runs and _alike(weight, next(iter(runs[-1].values())))):
                runs.append({})
            runs[-1][module] = weight
        end = 0
        for weights in runs:
            own = {module: outputs[module] for module in weights}
            start, end = end, end + sum(map(length, own.values()))
            yield self._joined(own, list(weights.values()), gated=False), slice(start, end)

    def _joined(self, outputs: Mapping[str, Rows], pieces: Sequence[Tensor | Quantized], gated: bool) -> Matrix:
        weight: Tensor | Quantized
        if isinstance(pieces[0], Quantized) and all(_alike(pieces[0], one) for one in pieces[1:]):
            weight = Quantized.join(cast(Sequence[Quantized], pieces))
        else:
            plain = [one.values().to(self._backend.dtype) if isinstance(one, Quantized) else one for one in pieces]
            weight = torch.cat(plain) if len(plain) > 1 else plain[0]
        matrix = self._counted(self._backend.matrix(weight, self.bias(outputs), gated))
        names = (f"{self._prefix}{module}.weight" for module in outputs)
        sources = zip(map(self._description.adapter_source, names), outputs.values(), strict=True)
        self.held.matrices.append((matrix, list(sources)))
        return matrix

    def _counted(self, matrix: Matrix) -> Matrix:
        self.held.size += matrix.nbytes
        return matrix

    def bias(self, outputs: Mapping[str, Rows]) -> Tensor | None:
        """Zeros for the modules that have none, unless none has."""
        biases = [(self._vector(f"{module}.bias", run), run) for module, run in outputs.items()]
        if all(part is None for part, _ in biases):
            return None
        return torch.cat([torch.zeros(length(run)) if part is None else part for part, run in biases])

    def norm(self, module: str | None, norm: parts.Norm, width: int, group: int | None = None) -> Norm:
        """Without a module it has no weight. A weight for one `group` serves them all."""
        weight, bias, device = torch.ones(width), None, self._backend.device
        if module:
            stored = slice(0, self._description.parameters[f"{self._prefix}{module}.weight"].size)
            weight = (self.tensor(f"{module}.weight", stored) + norm.offset).repeat(width // length(stored))
            bias = self._vector(f"{module}.bias", stored)
        return Norm(
            weight.to(device), None if bias is None else bias.to(device), norm.epsilon, norm.kind == "layer", group
        )

    def on_device(self, parameter: str, outputs: slice) -> Tensor:
        return self.tensor(parameter, outputs).to(self._backend.device)

    def tensor(self, parameter: str, outputs: Rows, *rest: slice) -> Tensor:
        """A part of any parameter that is not quantized, in float32."""
        return self._read(self._prefix + parameter, outputs, *rest).to(torch.float32, copy=True)

    def _vector(self, parameter: str, outputs: Rows) -> Tensor | None:
        present = self._prefix + parameter in self._description.sources
        return self.tensor(parameter, outputs).flatten() if present else None

    def _weights(self, outputs: Mapping[str, Rows]) -> Iterator[Tensor | Quantized]:
        """Of modules that share their inputs."""
        description, gains = self._description, None
        names = [f"{self._prefix}{module}.weight" for module in outputs]
        if description.rounding and all(description.format(name) == rounded(4) for name in names):
            rows = (balancing.sampled_rows(description.parameters[name].shape[0]) for name in names)
            gains = balancing.input_gains(map(self._stored, names, rows))
        return (self._weight(module, run, gains) for module, run in outputs.items())

    def _stored(self, name: str, outputs: Rows) -> Tensor:
        source = self._description.sources[name]
        return as_tensor(read_outputs(self._description.checkpoint.values(source.name), source, outputs))

    def _weight(self, module: str, outputs: Rows, input_gains: Tensor | None = None) -> Tensor | Quantized:
        name, checkpoint = f"{self._prefix}{module}.weight", self._description.checkpoint
        if not (format := self._description.format(name)):
            return self._read(name, outputs)
        source = self._description.sources[name]
        if checkpoint.tensors[source.name].format:
            return Quantized.of(checkpoint.codes(source.name, stored_rows(source, outputs), source.index))
        return self._backend.quantize(self._stored(name, outputs), format.bits, input_gains)

    def _read(self, name: str, outputs: Rows, *rest: slice) -> Tensor:
        source, declared = self._description.sources[name], self._description.parameters.get(name)
        dtype = getattr(torch, declared.dtype) if declared and declared.dtype else self._backend.dtype
        checkpoint = self._description.checkpoint
        if checkpoint.tensors[source.name].format:
            runs = np.split(stored_rows(source, outputs), range(_WIDENED_ROWS, length(outputs), _WIDENED_ROWS))
            pieces = (Quantized.of(checkpoint.codes(source.name, rows, source.index)) for rows in runs)
            tensor = torch.cat([one.values()[_ALL, *rest].to(dtype) for one in pieces])
        else:
            tensor = as_tensor(read_outputs(checkpoint.values(source.name), source, outputs)[_ALL, *rest])
        return tensor.to(dtype)


def _alike(first: Tensor | Quantized, second: Tensor | Quantized) -> bool:
    if isinstance(first, Quantized) and isinstance(second, Quantized):
        return first.alike(second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def as_tensor(values: NDArray[Any]) -> Tensor:
    """On the same memory."""
    if values.dtype == np.uint16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)
