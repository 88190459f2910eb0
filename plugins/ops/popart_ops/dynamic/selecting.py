"""Ops whose result's size depends on the data.

The program is specialised on that size alone, so other data of the same size reuses it.
"""

from functools import partial

import numpy as np

from popart.array import (
    Array,
    arange,
    asarray,
    cumsum,
    divide,
    fmod,
    host_call,
    put_along_axis,
    stack,
    take,
    where,
    zeros,
)
from popart.plugin import BOOL, FLOAT32, INT64, NDArray, PopartError, Scope, TensorType, Value, op

COUNT = TensorType((), INT64)


def _true_count(scope: Scope, x: Value) -> int:
    return int(scope.known(*scope.apply("size", lambda x: _is_set(x).sum(), [x]))[0])


def _is_set(x: Array) -> Array:
    return (x != asarray("", object) if x.dtype.hasobject else x.astype(BOOL)).reshape(x.size)


def _true_places(x: Array, size: int) -> Array:
    """The flat positions of the `size` elements that are set."""
    if not size:
        return zeros([0], INT64)
    marked = _is_set(x)
    ranks = cumsum(marked.astype(INT64), 0) - 1
    # All the others go to one spare place at the end.
    targets = where(marked & (ranks < size), ranks, size)
    return put_along_axis(zeros([size + 1], INT64), targets, arange(x.size), 0)[:size]


@op("NonZero", since=9)
def non_zero(x: Value, *, scope: Scope) -> list[Value]:
    size = _true_count(scope, x)

    def coordinates(x: Array) -> Array:
        if not (x.ndim and size):
            return zeros([x.ndim, size], INT64)
        rest, rows = _true_places(x, size), []
        for extent in reversed(x.shape):
            rest, row = divide(rest, extent), fmod(rest, extent)
            rows.append(row)
        return stack(rows[::-1])

    return scope.apply("places", coordinates, [x])


@op("Compress", since=9)
def compress(x: Value, condition: Value, *, axis: int | None = None, scope: Scope) -> list[Value]:
    if len(condition.shape) != 1:
        raise PopartError(f"needs a vector as its condition, got {condition}")
    size = _true_count(scope, condition)

    def chosen(x: Array, condition: Array) -> Array:
        source = x.reshape(x.size) if axis is None else x
        if not size:
            return source.moveaxis(axis or 0, 0)[:0].moveaxis(0, axis or 0)
        return take(source, _true_places(condition, size), axis or 0)

    return scope.apply("chosen", chosen, [x, condition])


def _group(ordered: bool, rows: NDArray) -> list[NDArray]:
    """The number of distinct rows; their first places and counts, padded; and each row's group."""
    if rows.dtype.hasobject:
        rows = np.unique(rows, return_inverse=True)[1].reshape(rows.shape)
    _, first, inverse, counts = np.unique(rows, True, True, True, axis=0)
    if not ordered:
        order = np.argsort(first)
        first, counts, inverse = first[order], counts[order], np.argsort(order)[inverse]
    padding = (0, len(rows) - len(first))
    return [np.array(len(first)), np.pad(first, padding), inverse.ravel(), np.pad(counts, padding)]


@op("Unique", since=11)
def unique(x: Value, *, axis: int | None = None, sorted: bool = True, scope: Scope) -> list[Value]:
    def groups(x: Array) -> list[Array]:
        rows = x.reshape(x.size) if axis is None else x.moveaxis(axis, 0)
        rows = rows.reshape(len(rows), rows.size // max(len(rows), 1))
        return host_call(
            partial(_group, sorted), [rows], [COUNT, *[TensorType((len(rows),), INT64)] * 3]
        )

    count, *found = scope.apply("groups", groups, [x], 4)
    size = int(scope.known(count)[0])

    def results(x: Array, first: Array, inverse: Array, counts: Array) -> list[Array]:
        source = x.reshape(x.size) if axis is None else x
        distinct = take(source, first[:size], axis or 0) if size else source
        return [distinct, first[:size], inverse, counts[:size]]

    return scope.apply("results", results, [x, *found], 4)


def _suppress(
    centred: bool, room: int, boxes: NDArray, scores: NDArray, overlap: NDArray, floor: NDArray
) -> list[NDArray]:
    """How many boxes survive, and the batch, class and index of each, padded."""
    first, second = boxes[..., :2], boxes[..., 2:]
    if centred:
        first, second = first - second / 2, first + second / 2
    lows, highs = np.minimum(first, second), np.maximum(first, second)
    areas = (highs - lows).prod(-1)
    kept, count = np.zeros((scores[..., :room].size, 3), INT64), 0
    for batch, kind in np.ndindex(scores.shape[:2]):
        low, high, area, score = lows[batch], highs[batch], areas[batch], scores[batch, kind]
        left = np.flatnonzero(score > floor)
        left = left[np.argsort(-score[left], kind="stable")]
        for _ in range(room):
            if not left.size:
                break
            best, left = left[0], left[1:]
            kept[count], count = (batch, kind, best), count + 1
            sides = np.minimum(high[best], high[left]) - np.maximum(low[best], low[left])
            shared = sides.clip(0).prod(-1)
            left = left[~(shared / (area[best] + area[left] - shared) > overlap)]
    return [np.array(count), kept]


@op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: Value,
    scores: Value,
    *,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float = -np.inf,
    center_point_box: bool = False,
    scope: Scope,
) -> list[Value]:
    if len(scores.shape) != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise PopartError(
            f"needs boxes of [batch, count, 4] and scores of [batch, classes, count], "
            f"got {boxes} and {scores}"
        )
    if not 0 <= iou_threshold <= 1:
        raise PopartError(f"needs an iou_threshold in [0, 1], got {iou_threshold}")
    room = min(max(max_output_boxes_per_class, 0), scores.shape[2])
    padded = TensorType((scores.shape[0] * scores.shape[1] * room, 3), INT64)

    def survivors(*arrays: Array) -> list[Array]:
        operands = [*arrays, asarray(iou_threshold, FLOAT32), asarray(score_threshold, FLOAT32)]
        return host_call(partial(_suppress, center_point_box, room), operands, [COUNT, padded])

    count, kept = scope.apply("survivors", survivors, [boxes, scores], 2)
    size = int(scope.known(count)[0])
    return scope.apply("selected", lambda rows: rows[:size], [kept])
