from popart.array import Array
from popart.plugin import Graph, Node, Plan, Rewriter, Value, hookimpl, pattern, transform

POPART_API_VERSION = 1


@pattern("SquareByProduct", root="Pow")
def square_by_product(node: Node, rewrite: Rewriter) -> Value | None:
    base, exponent = node.inputs
    if exponent.constant is None or exponent.shape != () or exponent.constant != 2:
        return None
    return rewrite.add("Mul", [base, base])


@transform("CentreGradients", after=["Averaging"], before=["Optimizer"])
def centre_gradients(graph: Graph, plan: Plan) -> None:
    """Gives each row of a gradient a mean of zero, for the weights whose names ask for it.

    A transform runs for every model, so it has to leave alone those that are not meant.
    """

    def centred(gradient: Array) -> Array:
        return gradient - gradient.mean(-1, keepdims=True)

    for name, root in graph.gradients.items():
        if name.endswith(".centred"):
            placement = root.value.producer.placement
            graph.replace(
                root.value, graph.apply("Centre", centred, [root.value], placement=placement)
            )


@hookimpl
def popart_patterns():
    return [square_by_product]


@hookimpl
def popart_transforms():
    return [centre_gradients]
