"""PopART's losses."""

from popart.array import Array, chain, log, maximum, where
from popart.plugin import FLOAT16
from popart_ops.common import graphcore_op, inner_op, one_of
from popart_ops.onnx.losses import average, labelled


def reduced(losses: Array, reduction: str) -> Array:
    if one_of("reduction", reduction, ("Sum", "Mean", "None")) == "None":
        return losses
    return (losses.sum() if reduction == "Sum" else losses.mean()).astype(losses.dtype)


@graphcore_op("L1", builder_name="l1loss")
def l1_loss(x: Array, *, lambda_: float, reduction: str = "Mean") -> Array:
    return reduced(abs(x), reduction) * lambda_


@graphcore_op("IdentityLoss", builder_name="identityloss")
def identity_loss(x: Array, *, reduction: str = "Mean") -> Array:
    return reduced(x, reduction)


# PopART's floors on a probability: one for the loss, a lower one for its gradient, and for both
# the smallest normal number in float16.
_LOSS_FLOOR, _GRADIENT_FLOOR, _FLOAT16_FLOOR = 1e-7, 1e-10, 2.0**-14


@inner_op("FlooredLog")
def _floored_log(p: Array) -> Array:
    return log(maximum(p, _FLOAT16_FLOOR if p.dtype == FLOAT16 else _LOSS_FLOOR))


@_floored_log.gradient
def _floored_log_grad(dy: Array, p: Array) -> Array:
    """Not zero below the floor, so that a confidently wrong sample still learns."""
    return chain(dy, 1 / maximum(p, _FLOAT16_FLOOR if p.dtype == FLOAT16 else _GRADIENT_FLOOR))


@graphcore_op("Nll", builder_name="nllloss")
def nll_loss(
    probabilities: Array,
    labels: Array,
    *,
    reduction: str = "Mean",
    ignore_index: int | None = None,
    input_is_log_probability: bool = False,
) -> Array:
    """Unlike in ONNX's losses, the classes are on the last axis."""
    chosen, counted = labelled(probabilities, labels, -1, ignore_index)
    picked = where(chosen, probabilities, 0).sum(-1)
    losses = -(picked if input_is_log_probability else _floored_log(picked))
    if ignore_index is None:
        return reduced(losses, reduction)
    losses = where(counted, losses, 0)
    if reduction == "Mean":
        return average(losses, maximum(counted.sum(), 1))
    return reduced(losses, reduction)
