import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from popart.lowering import lower
from popart.passes.patterns import apply_patterns
from popart.passes.pipeline import run_passes
from popart.plugin import (
    FLOAT32,
    Anchor,
    Graph,
    Placement,
    Plan,
    PopartError,
    TensorType,
    pattern,
)

VECTOR = TensorType((2,), FLOAT32)


def new_graph():
    graph = Graph(opsets={"ai.onnx": 18})
    return graph, graph.add_input("x", VECTOR)


def add(graph, op_type, *inputs, name="", **details):
    return graph.add_node(op_type, inputs, outputs=[name], **details).outputs[0]


def assert_consistent(graph):
    nodes, seen = graph.nodes, set()
    for node in nodes:
        assert node in graph
        for value in node.operands:
            assert value.producer is None or value.producer in seen
        for value in (*node.operands, *node.outputs):
            assert graph.tensors[value.name] is value
        seen.add(node)
    reads = {(node, i, value) for node in nodes for i, value in enumerate(node.inputs)}
    assert reads == {(node, i, value) for value in graph.tensors.values() for node, i in value.uses}
    for name, root in graph.anchors.items():
        assert name in graph.tensors
        assert root in root.value.roots
        assert root.value.producer is None or root.value.producer in graph


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data())
def test_use_lists_survive_random_edits(data):
    graph, x = new_graph()
    values = [x, graph.add_constant(np.ones(2, np.float32))]
    edits = ["add", "add", "add", "replace", "rewire", "anchor", "fold", "remove", "prune"]
    for edit in data.draw(st.lists(st.sampled_from(edits), min_size=10, max_size=40)):
        # A value only ever takes the place of a later one, which keeps the graph acyclic.
        values = [value for value in values if graph.tensors.get(value.name) is value]
        places = st.integers(0, len(values) - 1)
        early, late = (values[i] for i in sorted([data.draw(places), data.draw(places)]))
        if edit == "add":
            values.append(add(graph, "Add", early, late))
        elif edit == "anchor":
            graph.anchor(late.name)
        elif edit == "prune":
            graph.prune()
        elif late.producer is None or early is late:
            continue
        elif edit == "replace":
            graph.replace(late, early)
            assert not late.is_used
        elif edit == "rewire":
            graph.set_input(late.producer, data.draw(st.integers(0, 1)), early)
        elif edit == "fold":
            graph.fold(late.producer)
        else:
            graph.remove_dead([late.producer])
        assert_consistent(graph)


def test_no_pass_recurses_along_a_long_chain():
    graph, x = new_graph()
    value = add(graph, "Mul", x, graph.variable("w", np.ones(2, np.float32), is_weight=True))
    for index in range(10_000):
        value = add(graph, "Identity" if index % 2 else "Neg", value)
    graph.add_node("ReduceSum", [value], outputs=["loss"])
    plan = Plan({"Gradient___w": Anchor()}, loss="loss")
    run_passes(graph, plan)
    step = lower(graph, plan)
    arguments = {"w": np.ones(2, np.float32), "x": np.array([3, 4], np.float32)}
    results = step.program.evaluate([arguments[name] for name in (*step.state, *step.inputs)])
    assert results[-1].tolist() == [3, 4]


def test_a_rewrite_keeps_names_and_placement():
    @pattern("Doubling", root="Add")
    def doubling(node, rewrite):
        return rewrite.add("Mul", [node.inputs[0], rewrite.constant(np.array(2, np.float32))])

    graph, x = new_graph()
    add(graph, "Add", x, x, name="y", placement=Placement(3))
    graph.anchor("y")
    apply_patterns(graph, [doubling])
    [node] = graph.nodes
    assert (node.op_type, node.outputs[0].name, node.placement) == ("Mul", "y", Placement(3))
    assert_consistent(graph)


def test_patterns_that_never_settle_are_stopped():
    graph, x = new_graph()
    graph.anchor(add(graph, "Neg", x).name)
    again = pattern("Again", root="Neg")(lambda node, rewrite: rewrite.add("Neg", node.inputs))
    with pytest.raises(PopartError, match="keep undoing"):
        apply_patterns(graph, [again])


def test_rewiring_forgets_a_folded_constant():
    graph, x = new_graph()
    y = add(graph, "Mul", x, graph.add_constant(np.full(2, 5, np.float32)))
    graph.set_input(y.producer, 1, x)
    data = np.array([2, 3], np.float32)
    assert y.producer.program.evaluate([data, data])[0].tolist() == [4, 9]


def test_an_edit_cannot_change_a_type():
    graph, x = new_graph()
    y = add(graph, "Neg", x, name="y")
    with pytest.raises(PopartError, match=r"cannot replace 'y' .* another type"):
        graph.replace(y, graph.add_constant(np.zeros(3, np.float32)))
