"""Lets gradients cross quantised activations, as if they had not been rounded.

Only floats have gradients. So each quantised tensor gets a twin: a float with the same values,
whose gradient goes to the op that would have made it without rounding. Where the model returns to
floats, it reads the twin.
"""

from popart.array import Array
from popart.plugin import FLOAT32, AnyOp, Graph, Node, Plan, Value, is_float, transform
from popart_ops.common import inner_op
from popart_ops.onnx import quantisation
from popart_ops.onnx.casts import computed

# Given floats in place of quantised tensors, each of these gives a float and does not round it.
_LINEAR_INPUTS = {
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "Add"), (0, 1)),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv"), (0, 3)),
    **dict.fromkeys(("DequantizeLinear", "Cast", "Identity", "Reshape", "Flatten"), (0,)),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "Transpose", "Slice", "Gather", "MaxPool"), (0,)),
}


@inner_op("StraightThrough")
def _twin(quantised: Array, unrounded: Array) -> Array:
    return computed(quantised).astype(FLOAT32)


@_twin.gradient
def _twin_grad(dy: Array) -> tuple[None, Array]:
    return None, dy


def _beside(
    graph: Graph, node: Node, op: AnyOp, inputs: list[Value | None], **attrs: object
) -> Value:
    added = graph.add_node(op, inputs, attrs, name=node.name, placement=node.placement)
    added.annotations = node.annotations
    return added.outputs[0]


def _unrounded(graph: Graph, node: Node, twins: dict[Value, Value]) -> Value | None:
    steps = quantisation.unrounded_steps
    if node.op is quantisation.quantise:
        layout = {name: node.attrs[name] for name in ("axis", "block_size")}
        return _beside(graph, node, steps, node.inputs, dtype=node.outputs[0].dtype, **layout)
    if node.op is quantisation.quantise_dynamically and len(node.outputs) == 3:
        inputs = [*node.inputs, *node.outputs[1:]]
        return _beside(graph, node, steps, inputs, dtype=node.outputs[0].dtype)
    linear = _LINEAR_INPUTS.get(node.op_type, ()) if node.op.domain == "ai.onnx" else ()
    inputs = [twins.get(x, x) if x and i in linear else x for i, x in enumerate(node.inputs)]
    return None if inputs == node.inputs else _beside(graph, node, node.op, inputs, **node.attrs)


@transform("StraightThrough", before=["ForwardPatterns"])
def pass_gradients_through_rounding(graph: Graph, plan: Plan) -> None:
    if graph.loss is None:
        return
    twins: dict[Value, Value] = {}
    for node in graph.nodes:
        unrounded = _unrounded(graph, node, twins)
        if unrounded is None or not is_float(unrounded.dtype):
            continue
        result = node.outputs[0]
        if is_float(result.dtype):
            graph.replace(result, unrounded)
            graph.swap_names(result, unrounded)
        else:
            twins[result] = _beside(graph, node, _twin, [result, unrounded])
