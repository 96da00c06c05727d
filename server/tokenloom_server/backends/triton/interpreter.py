"""Gives Triton's interpreter a matrix product whose sums have one order, as a GPU's do.

Its own is `np.matmul`. On some processors, the BLAS behind that orders a sum by the row's position in the matrix.
"""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def product(left: NDArray[Any], right: NDArray[Any], dtype: DTypeLike) -> Any:
    # Unoptimized, einsum uses no BLAS. On row-major operands, it adds the rows of `right` from first to last.
    left, right = np.ascontiguousarray(left, dtype), np.ascontiguousarray(right, dtype)
    return np.einsum("...ik,...kj->...ij", left, right, optimize=False)


def fix_order() -> None:
    def create_dot(_: object, left: TensorHandle, right: TensorHandle, sums: TensorHandle, *__: object) -> TensorHandle:
        return TensorHandle(product(left.data, right.data, sums.data.dtype) + sums.data, sums.dtype.scalar)

    InterpreterBuilder.create_dot = create_dot
