"""Rounds a weight to codes on the device, by the same search as the native backend's."""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokenloom_model.checkpoints.codes import GROUP, rounded
from tokenloom_server.backends.quantized import Quantized

_CHUNK_VALUES = 1 << 25  # The search holds several copies of these in fp32.
_BELOW, _ABOVE = (-0.3, 0.3), (-0.35, 0.05, 0.45)


def quantize(weight: Tensor, bits: int, input_gains: Tensor | None, device: torch.device) -> Quantized:
    inputs, gains = weight.shape[1], 1 if input_gains is None else input_gains.to(device)
    chunks = (chunk.to(device).float() / gains for chunk in torch.split(weight, max(1, _CHUNK_VALUES // inputs)))
    codes, scales, zeros = map(torch.cat, zip(*(_round(chunk, bits) for chunk in chunks), strict=True))
    return Quantized(rounded(bits), inputs, codes, scales, zeros, input_gains=input_gains)


def _round(weight: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """Lets each end of a group's range lie a little inside or outside the last code, and keeps the closest fit."""
    top, step = (1 << bits) - 1, rounded(bits).zero_step
    groups = pad(weight, (0, -weight.shape[1] % GROUP)).reshape(len(weight), -1, GROUP)
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    spread, mean = (high - low).clamp(min=1e-20), _sum(groups) / GROUP
    scales, zeros, best = spread / top, -low * top / spread, torch.zeros_like(low)
    for below, above in product(_BELOW, _ABOVE) if bits < 8 else ():  # With 8 bits there is next to nothing to gain.
        codes = ((groups - low) * ((top + below + above) / spread) - below).round().clamp(0, top)
        total = _sum(codes)
        covariance, variance = _sum(codes * groups) - total * mean, _sum(codes * codes) - total * total / GROUP
        scale = covariance / variance
        fit, zero = scale * covariance, total / GROUP - mean / scale
        better = (fit > best) & (variance > 0) & (scale > 0) & (zero >= 0) & (zero <= top + 0.5)
        scales, zeros, best = scale.where(better, scales), zero.where(better, zeros), fit.where(better, best)
    scales, zeros = scales.clamp(min=2**-24).half(), (zeros / step).round()  # The least that float16 holds.
    codes = (groups / scales + zeros * step).round().clamp(0, top)
    return codes.nan_to_num().flatten(1).byte(), scales[..., 0], zeros[..., 0].nan_to_num().byte()


def _sum(values: Tensor) -> Tensor:
    """By halves. torch's own order may depend on the number of rows, and so on the number of shards."""
    while values.shape[2] > 1:
        values = torch.add(*values.chunk(2, dim=2))
    return values
