"""Ops of the `ai.onnx.ml` domain."""

import math
import operator
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from popart.array import (
    Array,
    asarray,
    erf,
    exp,
    full,
    host_call,
    log,
    logistic,
    loop,
    put_along_axis,
    sign,
    sqrt,
    stop_gradient,
    take,
    take_along_axis,
    where,
    zeros,
)
from popart.plugin import (
    BOOL,
    FLOAT32,
    INT64,
    AnyOp,
    NDArray,
    PopartError,
    TensorType,
    hookimpl,
    op,
)
from popart.primitives import ADD, MAXIMUM, MINIMUM, identity_of
from popart_ops.common import at_least, ranked, widened
from popart_ops.onnx.softmax import softmax

ml_op = partial(op, domain="ai.onnx.ml")


@ml_op("ArrayFeatureExtractor")
def extract_features(x: Array, indices: Array) -> Array:
    return take(x[None] if x.ndim == 1 else x, indices.reshape(indices.size), -1)


@ml_op("Binarizer")
def binarise(x: Array, *, threshold: float = 0.0) -> Array:
    return (x > threshold).astype(x.dtype)


def _only(name: str, tensor: NDArray | None, *lists: Sequence[int | float | str]) -> NDArray:
    """The one that is given of a tensor and lists of integers, floats and strings."""
    typed = zip(lists, (INT64, FLOAT32, np.dtype(object)), strict=True)
    given = [np.array(each, dtype) for each, dtype in typed if each]
    given += [] if tensor is None else [tensor.ravel()]
    if len(given) != 1:
        raise PopartError(f"needs one attribute of {name}, got {len(given)}")
    return given[0]


@ml_op("LabelEncoder", since=2)
def encode_labels(
    x: Array,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_string: str = "_Unused",
    default_tensor: NDArray | None = None,
    keys_floats: Sequence[float] = (),
    keys_int64s: Sequence[int] = (),
    keys_strings: Sequence[str] = (),
    keys_tensor: NDArray | None = None,
    values_floats: Sequence[float] = (),
    values_int64s: Sequence[int] = (),
    values_strings: Sequence[str] = (),
    values_tensor: NDArray | None = None,
) -> Array:
    keys = _only("keys", keys_tensor, keys_int64s, keys_floats, keys_strings)
    values = _only("values", values_tensor, values_int64s, values_floats, values_strings)
    if len(keys) != len(values) or keys.dtype != x.dtype:
        raise PopartError(
            f"needs a key of {x.dtype} for each of {len(values)} values, "
            f"got {len(keys)} of {keys.dtype}"
        )
    usual = {"O": default_string, "f": default_float}.get(values.dtype.kind, default_int64)
    default = usual if default_tensor is None else default_tensor.item()
    table = np.array([*values, default], values.dtype)
    # NaN is a key like any other, though it does not equal itself.
    rows = {key if key == key else None: row for row, key in enumerate(keys.tolist())}

    def look_up(labels: NDArray) -> NDArray:
        found = [rows.get(key if key == key else None, -1) for key in labels.ravel().tolist()]
        return table[found].reshape(labels.shape)

    labels = x if x.dtype.hasobject else stop_gradient(x)
    return host_call(look_up, [labels], [TensorType(x.shape, table.dtype)])[0]


def _softmax_of_non_zeros(scores: Array) -> Array:
    counted = abs(scores) > 1e-7
    return where(counted, softmax(where(counted, scores, -math.inf)), 0)


def _probit(p: Array) -> Array:
    """The inverse of the normal distribution, by Newton's method on its logarithm."""
    tail = where(p < 0.5, p, 1 - p).astype(np.float64)
    z = sqrt(-2 * log(2 * tail))
    for _ in range(6):
        beyond = 0.5 - 0.5 * erf(z * math.sqrt(0.5))
        z = z + log(beyond / tail) * beyond * math.sqrt(math.tau) * exp(z * z / 2)
    return sign(p - 0.5) * where(tail == 0, math.inf, z).astype(p.dtype)


_TRANSFORMS = (asarray, softmax, logistic, _softmax_of_non_zeros, _probit)
_AGGREGATES = (ADD, ADD, MINIMUM, MAXIMUM)
_IS_MEMBER = 6


def _member_table(modes: NDArray, values: NDArray | None) -> NDArray:
    """For each node the members of its set, filled out with NaN."""
    listed = np.empty(0) if values is None else values.astype(float)
    sets = np.split(listed, np.flatnonzero(np.isnan(listed)) + 1)
    nodes = np.flatnonzero(modes == _IS_MEMBER)
    if len(sets) < len(nodes):
        raise PopartError(f"needs membership_values for {len(nodes)} nodes, got {len(sets)} sets")
    table = np.full((len(modes), max(1, *map(len, sets))), np.nan)
    for node, members in zip(nodes, sets, strict=False):
        table[node, : len(members)] = members
    return table


@ml_op("TreeEnsemble", since=5)
def tree_ensemble(
    x: Array,
    *,
    leaf_targetids: Sequence[int],
    leaf_weights: NDArray,
    nodes_falseleafs: Sequence[int],
    nodes_falsenodeids: Sequence[int],
    nodes_featureids: Sequence[int],
    nodes_modes: NDArray,
    nodes_splits: NDArray,
    nodes_trueleafs: Sequence[int],
    nodes_truenodeids: Sequence[int],
    tree_roots: Sequence[int],
    aggregate_function: int = 1,
    membership_values: NDArray | None = None,
    n_targets: int = 1,
    nodes_hitrates: NDArray | None = None,
    nodes_missing_value_tracks_true: Sequence[int] = (),
    post_transform: int = 0,
) -> Array:
    """Every row goes down all the trees at once. A leaf is numbered by the complement of its id."""
    if aggregate_function not in range(4) or post_transform not in range(5):
        raise PopartError(
            "needs aggregate_function in [0, 3] and post_transform in [0, 4], "
            f"got {aggregate_function} and {post_transform}"
        )
    features, count = stop_gradient(widened(ranked("X", x, 2))), len(nodes_modes)
    members = _member_table(nodes_modes, membership_values).astype(features.dtype)
    if_true = np.where(nodes_trueleafs, ~np.array(nodes_truenodeids), nodes_truenodeids)
    if_false = np.where(nodes_falseleafs, ~np.array(nodes_falsenodeids), nodes_falsenodeids)

    def descend(carried: list[Array], _: list[Array]) -> tuple[list[Array], list[Array]]:
        nodes = carried[1]

        def field(values: Sequence[int] | NDArray) -> Array:
            return take(asarray(values), where(nodes < 0, 0, nodes))

        value = take_along_axis(features, field(nodes_featureids), 1)
        split, mode = field(nodes_splits).astype(value.dtype), field(nodes_modes)
        tests = [value <= split, value < split, value >= split, value > split, value == split]
        tests += [value != split, (value[..., None] == field(members)).any(-1)]
        holds = reduce(operator.or_, (test & (mode == i) for i, test in enumerate(tests)))
        if nodes_missing_value_tracks_true:
            holds = where(value != value, field(nodes_missing_value_tracks_true) != 0, holds)
        else:
            holds = holds & (value == value)
        nodes = where(nodes < 0, nodes, where(holds, field(if_true), field(if_false)))
        return [(nodes >= 0).any(), nodes], []

    roots = asarray(tree_roots, INT64).broadcast_to((len(x), len(tree_roots)))
    (_, ends), _ = loop(descend, [asarray(True), roots], length=count, guarded=True)
    # A tree with a cycle never reaches a leaf, and that index is then refused.
    leaves = where(ends < 0, ~ends, len(leaf_weights))
    targets = take(asarray(leaf_targetids, INT64), leaves)
    weights = take(asarray(leaf_weights, features.dtype), leaves)
    combine, shape = _AGGREGATES[aggregate_function], (len(x), at_least("n_targets", n_targets, 1))
    start = full(shape, identity_of(combine, weights.dtype), weights.dtype)
    reached = put_along_axis(zeros(shape, BOOL), targets, full(targets.shape, True, BOOL), 1)
    scores = where(reached, put_along_axis(start, targets, weights, 1, combine), 0)
    scores = scores / len(tree_roots) if aggregate_function == 0 else scores
    return asarray(_TRANSFORMS[post_transform](scores)).astype(x.dtype)


@hookimpl
def popart_ops() -> list[AnyOp]:
    return [extract_features, binarise, encode_labels, tree_ensemble]
