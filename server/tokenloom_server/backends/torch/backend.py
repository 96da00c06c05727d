"""The torch backend: short and plain, the reference for the others, and the way onto any device. It is not exact."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn import functional

from tokenloom_model.checkpoints.codes import GROUP, rounded
from tokenloom_model.footprint import LOGIT_ROWS
from tokenloom_model.parts import Activation
from tokenloom_server.backends.interface import (
    Attention,
    Convolution,
    Draw,
    Drawn,
    Norm,
    Recurrence,
    Router,
    Score,
    Span,
)
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.torch import functions, kv_cache
from tokenloom_server.backends.torch.functions import ACTIVATIONS, Batch
from tokenloom_server.backends.torch.sampler import sample_row


@dataclass(frozen=True)
class _Matrix:
    weight: Tensor
    bias: Tensor | None
    gated: bool
    adapters: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes


class _Routing:
    """Slots are in the order of the rows and then of their choices."""

    chosen: Tensor  # [rows, choices], as are the weights.
    weights: Tensor


class TorchProgram:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._operations: list[Callable[[Batch], object]] = []

    def _assign(self, out: Tensor, compute: Callable[[Batch], Tensor], add: bool = False) -> None:
        write = Tensor.add_ if add else Tensor.copy_
        self._operations.append(lambda batch: write(out[: batch.rows], compute(batch)))

    def embed(self, table: _Matrix, out: Tensor) -> None:
        self._assign(out, lambda batch: table.weight[torch.tensor(batch.ids, device=table.weight.device)])

    def add_positions(self, table: _Matrix, out: Tensor) -> None:
        self._assign(out, lambda batch: table.weight[batch.positions], add=True)

    def select(self, x: Tensor, out: Tensor) -> None:
        self._assign(out, lambda batch: x[batch.ids])

    def norm(self, x: Tensor, norm: Norm, out: Tensor) -> None:
        self._assign(out, lambda batch: functions.normalize(x[: batch.rows], norm))

    def linear(
        self, x: Tensor, matrix: _Matrix, out: Tensor, activation: Activation | None = None, add: bool = False
    ) -> None:
        self._assign(out, lambda batch: _project(x[: batch.rows], matrix, activation, batch.adapters), add)

    def write_cache(self, keys_and_values: Tensor, attention: Attention) -> None:
        self._operations.append(lambda batch: functions.write_cache(keys_and_values[: batch.rows], attention, batch))

    def attention(self, queries: Tensor, attention: Attention, out: Tensor) -> None:
        self._assign(out, lambda batch: functions.attend(queries[: batch.rows], attention, batch))

    def convolve(self, x: Tensor, convolution: Convolution, out: Tensor) -> None:
        self._assign(
            out, lambda batch: torch.cat([functions.convolve(own, convolution, span) for span, own in batch.by_span(x)])
        )

    def recur(self, x: Tensor, controls: Tensor, recurrence: Recurrence, out: Tensor) -> None:
        def outputs(batch: Batch) -> Tensor:
            spans = zip(batch.by_span(x), batch.by_span(controls), strict=True)
            return torch.cat([functions.recur(own, steps, recurrence, span) for (span, own), (_, steps) in spans])

        self._assign(out, outputs)

    def gate(self, x: Tensor, gate: Tensor, out: Tensor, activation: Activation | None = None) -> None:
        self._assign(out, lambda batch: x[: batch.rows] * ACTIVATIONS[activation](gate[: batch.rows]))

    def scale(self, x: Tensor, out: Tensor, factor: float = 1, add: bool = False) -> None:
        self._assign(out, lambda batch: x[: batch.rows] * factor, add)

    def soft_cap(self, x: Tensor, cap: float) -> None:
        self._assign(x, lambda batch: functions.soft_cap(x[: batch.rows], cap))

    def route(self, logits: Tensor, x: Tensor, router: Router, spread: Tensor) -> _Routing:
        routing = _Routing()

        def operation(batch: Batch) -> None:
            routing.weights, routing.chosen = functions.choose(logits[: batch.rows], router)
            spread[: routing.chosen.numel()] = x[: batch.rows].repeat_interleave(router.active, dim=0)

        self._operations.append(operation)
        return routing

    def expert_linear(
        self, x: Tensor, matrices: list[_Matrix], routing: _Routing, out: Tensor, activation: Activation | None = None
    ) -> None:
        def operation(_: Batch) -> None:
            for expert, matrix in enumerate(matrices):
                (slots,) = torch.where(routing.chosen.flatten() == expert)
                out[slots] = _project(x[slots], matrix, activation).to(out.dtype)

        self._operations.append(operation)

    def merge(self, x: Tensor, routing: _Routing, out: Tensor, add: bool) -> None:
        def merged(_: Batch) -> Tensor:
            slots = x[: routing.weights.numel()].view(*routing.weights.shape, -1)
            return (slots * routing.weights[:, :, None]).sum(1)

        self._assign(out, merged, add)

    def call(self, function: Callable[[int], object]) -> None:
        self._operations.append(lambda batch: function(batch.rows))

    def run(self, ids: list[int], spans: Sequence[Span] = ()) -> None:
        positions = [span.start + offset for span in spans for offset in range(span.length)]
        adapters = [span.adapter for span in spans for _ in range(span.length)]
        batch = Batch(len(ids), ids, spans, positions, adapters)
        with self._device:
            for operation in self._operations:
                operation(batch)


class TorchBackend:
    latest = None
    looks_up_codes = True
    logit_rows = LOGIT_ROWS

    def __init__(self, dtype: torch.dtype, device: str | torch.device = "cpu") -> None:
        self.device = torch.device(device)
        self.dtype = self.operand_dtype = dtype

    def zeros(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(rows, columns, dtype=dtype, device=self.device)

    def quantize(self, weight: Tensor, bits: int, input_gains: Tensor | None = None) -> Quantized:
        inputs, top = weight.shape[1], (1 << bits) - 1
        weight = weight if input_gains is None else weight / input_gains
        groups = functional.pad(weight.float(), (0, -inputs % GROUP)).view(len(weight), -1, GROUP)
        low, high = groups.amin(2).clamp(max=0), groups.amax(2).clamp(min=0)
        scales = ((high - low) / top).clamp(min=2**-24).half()
        zeros = (-low / scales).round().clamp(0, top)
        codes = ((groups / scales[..., None]).round() + zeros[..., None]).clamp(0, top)
        format = rounded(bits)
        return Quantized(
            format, inputs, codes.flatten(1).byte(), scales, (zeros / format.zero_step).byte(), input_gains=input_gains
        )

    def matrix(
        self, weight: Tensor | Quantized, bias: Tensor | None = None, gated: bool = False, on_host: bool = False
    ) -> _Matrix:
        """A quantized weight is widened again, so it saves nothing here, and its inputs are not rounded."""
        if isinstance(weight, Quantized):
            weight = weight.values().to(self.dtype)
        weight = weight.to("cpu" if on_host else self.device, memory_format=torch.contiguous_format, copy=True)
        return _Matrix(weight, None if bias is None else bias.to(self.device), gated)

    def adapt(self, matrix: _Matrix, adapter: int, down: Tensor, up: Tensor) -> None:
        matrix.adapters[adapter] = down.to(self.device), up.to(self.device)

    def forget(self, matrix: _Matrix, adapter: int) -> None:
        matrix.adapters.pop(adapter, None)

    def kv_size(self, kv_heads: int, head_dim: int, int8: bool = False) -> int:
        return kv_cache.size(kv_heads, head_dim, int8)

    def kv_cache(self, blocks: int, size: int, int8: bool = False) -> Tensor:
        return torch.empty(blocks, size, dtype=torch.int8 if int8 else self.dtype, device=self.device)

    def program(self) -> TorchProgram:
        return TorchProgram(self.device)

    def side_program(self, rows: int) -> TorchProgram:
        return self.program()

    def finish_loading(self) -> None:
        pass

    def start(self, blocks: int) -> int:
        return blocks

    def fence(self) -> Callable[[], object]:
        return self.zeros(1, 1, self.dtype).cpu

    def sample(self, logits: Tensor, draws: list[Draw | Score]) -> list[Drawn | None]:
        # On the host, since it needs float64, which some devices lack.
        return [sample_row(row, draw) for row, draw in zip(logits[: len(draws)].cpu(), draws, strict=True)]


def _project(x: Tensor, matrix: _Matrix, activation: Activation | None, adapters: Sequence[int] = ()) -> Tensor:
    activate = ACTIVATIONS[activation]
    y = functional.linear(x, matrix.weight).float()
    for adapter in matrix.adapters.keys() & adapters:
        rows, (down, up) = torch.tensor(adapters) == adapter, matrix.adapters[adapter]
        y[rows] += x[rows] @ down.T @ up.T
    if matrix.bias is not None:
        y += matrix.bias
    if matrix.gated:
        gate, up = y.chunk(2, dim=1)
        return activate(gate) * (up.clamp(-7, 7) + 1 if activation == "clamped_swiglu" else up)
    return activate(y)
