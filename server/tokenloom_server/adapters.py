"""The adapters that one rank holds."""

from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from tokenloom_server.config import ADAPTER_PLAN, ADAPTER_TENSORS, AdapterPlan
from tokenloom_server.models.description import Source
from tokenloom_server.ops.interface import Backend, Matrix
from tokenloom_server.sharding import length
from tokenloom_server.weights import Weights, read_outputs


class Adapters:
    def __init__(self, weights: Weights, backend: Backend) -> None:
        self._matrices = weights.held.matrices
        self._backend = backend
        self.virtual_tokens: dict[int, Tensor] = {}  # By adapter: [tokens, hidden].

    def load(self, adapter: int, folder: Path) -> None:
        """From a private folder, where the launcher has put a copy that it checked."""
        plan = AdapterPlan.from_json((folder / ADAPTER_PLAN).read_text())
        with safe_open(folder / ADAPTER_TENSORS, framework="pt") as file:
            if plan.embeddings:
                embeddings = read_outputs(file, Source(plan.embeddings), slice(0, plan.virtual_tokens))
                self.virtual_tokens[adapter] = embeddings.to(self._backend.device, torch.float32, copy=True)
            for matrix, parts in self._matrices:
                self._adapt(matrix, parts, adapter, plan, file)

    def unload(self, adapter: int) -> None:
        self.virtual_tokens.pop(adapter, None)
        for matrix, _ in self._matrices:
            self._backend.forget(matrix, adapter)

    def _adapt(
        self, matrix: Matrix, parts: list[tuple[Source, slice]], adapter: int, plan: AdapterPlan, file: safe_open
    ) -> None:
        """Every rank holds each whole `down` and its own outputs of `up`, so no sum crosses a shard here either."""
        names = dict.fromkeys(source.name for source, _ in parts if source.name in plan.factors)
        if not names:
            return
        downs, ups = [], []
        for name in names:
            factors = plan.factors[name]
            downs.append(file.get_tensor(factors.down).float())
            column = [
                read_outputs(file, replace(source, name=factors.up, transposed=False), outputs).float()
                if source.name == name
                else torch.zeros(length(outputs), len(downs[-1]))
                for source, outputs in parts
            ]
            ups.append(torch.cat(column) * factors.scale)
        dtype = self._backend.dtype
        self._backend.adapt(matrix, adapter, torch.cat(downs).to(dtype), torch.cat(ups, dim=1).to(dtype))
