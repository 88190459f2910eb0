"""Losses over classes."""

from popart.array import Array, check, positions, where
from popart.plugin import FLOAT32, INT64, PopartError, is_half, is_integer, op
from popart_ops.common import channel_count, one_of, per_channel, shaped
from popart_ops.onnx.softmax import log_softmax


def labelled(
    scores: Array, labels: Array, axis: int, ignore_index: int | None
) -> tuple[Array, Array]:
    """Masks of each label's place among the scores, and of the labels that are not ignored."""
    axis = scores.axis(axis)
    classes = scores.shape[axis]
    if not is_integer(labels.dtype):
        raise PopartError(f"needs integer labels, got {labels.type}")
    labels = shaped("labels", labels, *scores.shape[:axis], *scores.shape[axis + 1 :]).astype(INT64)
    counted = (labels >= 0) & (labels < classes)
    if ignore_index is None:
        check(counted, labels, f"needs labels in [0, {classes})")
    else:
        ignored = labels == ignore_index
        check(counted | ignored, labels, f"needs labels in [0, {classes}), or {ignore_index}")
        counted = ~ignored
    return positions(scores, axis) == labels.expand_dims(axis), counted


def average(losses: Array, count: Array) -> Array:
    if is_integer(count.dtype) and is_half(losses.dtype):
        count = count.astype(FLOAT32)  # It may be too large for half precision.
    return (losses.sum() / count).astype(losses.dtype)


@op("NegativeLogLikelihoodLoss", settings=("weight",))
def negative_log_likelihood(
    log_probabilities: Array,
    labels: Array,
    weight: Array | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Array:
    one_of("reduction", reduction, ("none", "sum", "mean"))
    channel_count(log_probabilities)
    chosen, counted = labelled(log_probabilities, labels, 1, ignore_index)
    losses, weights = -where(chosen, log_probabilities, 0).sum(1), None
    if weight is not None:
        weights = where(chosen, per_channel("weights", weight, log_probabilities), 0).sum(1)
        losses = losses * weights
    if ignore_index is not None:
        losses = where(counted, losses, 0)
        weights = counted if weights is None else where(counted, weights, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.mean() if weights is None else average(losses, weights.sum())


@op("SoftmaxCrossEntropyLoss", settings=("weights",))
def softmax_cross_entropy(
    scores: Array,
    labels: Array,
    weights: Array | None = None,
    *,
    reduction: str = "mean",
    ignore_index: int | None = None,
) -> tuple[Array, Array]:
    channel_count(scores)
    logarithms = log_softmax(scores, axis=1)
    loss = negative_log_likelihood(
        logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logarithms
