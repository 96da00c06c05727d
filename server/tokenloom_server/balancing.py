"""Finds, with no calibration data, the inputs whose weights must be rounded more finely than their neighbours.

Training gives small weights to an input that is large. Rounded on the same grid as the rest of their group, they would
lose the most, and their errors would be multiplied by the most. So such a column is scaled up to the usual size before
it is rounded, and its input is scaled down by as much.
"""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_SAMPLED_ROWS = 128
_LEAST_GAIN = 1 / 16


def sampled_rows(outputs: int) -> list[int]:
    """Of a whole weight, so that every shard sees the same ones."""
    count = min(outputs, _SAMPLED_ROWS)
    return [at * outputs // count for at in range(count)]


def input_gains(samples: Iterable[Tensor]) -> Tensor:
    """For weights that share their inputs. An input counts as large if any of them says so."""
    return torch.stack([_column_sizes(rows) for rows in samples]).amin(0).clamp(_LEAST_GAIN, 1)


def _column_sizes(rows: Tensor) -> Tensor:
    """Over the median's. The rows are first brought to one length, or the few longest would decide."""
    squares = rows.float().square().nan_to_num_(0, 0)
    columns = _sum(squares / _sum(squares.T).clamp(min=1e-30)[:, None]).clamp(min=1e-30)
    # torch's square root may come from a library that is not correctly rounded.
    return torch.from_numpy(np.sqrt((columns / columns.median()).numpy()))


def _sum(values: Tensor) -> Tensor:
    """Of the rows, by halves. torch's own order depends on the processor."""
    while (half := len(values) // 2) > 0:
        values, odd = values[:half] + values[half : 2 * half], values[2 * half :]
        if len(odd):
            values[0] += odd[0]
    return values[0]
