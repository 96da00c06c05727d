"""Quantized weights, in the one form that the backends take, whatever their origin. No value is rounded again."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

GROUP = 32  # Activations that meet quantized weights have a scale for every so many inputs.
NEST = 256  # The inputs that one outer scale covers.
ScaleDtype = Literal["float16", "bfloat16", "float32", "int8", "float8_e4m3fn", "float8_e8m0fnu"]
SCALE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "int8": 1, "float8_e4m3fn": 1, "float8_e8m0fnu": 1}


@dataclass(frozen=True)
class Format:
    """A weight is gain * (scale * (level - zero) - minimum), where its code gives the level."""

    bits: int  # 2, 3, 4, 5, 6 or 8.
    span: int = GROUP  # The inputs for each scale: 16 or 32, and with `float8` any multiple of 32.
    scale_dtype: ScaleDtype = "float16"
    zero: int = 0
    # What each span has beside its scale: a zero point of its own, in uint8, or a minimum.
    offsets: Literal["zeros", "minimums"] | None = None
    zero_step: float = 1  # The unit that such a zero point counts in.
    # Scales and minimums are small integers, each multiplied by a float16 of its NEST. Otherwise a minimum is float16.
    nested: bool = False
    table: tuple[int, ...] = ()  # The level of each 4-bit code, up to 255. Empty: the code itself.
    float8: bool = False  # The level is the code, read as float8_e4m3fn.

    def row_bytes(self, inputs: int) -> int:
        width = -(-inputs // (unit := max(self.span, GROUP))) * unit
        offset = {None: 0, "zeros": 1, "minimums": 1 if self.nested else 2}[self.offsets]
        outer = 4 * width // NEST if self.nested else 0
        return width * self.bits // 8 + width // self.span * (SCALE_BYTES[self.scale_dtype] + offset) + outer


def with_zero_points(bits: int) -> Format:
    """What GPTQ and AWQ give."""
    return Format(bits, offsets="zeros")


def rounded(bits: int) -> Format:
    """What `--quantize` gives. The spare bits of a zero point's byte are a fraction."""
    return Format(bits, offsets="zeros", zero_step=2**bits / 256)


def fp4(span: int, scale_dtype: ScaleDtype) -> Format:
    """Its levels are twice the values of E2M1, so its gains must halve them."""
    doubled = 0, 1, 2, 3, 4, 6, 8, 12
    return Format(4, span, scale_dtype, zero=12, table=tuple(12 + sign * one for sign in (1, -1) for one in doubled))


@dataclass(frozen=True)
class Codes:
    format: Format
    inputs: int
    codes: NDArray[np.uint8]  # [outputs, width]. The width is the inputs, padded to whole groups and spans.
    scales: NDArray[Any]  # [outputs, spans]. Where NumPy lacks the dtype, its bits.
    offsets: NDArray[Any] | None = None  # [outputs, spans]
    outer: NDArray[np.float16] | None = None  # [outputs, 2 * nests]: each nest's factor for scales, then for minimums.
    gains: NDArray[np.float32] | None = None  # [outputs]
    order: NDArray[np.int32] | None = None  # The input that each column multiplies, or -1. None: as they come.


def unpack(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Along the last axis, the codes of each byte from its lowest bits up."""
    data = np.ascontiguousarray(packed).view(np.uint8)
    codes = np.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], axis=-1)
    return codes.reshape(*data.shape[:-1], -1)


def by_group(
    format: Format,
    codes: NDArray[np.uint8],
    scales: NDArray[Any],
    zeros: NDArray[np.uint8] | None,
    groups: NDArray[Any],
) -> Codes:
    """For inputs that each belong to one of the `groups`. Sorts them by that, and cuts each group into spans."""
    inputs = len(groups)
    runs = np.split(groups.argsort(kind="stable"), np.bincount(groups).cumsum()[:-1])
    order = np.concatenate([np.pad(run, (0, -len(run) % format.span), constant_values=-1) for run in runs])
    origins = groups[order[:: format.span]]
    scales, zeros = scales.take(origins, axis=1), None if zeros is None else zeros.take(origins, axis=1)
    if np.array_equal(order[:inputs], np.arange(inputs)):
        return Codes(format, inputs, np.pad(codes, ((0, 0), (0, len(order) - inputs))), scales, zeros)
    return Codes(format, inputs, codes.take(order.clip(min=0), axis=1), scales, zeros, order=order.astype(np.int32))
