"""bfloat16 weights in 12 bits: smaller, and with every bit of every result unchanged."""

import platform

import pytest
import torch

from operations import linear, looked_up
from tokenloom_server.backends.cpu.backend import NativeBackend
from tokenloom_server.backends.cpu.kernel_paths import deviation, supported_paths

PATHS = [path for path in supported_paths() if path != "portable" or platform.machine() == "aarch64"]
pytestmark = pytest.mark.parametrize("path", PATHS)


def native(path, threads=2):
    return NativeBackend(path, torch.bfloat16, threads, spin=False)


def trained(outputs, inputs, lowest=0x0000, highest=0x4800):
    """With rare values at the ends of rows and of the matrix, side by side, and elsewhere."""
    torch.manual_seed(inputs)
    weight = (torch.randn(outputs, inputs) / 20).bfloat16()
    count = weight.numel()
    places = torch.cat([torch.tensor([0, 1, inputs - 1, count - 2, count - 1]), torch.randint(count, [count // 500])])
    rare = torch.randint(lowest, highest, places.shape) | torch.randint(2, places.shape) << 15
    weight.view(torch.int16).view(-1)[places] = rare.short()
    return weight


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(4000, 4, False), (150, 132, True), (70, 4700, False)])
def test_products_have_the_bits_of_16_bit_weights(path, outputs, inputs, gated):
    weight, x = trained(outputs, inputs), torch.randn(271, inputs)
    padded = torch.nn.functional.pad(weight, (0, 2))  # Only whole units of inputs are stored in 12 bits.
    assert native(path).matrix(weight).nbytes < 0.8 * native(path).matrix(padded).nbytes
    plain = linear(native(path), torch.nn.functional.pad(x, (0, 2)), padded, gated=gated)
    for rows in *range(1, 9), 49, 271:
        assert linear(native(path, threads=3), x[:rows], weight, gated=gated).equal(plain[:rows]), rows
    if not deviation(path):
        assert linear(native("portable"), x[:2], weight, gated=gated).equal(plain[:2])


def test_a_table_keeps_any_value(path):
    weight = trained(1024, 260, highest=0x8000)
    weight[5, :3] = torch.tensor([torch.inf, torch.nan, -0.0])
    assert native(path).matrix(weight).nbytes < 0.76 * weight.nbytes
    assert looked_up(native(path), weight, weight.shape).view(torch.int32).equal(weight.view(torch.int16).int() << 16)


def test_values_of_every_size_stay_in_16_bits(path):
    weight = torch.randint(2**15, (64, 64)).short().view(torch.bfloat16)
    assert native(path).matrix(weight).nbytes == weight.nbytes
