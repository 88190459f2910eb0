import numpy as np
import onnx
import onnxruntime
import pytest

import popart
from popart.plugin import Anchor, Plan, Session

X, W = np.array([0.5, -1.0, 2.0]), np.array([0.3, 0.2, -0.4])

IF = """(bool c, double[3] x, double[3] w) => (double[N] y) {
    y = If(c) <
        then_branch = t () => (double[N] a) { p = Mul(x, w) a = Tanh(p) },
        else_branch = e () => (double[N] b) { q = Mul(x, x) b = %s }
    >
}"""


@pytest.mark.parametrize(
    ("otherwise", "programs"), [("Sub(q, w)", 1), ("Concat<axis = 0>(q, w)", 2)]
)
def test_if(case, otherwise, programs):
    model = case(IF % otherwise)
    for condition in (True, False, True):
        model.check(c=condition, x=X, w=W)
    assert len(model.compiled) == programs
    for condition in (True, False):
        model.check_gradients(["x", "w"], c=condition, x=X, w=W)


@pytest.mark.parametrize(
    ("failing", "message"),
    [
        ("b = Gather(x, i)", "needs indices in"),
        ("k = Constant<value_ints = [7]>() b = Gather(x, k)", "got 7"),
        ("b = Reshape(x, i)", "Reshape"),
        ("z = Sub(i, i) k = Div(i, z) b = Cast<to = 11>(k)", "other than zero"),
    ],
)
def test_only_a_branch_that_is_taken_raises(case, refused, failing, message):
    model = case(f"""(bool c, double[3] x, int64[1] i) => (double[N] y) {{
        y = If(c) <
            then_branch = t () => (double[N] a) {{ a = ReduceSum(x) }},
            else_branch = e () => (double[N] b) {{ {failing} }}
        >
    }}""").model
    inputs = {"x": X, "i": [5]}
    assert model.run({"c": True, **inputs})["y"].tolist() == [1.5]
    assert model.gradients({"c": True, **inputs})["x"].tolist() == [1, 1, 1]
    with refused(message):
        model.run({"c": False, **inputs})


def test_a_hand_written_gradient_holds_in_a_subgraph(case):
    model = case(IF % "Softplus(q)").model
    inputs = {"c": False, "x": [0, 40, -40], "w": W}
    assert model.gradients(inputs, wrt="x")["x"].tolist() == [0, 80, -80]


def loop(limit, condition, stacked):
    """Runs while the count is below `stop`, reading x and w from outside."""
    return f"""(int64 m, bool c, double[3] x, double[3] w, int64 stop) => (double[3] y)
        <int64 five = {{5}}, int64 most = {{9223372036854775807}}, int64[1] first = {{0}}> {{
        last {", all" * stacked} = Loop({limit}, {condition}, x) <
            body = b (int64 i, bool go, double[3] h)
                => (bool on, double[3] next {", double[3] row" * stacked}) {{
                p = Mul(h, w) n = Cast<to = 11>(i) s = Add(p, n) next = Sin(s) row = Mul(next, x)
                on = {"Less(i, stop)" if condition == "c" else "Identity(go)"}
            }}
        >
        {"t = ReduceSum<keepdims = 0>(all, first) y = Add(last, t)" if stacked else "y = Neg(last)"}
    }}"""


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize(
    ("limit", "condition"),
    [("five", '""'), ("m", '""'), ("five", "c"), ("m", "c"), ("most", "c"), ('""', "c")],
)
def test_loop(case, limit, condition, stacked):
    model = case(loop(limit, condition, stacked))
    for m, c, stop in [(4, True, 2), (2, True, 6), (0, True, 0), (3, False, 3)]:
        model.check(m=m, c=c, stop=stop, x=X, w=W)
    model.check_gradients(["x", "w"], m=3, c=True, stop=2, x=X, w=W)


def test_a_while_loop_is_one_program_for_every_trip_count(case):
    model = case(loop('""', "c", False))
    for stop in (0, 3, 30_000):
        model.check(m=0, c=True, stop=stop, x=X, w=W)
    assert len(model.compiled) == 1


GROWING = """(int64 m, double[3] x, double most) => (double[N] y) {
    y = Loop(m, "", x) <body = b (int64 i, bool go, double[N] h) => (bool on, double[M] next) {
        p = Mul(x, x) next = Concat<axis = 0>(h, p) total = ReduceSum<keepdims = 0>(next) on = %s
    }>
}"""


@pytest.mark.parametrize("condition", ["Identity(go)", "Less(total, most)"])
def test_a_loop_whose_shapes_grow(case, condition):
    model = case(GROWING % condition)
    for m in (0, 1, 5):
        model.check(m=m, x=X, most=15.0)
    model.check_gradients("x", m=5, x=X, most=15.0)


def test_unrolling_is_bounded(parse, refused, monkeypatch):
    monkeypatch.setattr("popart_ops.dynamic.control._UNROLLING_LIMIT", 20)
    monkeypatch.setattr("popart.staging.STAGE_LIMIT", 5)
    inputs = {"m": 10**12, "x": X, "most": np.inf}
    with refused("fewer than 20 iterations"):
        popart.Model(parse(GROWING % "Identity(go)"), "reference").run(inputs)
    with refused("5 times in a row"):
        popart.Model(parse(GROWING % "Less(total, most)"), "reference").run(inputs)


def test_nested_subgraphs_read_every_outer_scope_in_any_order(case):
    model = case("""(int64 m, double[3] x, double[3] w) => (double[3] y) <int64 one = {1}> {
        y = Loop(m, "", x) <body = b (int64 i, bool go, double[3] h) => (bool on, double[3] next) {
            on = Identity(go)
            early = Less(i, one)
            next = If(early) <
                then_branch = t () => (double[3] a) { a = Mul(h, late) },
                else_branch = e () => (double[3] b) { b = Sin(h) }
            >
        }>
        late = Mul(w, w)
    }""")
    ordered = model.proto.graph.node
    ordered.insert(0, ordered.pop())  # For ONNX Runtime. Ours has read the model already.
    model.check(m=3, x=X, w=W)
    model.check_gradients(["x", "w"], m=3, x=X, w=W)
    assert len(model.compiled) == 2 + 1  # The gradient has a probe for the trip count.


def test_each_iteration_draws_other_random_numbers(parse):
    proto = parse("""(float[64] x) => (float[3, 64] y) <int64 m = {3}, bool on = {1}> {
        y = Loop(m, "") <body = b (int64 i, bool go) => (bool go, float[64] row) {
            row = Dropout(x, "", on)
        }>
    }""")
    session, plan, inputs = Session(proto), Plan({"y": Anchor()}), {"x": np.ones(64)}
    rows = np.concatenate([session.run(plan, inputs)["y"] for _ in range(2)])
    assert len(np.unique(rows, axis=0)) == 6
    assert (popart.Model(proto).run(inputs)["y"] == 1).all()


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        "scan_input_directions = [1], scan_output_directions = [1],",
        "scan_input_axes = [-1], scan_output_axes = [1], scan_input_directions = [1],",
    ],
)
@pytest.mark.parametrize("row", ["row = Mul(next, item)", "row = Reshape(next, shape)"])
def test_scan(case, attributes, row):
    model = case(f"""(double[3, 3] x, double[3] w) => (double[3, 3] y, double[3] last) {{
        last, all = Scan(w, x) <{attributes} num_scan_inputs = 1,
            body = b (double[3] h, double[3] item) => (double[3] next, double[3] row) {{
                p = Mul(h, w) s = Add(p, item) next = Tanh(s)
                same = Equal(h, h) ones = Cast<to = 7>(same) shape = ReduceSum(ones) {row}
            }}
        >
        y = Mul(all, last)
    }}""")
    x = np.random.default_rng(0).standard_normal((3, 3))
    model.check(x=x, w=W)
    model.check_gradients(["x", "w"], x=x, w=W)


def test_the_first_scan_has_a_batch_and_lengths(case):
    model = case(
        """(int64[2] n, float[2, 2] h0, float[2, 3, 2] x) => (float[2, 2] last, float[2, 3, 2] y) {
            last, y = Scan(n, h0, x) <num_scan_inputs = 1, directions = [1],
                body = b (float[2] h, float[2] item) => (float[2] next, float[2] row) {
                    next = Add(h, item) row = Mul(next, item)
                }
            >
        }""",
        opset=8,
    )
    x = np.arange(12, dtype=np.float32).reshape(2, 3, 2)
    model.check(n=np.array([3, 3]), h0=x[:, 0], x=x)
    results = model.model.run({"n": [1, 2], "h0": np.zeros((2, 2)), "x": x})
    assert results["y"].tolist() == [[[0, 1], [0, 0], [0, 0]], [[64, 81], [84, 112], [0, 0]]]


# The second has a size that the data decides, so the branch that is not taken is not imported.
@pytest.mark.parametrize("rows", ["Identity(p)", "Compress<axis = 0>(p, wanted)"])
def test_weights_within_branches_train_and_are_saved_in_place(parse, tmp_path, rows):
    proto = parse(f"""(bool c, float[1, 2] x) => (float[1, 2] y) <float[2] mean = {{0, 0}},
        float[2] variance = {{1, 1}}, float[2] scale = {{1, 1}}, float[2] shift = {{0, 0}}> {{
        y = If(c) <
            then_branch = t () => (float[1, 2] a) <float[2] w = {{1, 2}}> {{ a = Mul(x, w) }},
            else_branch = e () => (float[1, 2] b) <float[2] w = {{3, 4}}, int64[1] s = {{1}}> {{
                p = Mul(x, w) most = ReduceMax(x) first = Reshape(most, s)
                wanted = Cast<to = 9>(first) q = {rows}
                b = BatchNormalization<epsilon = 0.0>(q, scale, shift, mean, variance)
            }}
        >
    }}""")
    trainer = popart.Trainer(proto, lambda outputs, _: outputs["y"].sum(), "sgd", 0.25)
    x = np.ones((1, 2), np.float32)
    for condition in (True, False):
        trainer.step({"c": condition, "x": x})
    assert set(trainer.selection().frozen) == {"mean", "variance"}
    trainer.save(tmp_path / "saved.onnx")
    onnx.checker.check_model(tmp_path / "saved.onnx")
    saved = onnxruntime.InferenceSession(tmp_path / "saved.onnx")
    assert saved.run(None, {"c": np.array(True), "x": x})[0].tolist() == [[0.75, 1.75]]
    expected = [[2.75 * 0.25 - 0.25, 3.75 * 0 - 0.25]]
    assert saved.run(None, {"c": np.array(False), "x": x})[0].tolist() == expected


def test_statistics_are_updated_only_in_the_branch_that_is_taken(parse):
    session = Session(
        parse("""(bool c, float[2, 1] x) => (float[2, 1] y)
        <float[1] s = {1}, float[1] b = {0}, float[1] mean = {0}, float[1] variance = {1}> {
        y = If(c) <
            then_branch = t () => (float[2, 1] a) {
                a, m, v = BatchNormalization<training_mode = 1, momentum = 0.5>(
                    x, s, b, mean, variance)
            },
            else_branch = e () => (float[2, 1] n) { n = Neg(x) }
        >
    }""")
    )
    for condition in (False, True, False):
        session.run(Plan({"y": Anchor()}), {"c": condition, "x": [[1], [5]]})
    assert session.read("mean").tolist() == [1.5]
