"""Reading and writing ONNX files."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import popart
from popart.onnx_io import exporter
from popart.plugin import Anchor, Plan, Session, registry

X = np.float32([[1, 2], [5, -2]])
WEIGHT = "float[2, 2] w = {1, 2, 3, 4}"
PRODUCT = X @ np.float32([[1, 2], [3, 4]])


def model_of(body, initializers=WEIGHT, opset=17, outputs="float[N, 2] y"):
    return onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : {opset}]>'
        f"g (float[N, 2] x) => ({outputs}) <{initializers}> {{ {body} }}"
    )


def run(source, device="reference"):
    session = source if isinstance(source, Session) else Session(source, device)
    return session.run(Plan({"y": Anchor()}), {"x": X})["y"]


def refused(message):
    return pytest.raises(popart.popart_exception, match=message)


@pytest.mark.parametrize("device", ["reference", "cpu"])
def test_nodes_may_come_in_any_order(device):
    model = model_of("y = Add(b, a) b = Neg(x) a = MatMul(x, w)")
    before = model.SerializeToString()
    np.testing.assert_array_equal(run(model, device), PRODUCT - X)
    assert model.SerializeToString() == before


def test_names_that_would_collide_if_cleaned_stay_apart():
    model = model_of('"a/b:0" = Neg(x) a_b_0 = Abs(x) y = Sub("a/b:0", a_b_0)')
    np.testing.assert_array_equal(run(model), -X - abs(X))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y) y = Neg(a)", "cycle among: Add node.*Neg node"),
        ("y = Add(x, absent)", "'absent', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("a = Frob(x) y = Twiddle(a)", "'Frob'.*'Twiddle'"),
        ("y = Softmax<axes = 1>(x)", "did you mean 'axis'"),
        ("y = Add(x)", "needs its input 'b'"),
        ("y, z = Neg(x)", "but 2 are asked for"),
        ("Gradient___a = Neg(x) y = Neg(Gradient___a)", "reserved"),
    ],
)
def test_a_bad_graph_is_refused(body, message):
    with refused(message):
        run(model_of(body))


@pytest.mark.parametrize(
    "content", [b"", b"x,y\n1,2\n", model_of("y = Neg(x)").SerializeToString()[:-9]]
)
def test_a_file_that_is_not_onnx_is_named(tmp_path, content):
    (tmp_path / "bad.onnx").write_bytes(content)
    with refused(r"bad\.onnx.*not an ONNX model"):
        run(tmp_path / "bad.onnx")


def write_external(path, location, **entries):
    """Write a model whose weight is at `location`, and return the bytes that belong there."""
    model = model_of("y = MatMul(x, w)")
    weight = model.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return np.float32([1, 2, 3, 4]).tobytes()


def test_external_data_is_found_beside_the_model(tmp_path, monkeypatch):
    path = tmp_path / "folder" / "model.onnx"
    data = write_external(path, "w.bin", offset=4, length=16)
    path.with_name("w.bin").write_bytes(b"head" + data + b"tail")
    np.testing.assert_array_equal(run(path), PRODUCT)
    monkeypatch.chdir(path.parent)
    np.testing.assert_array_equal(run("model.onnx"), PRODUCT)
    with refused(r"'w'.*'w\.bin'.*path"):
        run(path.read_bytes())


def test_a_cache_of_links_to_blobs_loads(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    data = write_external(blobs / "a1", "w.bin")
    (blobs / "b2").write_bytes(data)
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to("../blobs/a1")
    (snapshot / "w.bin").symlink_to("../blobs/b2")
    np.testing.assert_array_equal(run(snapshot / "model.onnx"), PRODUCT)


@pytest.mark.parametrize(
    ("location", "entries", "message"),
    [
        ("../outside.bin", {}, "relative location"),
        ("{folder}/outside.bin", {}, "relative location"),
        ("link.bin", {}, "leads out of"),
        ("absent.bin", {}, "not a file"),
        (".", {}, "not a file"),
        ("short.bin", {"length": 16}, "needs 16 bytes"),
        ("short.bin", {"offset": -4}, "bytes at -4"),
    ],
)
def test_external_data_elsewhere_is_refused(tmp_path, location, entries, message):
    path = tmp_path / "folder" / "model.onnx"
    data = write_external(path, location.format(folder=tmp_path), **entries)
    (tmp_path / "outside.bin").write_bytes(data)
    path.with_name("link.bin").symlink_to(tmp_path / "outside.bin")
    path.with_name("short.bin").write_bytes(data[:8])
    with refused(f"initializer 'w'.*{message}"):
        run(path)


def in_onnx_runtime(path):
    onnx.checker.check_model(path, full_check=True)
    return onnxruntime.InferenceSession(path).run(None, {"x": X})


def test_saving_changes_only_the_weights(tmp_path):
    model = model_of("y = MatMul(x, w)")
    helper.set_model_props(model, {"author": "someone"})
    session = Session(model, "reference")
    session.write({"w": 2 * np.eye(2)})
    session.save(tmp_path / "saved.onnx")
    np.testing.assert_array_equal(in_onnx_runtime(tmp_path / "saved.onnx")[0], 2 * X)
    saved = onnx.load(tmp_path / "saved.onnx")
    for each in (model, saved):
        each.graph.ClearField("initializer")
    assert saved == model


def test_a_model_too_large_for_one_file_gets_a_side_file(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_INLINE_BYTE_LIMIT", 0)
    monkeypatch.setattr(exporter, "_SMALLEST_EXTERNAL_TENSOR", 0)
    Session(model_of("y = MatMul(x, w)"), "reference").save(tmp_path / "saved.onnx")
    assert len(list(tmp_path.iterdir())) == 2
    np.testing.assert_array_equal(in_onnx_runtime(tmp_path / "saved.onnx")[0], PRODUCT)
    np.testing.assert_array_equal(run(tmp_path / "saved.onnx"), PRODUCT)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "saved.onnx"
    path.write_bytes(b"old")
    monkeypatch.setattr("os.fsync", full_disk)
    with refused("No space left"):
        Session(model_of("y = MatMul(x, w)"), "reference").save(path)
    assert {each: each.read_bytes() for each in tmp_path.iterdir()} == {path: b"old"}


PARAMETERS = "float[2] one = {1, 1}, float[2] zero = {0, 0}"
STATISTICS = PARAMETERS + ", float[2] mean = {0, 0}, float[2] variance = {1, 1}"
NORMALISE = "BatchNormalization<training_mode = 1, momentum = 0.5>"


def standardised(mean, variance):
    return (X - mean) / np.sqrt(variance + 1e-5)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(
    "body",
    [
        f"y, m, v = {NORMALISE}(x, one, zero, zero, one)",
        f"a = Identity(zero) b = Identity(one) y, m, v = {NORMALISE}(x, one, zero, a, b)",
        f"a = Identity(zero) b = Identity(one) y, m, v = {NORMALISE}(x, b, a, zero, one)",
    ],
)
def test_statistics_do_not_overwrite_the_weights_that_they_were_merged_with(tmp_path, device, body):
    session = Session(model_of(body, PARAMETERS), device)
    for _ in range(2):
        np.testing.assert_allclose(run(session), standardised(X.mean(0), X.var(0)), rtol=1e-6)
    session.save(tmp_path / "saved.onnx")
    expected = standardised(0.75 * X.mean(0), 0.25 + 0.75 * X.var(0))
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "saved.onnx")[0], expected, rtol=1e-5)


def test_a_layer_applied_twice_updates_its_statistics_twice():
    layer = f"{NORMALISE}({{}}, one, zero, mean, variance)"
    body = f"a, m, v = {layer.format('x')} y, n, u = {layer.format('a')}"
    session = Session(model_of(body, STATISTICS), "reference")
    run(session)
    np.testing.assert_allclose(session.read("mean"), X.mean(0) / 4, atol=1e-6)


def test_a_saved_model_is_out_of_training_mode(tmp_path):
    body = f"a, m, v = {NORMALISE}(x, one, zero, mean, variance) y = Dropout(a, ratio, training)"
    initializers = STATISTICS + ", float ratio = {0.5}, bool training = {1}"
    session = Session(
        model_of(body, initializers, outputs="float[N, 2] y, float[2] m"), "reference"
    )
    run(session)
    session.save(tmp_path / "saved.onnx")
    y, mean = in_onnx_runtime(tmp_path / "saved.onnx")
    np.testing.assert_allclose(mean, X.mean(0) / 2)
    np.testing.assert_allclose(y, standardised(mean, 0.5 + X.var(0) / 2), rtol=1e-5)
    session.save(tmp_path / "training.onnx", inference_mode=False)
    assert onnx.load(tmp_path / "training.onnx").graph.node == session.model.proto.graph.node


def test_a_model_that_reads_the_batch_statistics_cannot_leave_training_mode(tmp_path):
    body = (
        "a, m, v, seen, spread = BatchNormalization(x, one, zero, mean, variance) y = Add(a, seen)"
    )
    with refused("reads 'seen', which only training computes"):
        Session(model_of(body, STATISTICS, opset=9), "reference").save(tmp_path / "saved.onnx")


def with_functions(body, functions, initializers=WEIGHT):
    imports = 'opset_import: ["" : 17, "local" : 1]'
    definitions = "".join(f'<domain: "local", {imports}> {each}' for each in functions)
    return onnx.parser.parse_model(
        f"<ir_version: 9, {imports}> g (float[N, 2] x) => (float[N, 2] y) <{initializers}>"
        f"{{ {body} }} {definitions}"
    )


LAYERS = [
    """Layer <gain, slope: float = 0.25> (a, w, bias) => (b) {
        p = Gemm<alpha: float = @gain>(a, w, bias) b = LeakyRelu<alpha: float = @slope>(p)
    }""",
    """Twice <factor> (a, w) => (b) {
        p = local.Layer<gain: float = @factor>(a, w) b = local.Layer<slope = 0.5>(p, w)
    }""",
]


def test_functions_nest_and_are_saved_as_they_came(tmp_path):
    model = with_functions("p = local.Twice<factor = -2.0>(x, w) y = local.Twice(p, w)", LAYERS)
    session = Session(model, "reference")
    session.save(tmp_path / "saved.onnx")
    np.testing.assert_allclose(run(session), in_onnx_runtime(tmp_path / "saved.onnx")[0])
    saved = onnx.load(tmp_path / "saved.onnx")
    assert (saved.functions, saved.graph.node) == (model.functions, model.graph.node)


def test_a_function_leaves_training_mode_too(tmp_path):
    function = f"Norm (a, s, t, m, v) => (b) {{ b, m1, v1 = {NORMALISE}(a, s, t, m, v) }}"
    model = with_functions("y = local.Norm(x, one, zero, mean, variance)", [function], STATISTICS)
    session = Session(model, "reference")
    run(session)
    session.save(tmp_path / "saved.onnx")
    expected = standardised(X.mean(0) / 2, 0.5 + X.var(0) / 2)
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "saved.onnx")[0], expected, rtol=1e-5)


DOUBLING = ["F0 (a) => (b) { b = Neg(a) }"] + [
    f"F{n + 1} (a) => (b) {{ c = local.F{n}(a) b = local.F{n}(c) }}" for n in range(30)
]
BRANCHES = """F (a) => (b) { c = IsNaN(a) b = If(c) <
    then_branch = t () => (d) { d = Frob(a) }, else_branch = e () => (d) { d = local.Absent(a) }
> }"""


@pytest.mark.parametrize(
    ("body", "functions", "message"),
    [
        ("y = local.F(x)", ["F (a) => (b) { b = local.F(a) }"], "call itself"),
        ("y = local.F30(x)", DOUBLING, "may expand to 200000 nodes"),
        ("y = local.F0(x, x)", DOUBLING, r"has 1 input\(s\)"),
        ("y = local.F(x)", ["F (a) => (b) { b = Add(a, x) }"], "'x', which nothing defines"),
        ("y = local.F(x)", [BRANCHES], "'Frob'.*'Absent'"),
        ("y = local.F(x)", ["F (a) => (b) { b = Softmax<axis = 5>(a) }"], "F node.*Softmax node"),
    ],
)
def test_a_bad_function_is_refused(body, functions, message):
    with refused(message):
        run(with_functions(body, functions))


@pytest.mark.parametrize("node", ["Softsign(x)", "LeakyRelu(x)", "LayerNormalization(x, one)"])
def test_an_op_that_no_plugin_defines_falls_back_on_its_function(node, monkeypatch):
    model = model_of(f"y = {node}", PARAMETERS, opset=18)
    expected, find = popart.Model(model, "reference").gradients({"x": X})["x"], registry.find_op
    monkeypatch.setattr(
        registry, "find_op", lambda *key: None if node.startswith(f"{key[1]}(") else find(*key)
    )
    peer = onnxruntime.InferenceSession(model.SerializeToString())
    np.testing.assert_allclose(run(model), peer.run(None, {"x": X})[0], rtol=1e-5)
    found = popart.Model(model, "reference").gradients({"x": X})["x"]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
@pytest.mark.parametrize("as_constant", [False, True])
def test_a_sparse_tensor(indices, as_constant):
    values = numpy_helper.from_array(np.float32([2, 3]), "w")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])
    model = model_of("y = MatMul(x, w)", "")
    if as_constant:
        model.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    np.testing.assert_array_equal(run(model), X @ [[0, 2], [3, 0]])


def test_an_initializer_that_is_an_input_may_be_fed():
    model = model_of("p = MatMul(x, w) y = Reshape(p, shape)", WEIGHT + ", int64[2] shape = {2, 2}")
    model.graph.input.extend(
        helper.make_tensor_value_info(x.name, x.data_type, x.dims) for x in model.graph.initializer
    )
    runner = popart.Model(model)
    assert list(runner.inputs) == ["x"]
    fed = runner.run({"x": X, "w": np.eye(2), "shape": [4, 1]})["y"]
    np.testing.assert_array_equal(fed, X.reshape(4, 1))
    np.testing.assert_array_equal(runner.run({"x": X})["y"], PRODUCT)


def test_the_weights_of_a_subgraph_go_to_the_side_file_and_come_back(tmp_path, monkeypatch):
    monkeypatch.setattr(exporter, "_INLINE_BYTE_LIMIT", 0)
    monkeypatch.setattr(exporter, "_SMALLEST_EXTERNAL_TENSOR", 8)
    body = f"""y = If(c) <then_branch = t () => (float[N, 2] a) <{WEIGHT}> {{ a = MatMul(x, w) }},
        else_branch = e () => (float[N, 2] b) {{ b = Neg(x) }}>"""
    trainer = popart.Trainer(model_of(body, "bool c = {1}"), "mse")
    trainer.step({"x": X, "labels": X})
    trainer.save(tmp_path / "saved.onnx")
    expected = X @ trainer.weights["w"]
    assert (expected != PRODUCT).all()
    np.testing.assert_allclose(in_onnx_runtime(tmp_path / "saved.onnx")[0], expected, rtol=1e-6)
    np.testing.assert_allclose(run(tmp_path / "saved.onnx"), expected, rtol=1e-6)
