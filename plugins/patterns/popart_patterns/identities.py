"""Patterns that remove nodes which change nothing."""

from popart.plugin import Node, Placement, Rewriter, Value, pattern

# Ops that some shapes or attributes leave with nothing to do. Detach, Nop and their like also
# return their input, but are there for a purpose.
_SOMETIMES_IDLE = (
    *("Sum", "Mean", "Min", "Max", "Cast", "CastLike", "Dropout", "Scale", "IdentityLoss"),
    *("Reshape", "Flatten", "Squeeze", "Transpose", "Concat", "Split", "Slice", "Pad"),
    *("Expand", "Tile", "Gather", "AveragePool", "MaxPool"),
    *("ReduceSum", "ReduceMean", "ReduceProd", "ReduceMin", "ReduceMax"),
)
_IDLE_GRADIENTS = [f"{name}Grad" for name in (*_SOMETIMES_IDLE, "Identity", "Add", "Sub")]
_BUILT_IN_DOMAINS = ("ai.onnx", "ai.graphcore", "")


def _copied(node: Node) -> list[Value] | None:
    """The operand that each output merely repeats, if that is all that the node does."""
    program = node.program
    operands = dict(zip(program.inputs, node.operands, strict=True))
    if node.op.domain not in _BUILT_IN_DOMAINS or program.equations:
        return None
    if not all(var in operands for var in program.outputs):
        return None
    return [operands[var] for var in program.outputs]


def _source(node: Node) -> Value | None:
    copied = _copied(node)
    return copied[0] if copied else None


@pattern("PreUniRepl", root=("Sum", "Pad"))
def merge_into_producer(node: Node, rewrite: Rewriter) -> Value | None:
    """The producer of the input, which nothing else reads, makes the output itself."""
    source = _source(node)
    if source is None or source.producer is None or len(source.uses) != 1:
        return None
    return rewrite.taking_name(source) if source.producer.placement == node.placement else None


@pattern("PostNRepl", root=("Identity", "Sum", "Pad"))
def merge_into_consumers(node: Node, rewrite: Rewriter) -> Value | None:
    """The consumers of the output read the input instead."""
    source = _source(node)
    if source is None:
        return None
    # A copy that is placed apart from both of its neighbours is the only work in its place.
    before = [source.producer.placement] if source.producer else []
    after = {consumer.placement for consumer in node.outputs[0].consumers}
    return source if node.placement in (Placement(), *before) or after == {node.placement} else None


@pattern("OpToIdentity", root=(*_SOMETIMES_IDLE, *_IDLE_GRADIENTS))
def to_identity(node: Node, rewrite: Rewriter) -> list[Value] | None:
    copied = _copied(node)
    return None if copied is None else [rewrite.add("Identity", [value]) for value in copied]
