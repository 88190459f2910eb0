"""The built-in losses, as functions of traced arrays. Each gives one term per label."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from popart.array import (
    Array,
    argmax,
    check,
    exp,
    floor,
    full,
    log,
    log1p,
    logistic,
    maximum,
    positions,
    where,
)
from popart.plugin import BOOL, INT32, INT64, PopartError, Shape, is_float, op

IGNORED = -100


def class_axis_of(scores: Shape, labels: Shape, given: int | None) -> int:
    """The axis of `scores`, other than the first, whose removal gives the labels' shape."""
    rank = len(scores)
    if given is not None and not -rank <= given < rank:
        raise PopartError(f"class_axis={given} is not an axis of the output {list(scores)}")
    axes = range(1, rank) if given is None else [given % rank]
    fitting = [axis for axis in axes if _matches(scores[:axis] + scores[axis + 1 :], labels)]
    if len(fitting) > 1:
        raise PopartError(
            f"axes {fitting} of the output {list(scores)} could each hold the classes for "
            f"'labels' of shape {list(labels)}; choose one with class_axis="
        )
    if not fitting:
        hint = "; pass class numbers, not one-hot rows" if scores == labels and rank > 1 else ""
        raise PopartError(
            f"'labels' needs the output's shape {list(scores)} less its class axis, "
            f"got {list(labels)}{hint}"
        )
    if scores[fitting[0]] < 2:
        raise PopartError(
            f"needs at least two classes, but the output has shape {list(scores)}; "
            "for one score, use binary_cross_entropy"
        )
    return fitting[0]


def check_target_shape(scores: Shape, labels: Shape) -> None:
    if not _matches(scores, labels):
        raise PopartError(f"'labels' needs the output's shape {list(scores)}, got {list(labels)}")


def _matches(first: Shape, second: Shape) -> bool:
    """Targets never broadcast: only [N] and [N, 1] stand for each other."""
    short, long = sorted([first, second], key=len)
    return short == long or (len(short) == 1 and long == (*short, 1))


def _class_numbers(labels: Array, classes: int) -> Array:
    wide = labels if is_float(labels.dtype) else labels.astype(INT64)
    valid = ((wide >= 0) & (wide < classes)) | (wide == IGNORED)
    if is_float(labels.dtype):
        valid &= floor(labels) == labels
    check(valid, wide, f"'labels' needs class numbers from 0 to {classes - 1}, or {IGNORED}")
    return wide.astype(INT32)


def _probabilities(labels: Array, classes: int) -> Array:
    wide = labels if is_float(labels.dtype) else labels.astype(INT64)
    valid = ((wide >= 0) & (wide <= 1)) | (wide == IGNORED)
    check(valid, wide, f"'labels' needs values from 0 to 1, or {IGNORED}")
    return wide


def _finite(labels: Array, classes: int) -> Array:
    if is_float(labels.dtype):
        check_finite(labels, "'labels' needs finite numbers")
    return labels


def check_finite(x: Array, message: str) -> None:
    check(abs(x) < float("inf"), x, message)


@op("CrossEntropy", domain="")
def _cross_entropy(logits: Array, labels: Array, *, axis: int) -> Array:
    shifted = logits - logits.max(axis, keepdims=True)
    picked = where(positions(logits, axis, INT32) == labels, shifted, 0).sum(axis, keepdims=True)
    return where(labels == IGNORED, 0, log(exp(shifted).sum(axis, keepdims=True)) - picked)


@_cross_entropy.gradient
def _cross_entropy_grad(dy: Array, logits: Array, labels: Array, *, axis: int) -> Array:
    weights = exp(logits - logits.max(axis, keepdims=True))
    softmax = weights / weights.sum(axis, keepdims=True)
    error = where(positions(logits, axis, INT32) == labels, softmax - 1, softmax)
    return where(labels == IGNORED, 0, dy * error)


@op("BinaryCrossEntropy", domain="")
def _binary_cross_entropy(logits: Array, labels: Array) -> Array:
    terms = maximum(logits, 0) - logits * labels + log1p(exp(-abs(logits)))
    return where(labels == IGNORED, 0, terms)


@_binary_cross_entropy.gradient
def _binary_cross_entropy_grad(dy: Array, logits: Array, labels: Array) -> Array:
    return where(labels == IGNORED, 0, dy * (logistic(logits) - labels))


@dataclass(frozen=True)
class BuiltIn:
    """Its functions take scores, labels of the same rank, and the class axis if it has one."""

    checked: Callable[[Array, int], Array]
    """Stops on a bad label, given the number of classes, and returns the labels to use."""
    terms: Callable[[Array, Array, int], Array]
    correct: Callable[[Array, Array, int], Array] | None = None
    """Only a classification loss has this. It reads logits, and ignores some labels."""
    has_class_axis: bool = False

    def counted(self, labels: Array) -> Array:
        return labels != IGNORED if self.correct else full(labels.shape, True, BOOL)


BUILT_IN = {
    "cross_entropy": BuiltIn(
        _class_numbers,
        lambda logits, labels, axis: _cross_entropy(logits, labels, axis=axis),
        lambda logits, labels, axis: argmax(logits, axis, keepdims=True) == labels,
        has_class_axis=True,
    ),
    "binary_cross_entropy": BuiltIn(
        _probabilities,
        lambda logits, labels, _: _binary_cross_entropy(logits, labels.astype(logits.dtype)),
        lambda logits, labels, _: (logits > 0) == (labels > 0.5),
    ),
    "mse": BuiltIn(_finite, lambda y, labels, _: (y - labels.astype(y.dtype)) ** 2),
    "l1": BuiltIn(_finite, lambda y, labels, _: abs(y - labels.astype(y.dtype))),
}
