"""Recognises, by their contents, the fixed tables that exporters store like weights."""

from __future__ import annotations

import numpy as np

from popart.plugin import NDArray, Value

# A few rows tell a table from a weight, and late positions carry the most rounding error.
_ROWS_READ = 64
# Wide enough for a table that is stored in bfloat16.
_TOLERANCE = 0.02
# The mildest value in use for "do not attend", which is the Swin Transformer's.
_MASKED_OUT = -100


def table_kind(value: Value, data: NDArray) -> str | None:
    """What kind of fixed table an initializer is, or None if it looks like a weight."""
    data = data.squeeze()
    if data.size < 2:
        return None
    if len(np.unique(data.flat[:_ROWS_READ])) <= 2 and _is_mask(value, data):
        return "a mask"
    if data.ndim == 1:
        return "a table of rotary frequencies" if _is_frequency_ladder(data) else None
    by_position = data.reshape(len(data), -1), data.reshape(-1, data.shape[-1]).T
    candidates = (table[:_ROWS_READ] for table in by_position if _may_be_sinusoidal(table))
    if any(_is_sinusoidal(table.astype(np.float64)) for table in candidates):
        return "a sinusoidal or rotary table"
    return None


def _is_mask(value: Value, data: NDArray) -> bool:
    marked = data != 0
    other = data.flat[marked.argmax()]
    if marked.all() or not marked.any() or ((data == other) != marked).any():
        return False
    if other != 1 or data.ndim < 2:
        return bool(other <= _MASKED_OUT)
    # Weights may start as zeros and ones too: an identity matrix, or an LSTM's forget-gate bias.
    rows, columns = data.shape[-2:]
    banded = rows == columns and (data[..., 1:, 1:] == data[..., :-1, :-1]).all()
    if banded and marked.sum() > data.size // rows:
        return True
    return {node.op_type for node in value.consumers} == {"Mul"}


def _is_frequency_ladder(data: NDArray) -> bool:
    """1, r, r**2 and so on, down to a small number."""
    if len(data) < 4 or data[0] != 1 or not 0 < data[-1] < 0.1:
        return False
    ladder = np.geomspace(1, float(data[-1]), len(data))
    return np.allclose(data.astype(np.float64), ladder, rtol=_TOLERANCE, atol=0)


def _is_sinusoidal(table: NDArray) -> bool:
    """Whether each row holds sines or cosines of multiples of one position."""
    table = table[table.any(axis=1)]  # Padding and class tokens have a row of zeros.
    if len(table) < 4 or not np.isfinite(table).all():
        return False
    if np.isin(table, (-1, 0, 1)).all() or np.ptp(table, axis=0).max() < 0.5:
        return False
    # Sines beside their cosines, on a line or on a grid: the squares of each pair sum to 1.
    paired = np.allclose((table**2).mean(axis=1), 0.5, rtol=_TOLERANCE / 4)
    if paired and abs(table).max() <= 1:
        return True
    return _oscillates(table)


def _may_be_sinusoidal(table: NDArray) -> bool:
    """Rules most large weights out by one corner."""
    corner = table[:_ROWS_READ, :_ROWS_READ].astype(np.float64)
    corner = corner[corner.any(axis=1)]
    if len(corner) < 5 or not np.isfinite(corner).all():
        return True
    return bool(0.25 < abs(corner).max() <= 1) or _oscillates(corner)


def _oscillates(table: NDArray) -> bool:
    """Sines or cosines alone: each column obeys x[p - 1] + x[p + 1] = 2 cos(w) x[p]."""
    middle, neighbours = table[1:-1], table[:-2] + table[2:]
    factor = (middle * neighbours).sum(0) / np.maximum((middle**2).sum(0), 1e-30)
    return len(table) > 4 and bool(abs(neighbours - factor * middle).max() < _TOLERANCE)
