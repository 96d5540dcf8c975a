"""A quicker way to `moments` for ordinary values in the host's memory.

Here a value can be read at no cost, so five plain reductions are tried first. NumPy's calls are cheaper than
torch's, and it counts zeros without a float temporary.
"""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from . import moments

Array = NDArray[Any]

BLOCK = 1024  # longer float32 sums lose digits, and would make BLAS start threads
SAFE_RANGE = 1e-14, 1e14  # float32 squares neither vanish nor overflow
MAX_MEAN_SHARE = 0.998  # of the RMS; beyond it the variance is lost to cancellation

_ONES = {np.dtype(kind): np.ones((BLOCK, 1), kind) for kind in (np.float32, np.float64)}


def of_rows(rows: Array) -> Array:
    """FIELDS for each row of a matrix."""
    width = rows.shape[1]
    found = [_fields(width, *row) for row in zip(*_reductions(rows), strict=True)]
    table = np.array([row or (0,) * len(moments.FIELDS) for row in found], np.float64)
    if doubtful := [index for index, row in enumerate(found) if row is None]:
        table[doubtful] = moments.moments(torch.from_numpy(rows[doubtful])).numpy()
    return table


def of_chunks(chunks: Iterable[Tensor], stride: int) -> tuple[Array, Array] | None:
    """One row of FIELDS for all chunks, and every `stride`th value. None if the values are not ordinary."""
    parts, samples, count = [], [], 0
    for chunk in chunks:
        # Tensor.numpy() would forbid the user to resize this storage, as FSDP does.
        values = np.from_dlpack(moments.working(chunk))
        parts.append([results[0] for results in _reductions(values[None])])
        if not math.isfinite(parts[-1][-1]):
            return None
        samples.append(values[-count % stride :: stride].copy())
        count += len(values)
    zeros, lows, highs, totals, squares = zip(*parts, strict=True)
    row = _fields(count, sum(zeros), min(lows), max(highs), sum(totals), sum(squares))
    return (np.array([row], np.float64), np.concatenate(samples)[None]) if row else None


def count_true(rows: Array) -> list[int]:
    """Row by row, which is many times quicker than along an axis."""
    return list(map(np.count_nonzero, rows))


def _reductions(rows: Array) -> tuple[list[Any], ...]:
    """For each row: its zeros, its lowest and highest value, its sum and the sum of its squares."""
    count, width = rows.shape
    whole, ones = width - width % BLOCK, _ONES[rows.dtype]
    total: Any = 0.0
    squares: Any = 0.0
    with np.errstate(all="ignore"):
        for part in (rows[:, :whole], rows[:, whole:]):
            if size := min(part.shape[1], BLOCK):
                blocks = part.reshape(count, -1, 1, size)
                squares += np.add.reduce(blocks @ blocks.swapaxes(2, 3), (1, 2, 3), np.float64)
                total += np.add.reduce(blocks @ ones[:size], (1, 2, 3), np.float64)
        low, high = np.minimum.reduce(rows, 1), np.maximum.reduce(rows, 1)
        return count_true(rows == 0), low.tolist(), high.tolist(), total.tolist(), squares.tolist()


def _fields(
    count: int, zeros: int, low: float, high: float, total: float, squares: float
) -> tuple[float, ...] | None:
    if low == high and math.isfinite(low):
        return count, 0, zeros, low, high, 1, low, 0, 0
    in_range = SAFE_RANGE[0] < max(high, -low) < SAFE_RANGE[1]
    if in_range and abs(total) < MAX_MEAN_SHARE * math.sqrt(squares * count):
        return count, 0, zeros, low, high, 1, 0, total, math.sqrt(squares)
    return None
