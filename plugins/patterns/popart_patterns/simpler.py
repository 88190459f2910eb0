"""Patterns that put simpler or cheaper ops in the place of others."""

from itertools import accumulate, pairwise

from onnx.helper import np_dtype_to_tensor_dtype

from popart.plugin import Node, Rewriter, Value, pattern


def _is_onnx(node: Node) -> bool:
    return node.op.domain == "ai.onnx"


@pattern("SumToAdd", root="Sum")
def sum_to_add(node: Node, rewrite: Rewriter) -> Value | None:
    return rewrite.add("Add", node.inputs) if _is_onnx(node) and len(node.inputs) == 2 else None


@pattern("NegativeOneScale", root="Scale")
def scale_to_negation(node: Node, rewrite: Rewriter) -> Value | None:
    negates = node.op.domain == "ai.graphcore" and node.attrs["scale"] == -1
    return rewrite.add("Neg", node.inputs) if negates else None


@pattern("TransposeToIdentityOrReshapePattern", root="Transpose")
def transpose_to_reshape(node: Node, rewrite: Rewriter) -> Value | None:
    """Moving only axes of size 1 moves no element."""
    if not _is_onnx(node):
        return None
    (x,), (y,) = node.operands, node.outputs
    order = node.attrs["perm"] or reversed(range(len(x.shape)))
    moved = [axis % len(x.shape) for axis in order if x.shape[axis] != 1]
    if moved != sorted(moved) or not x.type.size:
        return None
    if x.shape == y.shape:
        return rewrite.add("Identity", [x])
    return rewrite.add("Reshape", [x], shape=y.shape)


@pattern("ExpandCast", root="Cast")
def cast_before_expanding(node: Node, rewrite: Rewriter) -> Value | None:
    """Only in inference: the gradient would otherwise be added up in the other type."""
    expand = node.operands[0].producer
    if not _is_onnx(node) or expand is None or expand.op_type != "Expand" or not _is_onnx(expand):
        return None
    if rewrite.graph.loss or expand.placement != node.placement or len(node.operands[0].uses) > 1:
        return None
    narrow = rewrite.add(node.op, expand.inputs, **node.attrs)
    return rewrite.add(expand.op, [narrow], **expand.attrs)


@pattern("SplitOp", root="Split")
def split_to_slices(node: Node, rewrite: Rewriter) -> list[Value] | None:
    """Only in inference, as one gradient node for all parts is cheaper than one for each."""
    if not _is_onnx(node) or rewrite.graph.loss:
        return None
    axis = node.attrs["axis"]
    edges = accumulate((value.shape[axis] for value in node.outputs), initial=0)
    return [
        rewrite.add("Slice", node.inputs[:1], starts=[start], ends=[end], axes=[axis])
        for start, end in pairwise(edges)
    ]


def _without_input(node: Node, rewrite: Rewriter) -> Value | None:
    """The input gives only a shape and a type, so nothing needs to compute it."""
    if not _is_onnx(node):
        return None
    (y,) = node.outputs
    attrs = node.attrs | {"shape": y.shape, "dtype": np_dtype_to_tensor_dtype(y.dtype)}
    # Under the same name, it draws the same numbers.
    made = rewrite.graph.add_node(
        node.op_type.removesuffix("Like"), [], attrs, outputs=[y.name], placement=node.placement
    )
    return rewrite.taking_name(made.outputs[0])


normal_like = pattern("RandomNormalLikeOpPattern", root="RandomNormalLike")(_without_input)
uniform_like = pattern("RandomUniformLikeOpPattern", root="RandomUniformLike")(_without_input)
