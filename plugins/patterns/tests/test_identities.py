import numpy as np
import onnx.parser
import pytest
from onnx import helper

from popart.plugin import GRADIENT, Anchor, Plan, Session, TensorType

X = np.float32([[1, -2, 3]])


def rewritten(body, patterns, anchors=("y",), stages=None, loss=None):
    """The nodes that are left, as printed but for attributes. No result may have changed."""
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 10, "ai.graphcore" : 1]>'
        f"g (float[1, 3] x) => (float y) {{ {body} }}"
    )
    for node, stage in zip(model.graph.node, stages or (), strict=False):
        node.attribute.append(helper.make_attribute("__pipeline_stage", stage))
    plain, plan = (
        Plan(dict.fromkeys(anchors, Anchor()), patterns=names, loss=loss)
        for names in ([], patterns)
    )
    for device in ("reference", "cpu"):
        session = Session(model, device)
        np.testing.assert_equal(session.run(plan, {"x": X}), session.run(plain, {"x": X}))
    graph = session.specialise(plan, {"x": TensorType.of(X)}).graph
    return [line.split(", ")[0].rstrip(")") + ")" for line in str(graph).splitlines()], graph


IDLE = ["Sum(a)", "Pad<pads = [0, 0, 0, 0]>(a)"]


@pytest.mark.parametrize("idle", IDLE)
def test_the_producer_takes_over_the_output(idle):
    lines, _ = rewritten(f"a = Exp(x) b = {idle} y = Neg(b)", ["PreUniRepl"])
    assert lines == ["b = Exp(x)", "y = Neg(b)"]


@pytest.mark.parametrize(
    "body", ["y = Sum(x)", "a = Exp(x) b = Sum(a) y = Mul(a, b)", "a = Exp(x) y = Sum(a, x)"]
)
def test_there_must_be_a_producer_with_no_other_reader(body):
    assert len(rewritten(body, ["PreUniRepl"])[0]) == body.count("=")


@pytest.mark.parametrize("idle", [*IDLE, "Identity(a)"])
def test_the_consumers_take_over_the_input(idle):
    lines, _ = rewritten(f"a = Exp(x) b = {idle} y = Neg(b)", ["PostNRepl"])
    assert lines == ["a = Exp(x)", "y = Neg(a)"]


@pytest.mark.parametrize("patterns", [["PreUniRepl"], ["PostNRepl"], None])
def test_anchored_names_survive(patterns):
    lines, graph = rewritten("a = Exp(x) b = Sum(a) y = Sum(b)", patterns, anchors="aby")
    assert len(lines) == 1
    assert {"a", "b", "y"} <= graph.tensors.keys()


@pytest.mark.parametrize(
    "idle",
    [
        "ReduceMin<axes = [0]>(x)",
        "Transpose<perm = [0, 1]>(x)",
        "Concat<axis = 0>(x)",
        "Cast<to = 1>(x)",
        "Flatten(x)",
        "Dropout(x)",
        "Max(x)",
        "ai.graphcore.Scale<scale = 1.0>(x)",
        'ai.graphcore.IdentityLoss<reduction = "None">(x)',
    ],
)
def test_an_idle_op_becomes_identity(idle):
    assert rewritten(f"y = {idle}", ["OpToIdentity"])[0] == ["y = Identity(x)"]


@pytest.mark.parametrize(
    "body",
    [
        "y = ReduceMin<axes = [0], keepdims = 0>(x)",
        "a = Concat<axis = 0>(x, x) y = Transpose(a)",
        "y = Pad<pads = [0, 1, 0, -1]>(x)",
        "a = Cast<to = 6>(x) y = Cast<to = 1>(a)",
        "y = ai.graphcore.Detach(x)",
        "y = ai.graphcore.Nop(x)",
    ],
)
def test_an_op_with_an_effect_stays(body):
    assert rewritten(body, None)[0] == rewritten(body, [])[0]


@pytest.mark.parametrize(
    ("pattern", "stages", "remaining"),
    [
        ("PreUniRepl", [0, 0, 1], 2),
        ("PreUniRepl", [0, 1, 1], 3),
        ("PostNRepl", [0, 0, 1], 2),
        ("PostNRepl", [0, 1, 1], 2),
        ("PostNRepl", [0, 1, 2], 3),
    ],
)
def test_no_stage_loses_its_work(pattern, stages, remaining):
    lines, graph = rewritten("a = Exp(x) b = Sum(a) y = Neg(b)", [pattern], stages=stages)
    assert len(lines) == remaining
    assert {node.placement.pipeline_stage for node in graph.nodes} == set(stages)


def test_idle_gradients_go_but_their_sum_stays():
    body = "a = Exp(x) b = Neg(x) c = Add(a, b) d = Mul(c, c) y = ReduceSum(d)"
    _, graph = rewritten(body, None, anchors=[GRADIENT + "x"], loss="y")
    kinds = [node.op_type for node in graph.nodes]
    assert "Sum" in kinds
    assert not {"AddGrad", "Identity"} & set(kinds)
