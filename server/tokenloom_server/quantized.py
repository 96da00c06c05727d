"""Reads GPTQ's and AWQ's weights into the one form that the backends take. No value is rounded again."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn.functional import pad

from tokenloom_common.errors import FatalError
from tokenloom_server.models.description import Source
from tokenloom_server.models.packing import Packing
from tokenloom_server.ops.interface import GROUP, Quantized

# Where in its word AWQ keeps each of eight neighbouring outputs.
_AWQ_PLACES = torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])


def read_packed(
    opened: Callable[[str], AbstractContextManager[safe_open]], packing: Packing, source: Source, outputs: slice
) -> Quantized:
    packed = packing.weights[source.name]
    names, bits, awq = packed.tensors(source.name), packed.bits, packing.method == "awq"
    stored = torch.tensor([source.stored(output) for output in range(outputs.start, outputs.stop)])

    def read(part: str, columns: Tensor) -> tuple[Tensor, int]:
        """The run of a tensor's columns that holds these, and where it starts."""
        with opened(names[part]) as file:
            tensor: Tensor = file.get_slice(names[part])[:, int(columns[0]) : int(columns[-1]) + 1]
        if part != "scales" and tensor.dtype != torch.int32:
            raise FatalError(f"{names[part]} is stored as {tensor.dtype}, and Tokenloom reads only 32-bit words")
        return tensor, int(columns[0])

    def by_column(part: str) -> Tensor:
        tensor, first = read(part, stored)
        return tensor.T[stored - first].contiguous()

    def by_code(part: str, offset: int = 0) -> Tensor:
        """For a tensor whose words each hold several outputs."""
        words, first = read(part, stored * bits // 32)
        places = stored - stored % 8 + _AWQ_PLACES[stored % 8] if awq else stored
        return _unpack(words + offset, bits).T[places - first * 32 // bits].contiguous()

    codes = by_code("qweight") if awq else _unpack(by_column("qweight"), bits)
    # GPTQ's first format stores each zero point less one, and borrows from the next code for a zero point of 0.
    ones = sum(1 << shift for shift in range(0, 32, bits))
    zeros, scales = by_code("qzeros", ones if packing.format == "gptq" else 0), by_column("scales").half()
    groups = torch.arange(packed.inputs) // (packing.group_size if packing.group_size > 0 else packed.inputs)
    if packed.ordered:
        with opened(names["g_idx"]) as file:
            listed = file.get_tensor(names["g_idx"]).long()
        groups = listed if listed.any() or packing.act_order else groups  # Some tools fill an unused list with zeros.
        if not groups.unique().equal(torch.arange(scales.shape[1])):
            raise FatalError(f"{names['g_idx']} does not name exactly the {scales.shape[1]} groups that have scales")
    return _regroup(codes, scales, zeros, groups, max(bits, 4))


def join(parts: Sequence[Quantized]) -> Quantized:
    """One weight with each part's outputs in turn."""
    if len(parts) == 1:
        return parts[0]
    bits, inputs, orders = max(part.bits for part in parts), parts[0].inputs, [part.places() for part in parts]
    fields = list(zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True))
    if all(order.equal(orders[0]) for order in orders):
        codes, scales, zeros = map(torch.cat, fields)
        return Quantized(codes, scales, zeros, bits, inputs, parts[0].order)
    # Modules that read one input are nearly always ordered alike. These each get their own copy of it, at a cost.
    codes, scales, zeros = (torch.block_diag(*tensors) for tensors in fields)  # type: ignore[no-untyped-call]
    return Quantized(codes, scales, zeros, bits, inputs, torch.cat(orders))


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Each row's codes, from its words' lowest bits up."""
    packed = words.contiguous().flatten().view(torch.uint8)
    codes = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(codes, dim=1).view(len(words), -1)


def _regroup(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Quantized:
    """Sorts the inputs by their `groups`, and cuts each of those into the kernels' own."""
    inputs = len(groups)
    runs = torch.split(groups.argsort(stable=True), groups.bincount().tolist())
    order = torch.cat([pad(run, (0, -len(run) % GROUP), value=-1) for run in runs])
    origins = groups[order[::GROUP]]
    scales, zeros = scales[:, origins].contiguous(), zeros[:, origins].contiguous()
    if order[:inputs].equal(torch.arange(inputs)):
        return Quantized(pad(codes, (0, -inputs % GROUP)), scales, zeros, bits, inputs)
    return Quantized(codes.index_select(1, order.clamp(min=0)), scales, zeros, bits, inputs, order.int())
