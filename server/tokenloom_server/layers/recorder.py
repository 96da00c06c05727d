"""What every part of a stack records with: the rank's weights, its buffers, and the residual stream."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from tokenloom_common.config import Limits
from tokenloom_model.architecture import Architecture
from tokenloom_model.sharding import Rows, length, listed, split_features
from tokenloom_server.backends.interface import Backend
from tokenloom_server.exchange import Exchange
from tokenloom_server.weights import Weights

# A part records all but its last operation, and returns one of these. That records writing this rank's columns of the
# part's output to a buffer, or adding them to it.
Output = Callable[[Tensor, bool], None]


@dataclass(frozen=True)
class Rank:
    backend: Backend
    exchange: Exchange
    limits: Limits
    blocks: int  # In the KV pool.
    cpu_embedding: bool = False  # Whether tables that are only looked up stay on the host.
    int8_cache: bool = False


class Recorder:
    def __init__(self, model: Architecture, weights: Weights, rank: Rank, rows: int, last_cached: str | None) -> None:
        """What follows the cache of the mixer with the prefix `last_cached` goes to the `ending`."""
        self.model, self.weights, self.rank = model, weights, rank
        self.body, self.ending = rank.backend.program(), rank.backend.program()
        self.ops = self.body  # The program that is being recorded.
        self._last_cached = last_cached
        self._rows = rows
        self._buffers: dict[tuple[str, int, int], Tensor] = {}
        self._hidden_parts, self.hidden = self.split_features(model.hidden)  # The second is this rank's columns.
        self.residual = self.buffer("residual", model.hidden, gathered=True)
        self.normed = self.buffer("normed", model.hidden, operand=True)

    def split_features(self, width: int) -> tuple[list[slice], slice]:
        """Every rank's columns, and this one's."""
        parts = split_features(width, self.rank.exchange.ranks)
        return parts, parts[self.rank.exchange.rank]

    def buffer(self, name: str, columns: int, operand: bool = False, gathered: bool = False, slots: int = 1) -> Tensor:
        """Made when first asked for, and then shared by every layer that asks for the same."""
        if (key := (name, columns, slots)) not in self._buffers:
            dtype = self.rank.backend.operand_dtype if operand else torch.float32
            self._buffers[key] = self.rank.exchange.buffer(self._rows * slots, columns, dtype, gathered)
        return self._buffers[key]

    def gather(self, buffer: Tensor, parts: list[slice], slots: int = 1) -> None:
        self.rank.exchange.gather(self.ops, buffer, parts, slots)

    def gather_residual(self) -> None:
        self.gather(self.residual, self._hidden_parts)

    def cached(self, prefix: str) -> None:
        """All that later steps need of this mixer has been recorded."""
        if prefix == self._last_cached:
            self.gather_residual()  # Without an ending, a rank could overwrite it while another still reads it.
            self.ops = self.ending

    def states(self, values: int) -> Tensor:
        return self.rank.backend.zeros(self.rank.limits.state_slots, values, torch.float32)

    def norm(self, x: Tensor, module: str, out: Tensor) -> None:
        self.ops.norm(x, self.weights.norm(module, self.model.norm, self.model.hidden), out)

    def read_residual(self, norm: str | None) -> None:
        """Into `normed`, which is the next part's input."""
        if not (norm and self.model.pre_norms):
            self.ops.scale(self.residual, self.normed)
            return
        self.norm(self.residual, norm, self.normed)
        if self.model.normed_residual and self._next_residual is not self.normed:
            self.norm(self.residual, norm, self._next_residual)

    def project(self, outputs: Mapping[str, Rows], out: Tensor) -> None:
        """From `normed` to these outputs of each module, side by side."""
        for matrix, columns in self.weights.matrices(outputs):
            self.ops.linear(self.normed, matrix, out[:, columns])

    def project_whole(self, x: Tensor, module: str, outputs: Rows, out: Tensor) -> None:
        """Each rank computes a part, and then every rank has all of `out`."""
        parts, own = self.split_features(out.shape[1])
        self.ops.linear(x, self.weights.matrix({module: listed(outputs)[own]}), out[:, own])
        self.gather(out, parts)

    def projection(self, x: Tensor, module: str) -> Output:
        matrix = self.weights.matrix({module: self.hidden})
        return lambda out, add: self.ops.linear(x, matrix, out, add=add)

    def add(self, output: Output, norm: str) -> None:
        """To this rank's columns of the residual. `norm` names the part's norm, if the model has such norms."""
        model, residual = self.model, self.residual[:, self.hidden]
        if model.normed_residual:
            self.ops.scale(self._next_residual[:, self.hidden], residual)
        if model.post_norms:
            output(self.branch[:, self.hidden], False)
            self.ops.scale(self.normed_whole(self.branch, norm)[:, self.hidden], residual, model.residual_scale, True)
        elif model.residual_scale != 1:
            output(unscaled := self.buffer("unscaled", length(self.hidden)), False)
            self.ops.scale(unscaled, residual, model.residual_scale, add=True)
        else:
            output(residual, True)

    @property
    def branch(self) -> Tensor:
        """For what is normed before it reaches the residual. A norm needs whole rows, and so one more gather."""
        return self.buffer("branch", self.model.hidden, gathered=True)

    def normed_whole(self, x: Tensor, module: str, into: str = "normed branch") -> Tensor:
        """Of `x`, each rank has written its own columns."""
        self.gather(x, self._hidden_parts)
        self.norm(x, module, normed := self.buffer(into, self.model.hidden))
        return normed

    @property
    def _next_residual(self) -> Tensor:
        """Waits here until the addition, since other ranks read the residual until the next gather."""
        return self.normed if self.normed.dtype == torch.float32 else self.buffer("next residual", self.model.hidden)
