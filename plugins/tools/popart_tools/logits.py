"""Finds the logits behind an output that ends in Softmax, LogSoftmax or Sigmoid."""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from popart.array import Array, replay
from popart.plugin import Node, PopartError, Shape, Value, is_float

# Exporters put these after the last activation. They only move or convert its elements.
REARRANGING = {"Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
_SOFTMAXES = {"Softmax", "LogSoftmax"}


@dataclass(frozen=True)
class Scores:
    """What a loss reads: `source`, put through the `views` that lead to the model's output."""

    source: Value
    views: tuple[Node, ...] = ()

    def arranged(self, x: Array) -> Array:
        for node in self.views:
            x = Array(replay(node.program, [x.var])[0])
        return x


def logits_of(output: Value, class_axis: int | None) -> Scores:
    """Without a class axis, each element is the score of a yes-or-no question of its own."""
    views, node = _behind_views(output)
    if node and node.op_type == "Log":
        earlier, inner = _behind_views(node.operands[0])
        if inner and inner.op_type == "Softmax":
            views, node = earlier + views, inner
    if node is None or node.op_type not in (*_SOFTMAXES, "Sigmoid"):
        return Scores(output)
    if node.op_type in _SOFTMAXES:
        if class_axis is None:
            raise PopartError(f"the output comes from {node}, which calls for cross_entropy")
        if _normalised_span(node, views) != _span(output.shape, class_axis):
            raise PopartError(
                f"the classes are along axis {class_axis} of {output}, "
                f"but {node} normalises along another"
            )
    return Scores(node.operands[0], views)


def _behind_views(value: Value) -> tuple[tuple[Node, ...], Node | None]:
    views: list[Node] = []
    while (node := value.producer) and node.op_type in REARRANGING:
        if len(node.operands) != 1 or not is_float(node.operands[0].dtype):
            break
        views.append(node)
        value = node.operands[0]
    return tuple(reversed(views)), value.producer


def _span(shape: Shape, axis: int) -> tuple[int, int]:
    """An axis as its size and stride, which no reshape changes."""
    return shape[axis], prod(shape[axis % len(shape) + 1 :])


def _normalised_span(softmax: Node, views: tuple[Node, ...]) -> tuple[int, int] | None:
    shape, axis = softmax.outputs[0].shape, softmax.attrs["axis"]
    # Before opset 13, Softmax flattens its axis together with all that follow.
    span = _span(shape, axis) if softmax.op.since >= 13 else (prod(shape[axis:]), 1)
    for node in views:
        if node.op_type == "Transpose":
            shape = node.operands[0].shape
            order = node.attrs.get("perm") or range(len(shape))[::-1]
            moved = [place for place, axis in enumerate(order) if _span(shape, axis) == span]
            if not moved:
                return None
            span = _span(node.outputs[0].shape, moved[0])
    return span
