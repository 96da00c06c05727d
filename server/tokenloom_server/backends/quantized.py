"""Quantized weights as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from tokenloom_model.checkpoints.codes import NEST, Codes, Format

_BY_OUTPUT = "codes", "scales", "offsets", "outer", "gains"


@dataclass(frozen=True)
class Quantized:
    """`Codes` in contiguous tensors."""

    format: Format
    inputs: int
    codes: Tensor
    scales: Tensor
    offsets: Tensor | None = None
    outer: Tensor | None = None
    gains: Tensor | None = None
    order: Tensor | None = None
    input_gains: Tensor | None = None  # In fp32. Each input's weights are multiplied by its own.

    @classmethod
    def of(cls, stored: Codes) -> Self:
        arrays = {name: array for name in (*_BY_OUTPUT, "order") if (array := getattr(stored, name)) is not None}
        tensors = {name: torch.from_numpy(array).contiguous() for name, array in arrays.items()}
        tensors["scales"] = tensors["scales"].view(getattr(torch, stored.format.scale_dtype))
        return cls(stored.format, stored.inputs, **tensors)

    @classmethod
    def join(cls, pieces: Sequence[Self]) -> Self:
        """One weight with each piece's outputs in turn. They must be `alike`."""
        present = [name for name in _BY_OUTPUT if len(pieces) > 1 and getattr(pieces[0], name) is not None]
        return replace(pieces[0], **{name: torch.cat([getattr(one, name) for one in pieces]) for name in present})  # type: ignore[arg-type]

    def alike(self, other: Self) -> bool:
        same_gains = self.input_gains is other.input_gains
        return self.format == other.format and same_gains and self.places().equal(other.places())

    def places(self) -> Tensor:
        """The input that each column of `codes` multiplies, in int32, or -1 for none."""
        if self.order is not None:
            return self.order
        columns = torch.arange(self.codes.shape[1], dtype=torch.int32)
        return columns.where(columns < self.inputs, -1)

    def factors(self) -> tuple[Tensor, Tensor | None]:
        """Each span's whole scale and minimum, in fp32."""
        scales = self.scales.float()
        minimums = self.offsets.float() if self.offsets is not None and self.format.offsets == "minimums" else None
        if self.outer is not None:
            outer = self.outer.float().view(len(scales), -1, 2).repeat_interleave(NEST // self.format.span, dim=1)
            scales, minimums = scales * outer[..., 0], None if minimums is None else minimums * outer[..., 1]
        if self.gains is not None:
            scales, minimums = (
                scales * self.gains[:, None],
                None if minimums is None else minimums * self.gains[:, None],
            )
        return scales, minimums

    def values(self) -> Tensor:
        """[outputs, inputs], in fp32."""
        format, (scales, minimums) = self.format, self.factors()
        if format.table:
            levels = torch.tensor(format.table, dtype=torch.float32)[self.codes.int()]
        else:
            levels = self.codes.view(torch.float8_e4m3fn if format.float8 else torch.uint8).float()
        levels = levels.view(*scales.shape, format.span)
        levels -= (
            self.offsets[..., None] * format.zero_step
            if self.offsets is not None and format.offsets == "zeros"
            else format.zero
        )
        levels *= scales[..., None]
        values = (levels if minimums is None else levels - minimums[..., None]).flatten(1)
        values = values[:, slice(self.inputs) if self.order is None else self.order.argsort()[-self.inputs :]]
        return values if self.input_gains is None else values * self.input_gains.to(values.device)
