"""The product that the backend gives the interpreter. A processor whose BLAS keeps one order would hide its loss."""

import numpy as np
import pytest
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from gpu.place import ON_GPU, device

pytestmark = pytest.mark.skipif(ON_GPU, reason="a GPU does not use the interpreter")


@pytest.mark.parametrize("layout", ["C", "F"])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(64, 128, 64), (64, 256, 16), (16, 32, 256)])
def test_terms_are_added_from_first_to_last(rows, depth, columns, layout):
    device()
    # A product of two float16 values is exact in float32, so only the order of the sum decides the bits.
    draw = np.random.default_rng(0).standard_normal
    left, right = (draw(shape).astype(np.float16, order=layout) for shape in [(rows, depth), (depth, columns)])
    expected = np.zeros((rows, columns), np.float32)
    for at in range(depth):
        expected += np.outer(left[:, at].astype(np.float32), right[at])
    operands = TensorHandle(left, tl.float16), TensorHandle(right, tl.float16)
    found = InterpreterBuilder().create_dot(*operands, TensorHandle(np.ones_like(expected), tl.float32), None, 0)
    np.testing.assert_array_equal(found.data, expected + 1)
