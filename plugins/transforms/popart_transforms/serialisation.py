"""Splits the matrix products that `setSerializeMatMul` marked into smaller ones."""

from __future__ import annotations

import operator
from functools import partial, reduce

from popart.array import Array, concatenate, split
from popart.plugin import DType, Graph, Node, Plan, PopartError, Value, blame, is_half, transform
from popart_transforms.editing import widened

_MARK = "__serialize_matmul_"
# The axis that each mode cuts in the left and in the right operand.
_CUTS = {"input_channels": (-2, None), "reducing_dim": (-1, -2), "output_channels": (None, -1)}


def _piece(count: int, axis: int, index: int, x: Array) -> Array:
    return split(x, count, axis)[index]


def _total(dtype: DType, *parts: Array) -> Array:
    return reduce(operator.add, map(widened, parts)).astype(dtype)


def _serialise(graph: Graph, node: Node, mode: str, count: int) -> Value:
    apply, (left, right) = partial(graph.apply, placement=node.placement), _CUTS[mode]
    columns = []
    for value, axis in zip(node.operands, (left, right), strict=True):
        if len(value.shape) < 2 or count < 1 or (axis and value.shape[axis] % count):
            raise PopartError(
                f"needs matrices and a factor that divides {mode}, got {count}, {value}"
            )
        cuts = [partial(_piece, count, axis, index) for index in range(count) if axis]
        columns.append([apply("Slice", cut, [value]) for cut in cuts] or [value] * count)
    dtype, parts = node.outputs[0].dtype, []
    for pair in zip(*columns, strict=True):
        # Partial sums are not rounded, so that the factor does not cost precision.
        operands = [
            apply("Cast", widened, [x]) if left and right and is_half(dtype) else x for x in pair
        ]
        part = graph.add_node(node.op, operands, name=node.name, placement=node.placement)
        part.annotations = {k: x for k, x in node.annotations.items() if not k.startswith(_MARK)}
        parts += part.outputs
    if left and right:
        return apply("Sum", partial(_total, dtype), parts)
    return apply("Concat", lambda *xs: concatenate(xs, -2 if left else -1), parts)


@transform("SerialiseMatMuls", before=["ForwardPatterns"])
def serialise_products(graph: Graph, plan: Plan) -> None:
    if not plan.options.get("enableSerializedMatmuls", True):
        return
    for node in graph.ops_of_type("MatMul"):
        if (mode := node.annotations.get(f"{_MARK}mode")) in _CUTS:
            with blame(f"serialising {node}"):
                whole = _serialise(graph, node, mode, node.annotations.get(f"{_MARK}factor", 0))
            graph.replace(node.outputs[0], whole)
            graph.swap_names(node.outputs[0], whole)
            graph.remove_dead([node])
