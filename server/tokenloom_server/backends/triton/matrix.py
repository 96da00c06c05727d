"""Weights, as the product kernels read them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom_model.checkpoints.codes import GROUP, Format
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.backends.triton.kernels.product import FLOAT8_SHRINKAGE


class Coding(NamedTuple):
    """A `Format` as the kernels hold it: codes in 4 or 8 bits, and whole scales and minimums in float16."""

    bits: int = 0  # 0 is not quantized.
    span: int = GROUP
    zero: int = 0
    offsets: Literal["zeros", "minimums"] | None = None
    table: int = 0  # A byte for each level, lowest first.
    float8: bool = False
    zero_step: float = 1


class Kind(NamedTuple):
    """Matrices of one kind run on one compiled kernel."""

    coding: Coding = Coding()
    ordered: bool = False
    biased: bool = False
    gated: bool = False
    balanced: bool = False  # Whether its inputs have gains.


@dataclass(eq=False)
class Matrix:
    kind: Kind
    inputs: int
    width: int  # The inputs, padded to whole groups.
    values: Tensor  # [outputs, width]. Two 4-bit codes share a byte, the first in its low half.
    scales: Tensor | None = None
    offsets: Tensor | None = None
    order: Tensor | None = None
    bias: Tensor | None = None
    input_gains: Tensor | None = None
    # With adapters: the descriptors of each one's `down` and of its `up`, by its place, and what they point to.
    downs: Tensor | None = None
    ups: Tensor | None = None
    factors: dict[int, tuple[int, "Matrix", "Matrix"]] = field(default_factory=dict)  # By adapter, with its place.

    @classmethod
    def pack(
        cls, weight: Tensor | Quantized, bias: Tensor | None, gated: bool, move: Callable[[Tensor], Tensor]
    ) -> Self:
        def arranged(by_output: Tensor) -> Tensor:
            moved = move(by_output)
            return (torch.stack(moved.chunk(2), dim=1).flatten(0, 1) if gated else moved).contiguous()

        bias = None if bias is None else arranged(bias)
        if isinstance(weight, Tensor):
            values = arranged(pad(weight, (0, padding)) if (padding := -weight.shape[1] % GROUP) else weight)
            return cls(
                Kind(Coding(), False, bias is not None, gated), weight.shape[1], values.shape[1], values, bias=bias
            )
        format, (scales, minimums) = weight.format, weight.factors()
        offsets = weight.offsets if minimums is None else minimums.half()
        if format.float8:  # The kernel's levels are this much smaller, which keeps small scales in float16's range.
            scales = scales.repeat_interleave(format.span // GROUP, dim=1) * FLOAT8_SHRINKAGE.value
        table = int.from_bytes(bytes(format.table), "little")
        coding = Coding(
            4 if format.bits <= 4 else 8,
            min(format.span, GROUP),
            format.zero,
            format.offsets,
            table,
            format.float8,
            format.zero_step,
        )
        codes = arranged(weight.codes)
        values = codes[:, ::2] | codes[:, 1::2] << 4 if coding.bits == 4 else codes
        kind = Kind(coding, weight.order is not None, bias is not None, gated, weight.input_gains is not None)
        gains = None if weight.input_gains is None else move(pad(weight.input_gains, (0, -weight.inputs % GROUP)))
        order, offsets = (
            None if weight.order is None else move(weight.order),
            None if offsets is None else arranged(offsets),
        )
        return cls(
            kind,
            weight.inputs,
            codes.shape[1],
            values.contiguous(),
            arranged(scales.half()),
            offsets,
            order,
            bias,
            gains,
        )

    @property
    def outputs(self) -> int:
        return len(self.values)

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.values, self.scales, self.offsets, self.order, self.bias, self.input_gains

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in self.tensors if one is not None)

    def unpacked(self, outputs: Tensor) -> Tensor:
        """These rows of its weight, in the packed order, on the host and in fp32."""
        values, scales, offsets = (
            None if one is None else one[outputs.to(one.device)].cpu()
            for one in (self.values, self.scales, self.offsets)
        )
        assert values is not None
        if scales is None:
            return values[:, : self.inputs].float()
        bits, span, zero, kind_of_offsets, table, float8, zero_step = self.kind.coding
        levels = tuple(table.to_bytes(16, "little")) if table else ()
        format = Format(
            bits, span, zero=zero, offsets=kind_of_offsets, zero_step=zero_step, table=levels, float8=float8
        )
        codes = torch.stack([values & 15, values >> 4], 2).flatten(1) if bits == 4 else values
        scales = scales.float() / (FLOAT8_SHRINKAGE.value if float8 else 1)
        order = None if self.order is None else self.order.cpu()
        gains = None if self.input_gains is None else self.input_gains[: self.inputs]
        return Quantized(format, self.inputs, codes, scales, offsets, order=order, input_gains=gains).values()

    def descriptor(self) -> Tensor:
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in self.tensors]
        return torch.tensor([*addresses, self.outputs, self.width])
