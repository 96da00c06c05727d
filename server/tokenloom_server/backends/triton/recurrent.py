"""Launches the kernels of the layers that keep a state."""

from collections.abc import Callable

from torch import Tensor
from triton import cdiv, next_power_of_2

from tokenloom_server.backends.interface import Convolution, Recurrence
from tokenloom_server.backends.triton.batch import Sections, Shape
from tokenloom_server.backends.triton.device import Device
from tokenloom_server.backends.triton.kernels import recurrent as kernels

_CHANNELS = 256
_COLUMNS = 32


def convolve(device: Device, x: Tensor, layer: Convolution, out: Tensor) -> Callable[[Shape, Sections], None]:
    taps, channels = layer.weights.shape
    constants = {"TAPS": taps, "ACTIVATION": layer.activation, "PAST": next_power_of_2(taps), "BLOCK": _CHANNELS}
    rest = layer.states, layer.weights, layer.bias, out, out.stride(0), channels

    def run(shape: Shape, step: Sections) -> None:
        grid = shape.spans, cdiv(channels, _CHANNELS)
        device.launch(kernels.convolve, grid, x, x.stride(0), step.spans, step.saves, *rest, **constants)

    return run


def recur(
    device: Device, x: Tensor, controls: Tensor, layer: Recurrence, out: Tensor
) -> Callable[[Shape, Sections], None]:
    constants = {"DELTA": layer.delta, "GROUP": layer.group, "KEY_DIM": layer.key_dim, "VALUE_DIM": layer.value_dim}
    constants |= {"KEYS": next_power_of_2(layer.key_dim), "COLUMNS": _COLUMNS}
    inputs, heads = (x, x.stride(0), controls, controls.stride(0)), (layer.heads, layer.first_head, layer.key_heads)
    weights = layer.rates, layer.step_bias, layer.skip, *(min(float(limit), 1e38) for limit in layer.step_limits)

    def run(shape: Shape, step: Sections) -> None:
        grid = shape.spans, layer.heads, cdiv(layer.value_dim, _COLUMNS)
        states = step.spans, step.saves, layer.states
        device.launch(kernels.recur, grid, *inputs, *states, *heads, *weights, out, out.stride(0), **constants)

    return run
