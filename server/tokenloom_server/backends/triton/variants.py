"""What decides which compiled kernel an operation runs on, and stand-ins for buffers that keep to it."""

from dataclasses import fields, is_dataclass

import torch
from torch import Tensor

from tokenloom_server.backends.triton.matrix import Matrix

_ALIGNMENT = 16  # The compiler knows whether an address or a stride is a multiple of this.


def variant_of(argument: object) -> object:
    """Equal for arguments that differ only in their values and their rows."""
    match argument:
        case Tensor():
            return argument.dtype, argument.shape[1:], argument.stride(), argument.storage_offset() % _ALIGNMENT
        case Matrix():
            return argument.kind, argument.inputs, argument.outputs, argument.values.device.type
        case list():
            return tuple(dict.fromkeys(map(variant_of, argument)))
        case tuple():
            return tuple(map(variant_of, argument))
        case float():
            return bool(argument)
    if is_dataclass(argument):
        return tuple(variant_of(getattr(argument, field.name)) for field in fields(argument))
    return argument


def like(buffer: Tensor, rows: int, dtype: torch.dtype | None = None) -> Tensor:
    """Random rows with the buffer's columns, stride and alignment. They are the same at every call."""
    offset, stride = buffer.storage_offset() % _ALIGNMENT, buffer.stride(0)
    generator = None if buffer.is_meta else torch.Generator(buffer.device).manual_seed(0)
    values = torch.randn(offset + rows * stride, generator=generator, device=buffer.device).to(dtype or buffer.dtype)
    return values[offset:].view(rows, stride)[:, : buffer.shape[1]]
