"""Ops that go along an axis in order: running totals, and the largest elements."""

import math
from collections.abc import Callable

from popart.array import (
    Array,
    argsort,
    cumprod,
    cumsum,
    flip,
    full,
    loop,
    positions,
    stop_gradient,
    take_along_axis,
    where,
)
from popart.plugin import INT32, INT64, AnyOp, PopartError, extremes, is_float, op
from popart_ops.common import padded, sliced


def _running(op_type: str, scan: Callable[[Array, int], Array], identity: int) -> AnyOp:
    def running(x: Array, *, axis: int, exclusive: bool = False, reverse: bool = False) -> Array:
        x = flip(x, axis) if reverse else x
        y = scan(padded(x, axis, 1, -1, identity) if exclusive else x, axis)
        return flip(y, axis) if reverse else y

    return op(op_type)(running)


running_sum = _running("CumSum", cumsum, 0)
running_product = _running("CumProd", cumprod, 1)

# Up to this many elements, a vectorised pass for each costs less than a sort.
_SELECTED_ONE_BY_ONE = 32


def _select(keys: Array, count: int) -> Array:
    """The places of the smallest keys along the last axis, the earlier of equal ones first."""
    places, (lowest, highest) = positions(keys, -1, INT32), extremes(keys.dtype)

    def following(carried: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        key, place = carried
        left = (keys > key) | ((keys == key) & (places > place))
        key = where(left, keys, highest).min(-1, keepdims=True)
        place = where(left & (keys == key), places, keys.shape[-1]).min(-1, keepdims=True)
        return [key, place], [place[..., 0]]

    rows = (*keys.shape[:-1], 1)
    start = [full(rows, lowest, keys.dtype), full(rows, -1, INT32)]
    return loop(following, start, length=count)[1][0].moveaxis(0, -1).astype(INT64)


# The result is in order even if `sorted` does not ask for that.
@op("TopK")
def top_k(
    x: Array, *, k: int, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Array, Array]:
    keys = stop_gradient(x).moveaxis(axis, -1)
    if not 0 <= k <= keys.shape[-1]:
        raise PopartError(f"needs k in [0, {keys.shape[-1]}] for axis {axis} of {x.type}, got {k}")
    if is_float(x.dtype):
        keys = where(keys != keys, math.inf, keys)
    if largest:
        keys = -keys if is_float(x.dtype) else ~keys
    few = 0 < k <= _SELECTED_ONE_BY_ONE
    places = (_select(keys, k) if few else sliced(argsort(keys), -1, 0, k)).moveaxis(-1, axis)
    return take_along_axis(x, places, axis), places
