"""Ways in which tools that run or train ONNX files are known to go wrong, by kind."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import torch
from onnx import helper, numpy_helper

import popart
from popart.plugin import Anchor, Plan, Session
from popart_tools.inspection import inspect_model

f32 = np.float32
close = np.testing.assert_allclose


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, f32)


def model_of(body, inputs, weights=None, opset=17, functions=""):
    """`inputs` are examples, whose sizes the model leaves symbolic. The output is "y"."""
    imports = f'opset_import: ["" : {opset}, "local" : 1, "ai.onnx.preview.training" : 1]'
    functions = functions and f'<domain: "local", {imports}> {functions}'
    model = onnx.parser.parse_model(
        f"<ir_version: 10, {imports}> g () => (y) {{ {body} }} {functions}"
    )
    for name, x in inputs.items():
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        sizes = [f"{name}{axis}" for axis in range(x.ndim)]
        model.graph.input.append(helper.make_tensor_value_info(name, element, sizes))
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in (weights or {}).items()
    )
    return model


def run(body, weights=None, opset=17, **inputs):
    return popart.Model(model_of(body, inputs, weights, opset)).run(inputs)["y"]


def gradients(body, wrt, weights=None, **inputs):
    return popart.Model(model_of(body, inputs, weights)).gradients(inputs, "y", wrt)


def squared(outputs, batch):
    return (outputs["y"] ** 2).sum()


def sgd(model, **settings):
    return popart.Trainer(model, squared, "sgd", 0.01, **settings)


def check_step(body, weights, x, peer, **options):
    """One step moves every weight as PyTorch's gradient of `peer` says."""
    trainer = sgd(model_of(body, {"x": x}, weights, **options))
    assert trainer.selection({"x": x}).trained.keys() == weights.keys()
    tensors = {name: torch.tensor(data, requires_grad=True) for name, data in weights.items()}
    loss = peer(torch.tensor(x), **tensors).square().sum()
    loss.backward()
    close(trainer.step({"x": x}), loss.item(), rtol=1e-5)
    for name, data in trainer.weights.items():
        close(data, weights[name] - 0.01 * tensors[name].grad.numpy(), rtol=1e-4, atol=1e-6)


def refused(message):
    return pytest.raises(popart.popart_exception, match=message)


# Gradients


@pytest.mark.parametrize(
    ("node", "indices"),
    [
        ("Gather", [1, 1, 3]),
        ("Gather", [[1, -3, -1]]),
        ("GatherElements", [[1, 1], [1, 3], [3, -3]]),
        ("GatherND", [[1], [1], [3]]),
    ],
)
def test_repeated_indices_add_up(node, indices):
    found = gradients(f"y = {node}(w, i)", "w", {"w": normal(4, 2)}, i=np.array(indices))
    assert found["w"].tolist() == [[0, 0], [2, 2], [0, 0], [1, 1]]


@pytest.mark.parametrize(
    ("branch", "slope"),
    [("r = Sqrt(x) b = Mul(x, r)", 3), ("b = Log(x)", 0.25), ("b = Reciprocal(x)", -1 / 16)],
)
def test_the_branch_that_where_did_not_take_cannot_poison(branch, slope):
    body = f"{branch} c = Equal(x, zero) y = Where(c, zero, b)"
    assert gradients(body, "x", {"zero": f32(0)}, x=f32([0, 4]))["x"].tolist() == [0, slope]


@pytest.mark.parametrize(
    ("node", "expected"),
    [("ReduceMin", [[0, 1, 0], [1, 0, 0]]), ("ReduceMax", [[1, 0, 0], [0, 1, 0]])],
)
def test_extremes_have_gradients(node, expected):
    x = f32([[3, 1, 2], [0, 5, 4]])
    assert gradients(f"y = {node}<axes = [1]>(x)", "x", x=x)["x"].tolist() == expected


def test_a_transposed_convolution_has_gradients():
    body, ones = "y = ConvTranspose<strides = [2, 2]>(x, w)", np.ones((1, 1, 2, 2), f32)
    np.testing.assert_array_equal(
        run(body, x=ones, w=ones), np.ones((1, 1, 4, 4), f32), strict=True
    )
    for found in gradients(body, ["x", "w"], {"w": ones}, x=ones).values():
        np.testing.assert_array_equal(found, 4 * ones, strict=True)


def test_symbolic_sizes_have_gradients():
    x = np.ones((2, 5, 4), f32)
    model = popart.Model(model_of("y = MatMul(x, w)", {"x": x}, {"w": normal(4, 3)}))
    for batch, total in [(x, 10), (x[:1, :3], 3)]:
        assert model.gradients({"x": batch}, "y", "w")["w"].tolist() == [[total] * 3] * 4


def test_the_gradient_op_runs_for_inference():
    body = 'c = Mul(a, b) y, z = ai.onnx.preview.training.Gradient<xs = ["a", "b"], y = "c">(a, b)'
    inputs = {"a": f32(3), "b": f32(5)}
    assert popart.Model(model_of(body, inputs)).run(inputs, ["y", "z"]) == {"y": 5, "z": 3}


# What trains


@pytest.mark.parametrize("activation", ["Elu", "Selu", "Softplus"])
def test_the_weight_of_a_plain_product_trains(activation):
    function = getattr(torch.nn.functional, activation.lower())
    body = f"p = MatMul(x, w) y = {activation}(p)"
    check_step(body, {"w": normal(3, 2)}, normal(5, 3), lambda x, w: function(x @ w))


def test_every_weight_of_two_layers_trains():
    check_step(
        "p = Gemm<transB = 1>(x, w, b) r = Relu(p) y = Gemm<transB = 1>(r, v, c)",
        {"w": normal(4, 3), "b": normal(4), "v": normal(2, 4), "c": normal(2)},
        normal(5, 3),
        lambda x, w, b, v, c: (x @ w.T + b).relu() @ v.T + c,
    )


@pytest.mark.parametrize("outputs", ["n", 'n, "", spread', "n, mean"])
def test_an_op_trains_without_its_optional_outputs(outputs):
    check_step(
        f"p = Mul(x, k) {outputs} = LayerNormalization(p, s, b) y = Gemm(n, w)",
        {"k": normal(5, 4), "s": normal(4), "b": -normal(4), "w": normal(4, 2)},
        normal(5, 4) + 1,
        lambda x, k, s, b, w: torch.nn.functional.layer_norm(x * k, [4], s, b) @ w,
    )


def test_a_local_function_trains():
    check_step(
        "y = local.Dense(x, w, b)",
        {"w": normal(3, 2), "b": normal(2)},
        normal(5, 3),
        lambda x, w, b: x @ w + b,
        functions="Dense (a, m, c) => (d) { d = Gemm(a, m, c) }",
    )


def test_a_tied_embedding_is_one_weight():
    body, weights = "h = Gather(e, x) t = Transpose(e) y = MatMul(h, t)", {"e": normal(5, 3)}
    check_step(body, weights, np.array([1, 4, 1]), lambda x, e: e[x] @ e.T)
    found = popart.Model(model_of(body, {"x": np.array([1])}, weights)).inspect()
    assert (found.shared, found.equal) == ({"e": 2}, [])


def test_a_folded_copy_is_another_weight_and_is_pointed_out():
    body, e = "h = Gather(e, x) y = MatMul(h, t)", normal(5, 3)
    check_step(body, {"e": e, "t": e.T}, np.array([1, 4, 1]), lambda x, e, t: e[x] @ t)
    weights = {"e": e, "t": e.T, "shuffled": e[::-1]}
    found = popart.Model(model_of(body, {"x": np.array([1])}, weights)).inspect()
    assert (found.shared, found.equal) == ({}, [["e", "t"]])
    assert "hold equal values\n  'e', 't'" in str(found)


def test_a_bias_shared_through_identity_is_one_weight():
    body, x = "p = Conv(x, w, b) c = Identity(b) y = Conv(p, v, c)", normal(1, 2, 6)
    weights = {"w": normal(2, 2, 3), "v": normal(2, 2, 1), "b": normal(2)}
    check_step(body, weights, x, lambda x, w, v, b: torch.conv1d(torch.conv1d(x, w, b), v, b))
    assert inspect_model(model_of(body, {"x": x}, weights)).shared == {"b": 2}


def test_a_model_that_cannot_run_can_be_inspected():
    model = model_of(
        "a = Frob(x, w) b = local.Frob(a) y = Neg(b)", {"x": normal(2)}, {"w": normal(3)}
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "\x1b[2J"
    found = inspect_model(model)
    assert found.unsupported == {"Frob": 1, "local:Frob": 1}
    assert (found.ops["Neg"], found.parameters, found.bytes) == (1, 3, 12)
    assert (found.inputs, found.outputs) == ({"x": r"float32[\x1b[2J]"}, {"y": "unknown"})


def test_asking_for_every_initializer_skips_the_exporters_constants():
    weights = {"w": normal(3, 2), "unused": normal(2), "shape": np.array([-1])}
    x = normal(5, 3)
    model = model_of("p = MatMul(x, w) y = Reshape(p, shape)", {"x": x}, weights)
    assert list(sgd(model, train="*").selection({"x": x}).trained) == ["w"]
    for name in ("unused", "shape"):
        with refused(f"'{name}'"):
            sgd(model, train=["w", name]).step({"x": x})


@pytest.mark.parametrize("optimizer", ["adam", "adamw"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, optimizer):
    batch = {"x": normal(5, 3)}
    model = model_of("y = MatMul(x, w)", batch, {"w": normal(3, 2)})
    whole, resumed = (popart.Trainer(model, squared, optimizer, 0.1) for _ in range(2))
    for step in range(6):
        if step == 3:
            whole.save_checkpoint(tmp_path / "state")
        whole.step(batch)
    resumed.load_checkpoint(tmp_path / "state")
    for _ in range(3):
        resumed.step(batch)
    np.testing.assert_array_equal(resumed.weights["w"], whole.weights["w"])


# Batch normalisation

FRESH = {"scale": f32([1]), "bias": f32([0]), "mean": f32([0]), "variance": f32([1])}
PAIR = {"x": f32([[1], [5]])}


def normalising(momentum, inputs="x, scale, bias, mean, variance"):
    return f"y, m, v = BatchNormalization<training_mode = 1, momentum = {momentum}>({inputs})"


def test_running_statistics_are_kept_and_saved(tmp_path):
    trainer = sgd(model_of(normalising(0.9), PAIR, FRESH))
    for expected in ([0.3, 1.3], [0.57, 1.57]):
        trainer.step(PAIR)
        trainer.save(tmp_path / "saved.onnx")
        stored = onnx.load(tmp_path / "saved.onnx").graph.initializer
        for weights in (trainer.weights, {x.name: numpy_helper.to_array(x) for x in stored}):
            close([*weights["mean"], *weights["variance"]], expected, rtol=1e-6)


@pytest.mark.parametrize("momentum", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("statistics", ["mean, variance", "bias, scale"])
def test_statistics_never_overwrite_scale_and_bias(momentum, statistics):
    model = model_of(normalising(momentum, f"x, scale, bias, {statistics}"), PAIR, FRESH)
    trainer = popart.Trainer(model, "mse", "sgd", 0.0)
    for _ in range(2):
        assert trainer.step(PAIR | {"labels": f32([[-1], [1]])}) < 1e-10
    assert (trainer.weights["scale"], trainer.weights["bias"]) == (1, 0)


def test_inference_statistics_do_not_train_even_if_everything_is_asked_for():
    body = "p = Conv(x, w) y = BatchNormalization(p, scale, bias, mean, variance)"
    batch, weights = {"x": normal(2, 1, 5)}, FRESH | {"w": normal(1, 1, 2)}
    trainer = sgd(model_of(body, batch, weights), train="*")
    trainer.step(batch)
    moved = {name for name, data in trainer.weights.items() if (data != weights[name]).any()}
    assert moved == {"w", "scale", "bias"}


def test_a_saved_model_treats_each_row_alone(tmp_path):
    body = "p = Conv(x, w)" + normalising(0.5, "p, scale, bias, mean, variance")
    x = normal(4, 1, 5)
    trainer = sgd(model_of(body, {"x": x}, FRESH | {"w": normal(1, 1, 2)}))
    for _ in range(3):
        trainer.step({"x": x})
    trainer.save(tmp_path / "saved.onnx")
    saved, now = onnxruntime.InferenceSession(tmp_path / "saved.onnx"), trainer.weights
    p = torch.conv1d(torch.tensor(x), torch.tensor(now["w"])).numpy()
    expected = now["scale"] * (p - now["mean"]) / np.sqrt(now["variance"] + 1e-5) + now["bias"]
    assert now["mean"] != 0
    for rows in (1, 4):
        close(saved.run(None, {"x": x[:rows]})[0], expected[:rows], rtol=1e-5, atol=1e-6)


def test_stored_statistics_are_used_between_transposes():
    body = """a = Transpose<perm = [0, 3, 1, 2]>(x) b = BatchNormalization(a, s, t, m, v)
        y = Transpose<perm = [0, 2, 3, 1]>(b)"""
    x, (s, t, m, v) = normal(1, 3, 3, 3), abs(normal(4, 3))
    found = run(body, {"s": s, "t": t, "m": m, "v": v}, x=x)
    close(found, s * (x - m) / np.sqrt(v + 1e-5) + t, rtol=1e-5, atol=1e-6)


# Single ops and rewrites

FOUR, NINE = f32([[[1, 2, 3, 4]]]), np.arange(1, 10, dtype=f32).reshape(1, 1, 9)
PAST_THE_END = "<kernel_shape = [1], strides = [2], ceil_mode = 1>(x)"
TENS, BACKWARD = {"x": f32([10, 20, 30])}, np.array([-1, -3])
SLICE = {"x": np.arange(10), "a": np.array([8]), "b": np.array([1]), "c": np.array([0])}
SAME = {"x": FOUR, "w": np.ones((1, 1, 2), f32)}
CASES = {
    "a last window's divisor": (
        "y = AveragePool<kernel_shape = [7], strides = [3], pads = [3, 3], ceil_mode = 1, "
        "count_include_pad = 1>(x)",
        {"x": NINE},
        f32([[[10 / 7, 4, 39 / 7, 4]]]),
    ),
    "a maximum past the end": ("y = MaxPool" + PAST_THE_END, {"x": FOUR}, f32([[[1, 3]]])),
    "a mean past the end": ("y = AveragePool" + PAST_THE_END, {"x": FOUR}, f32([[[1, 3]]])),
    "integer division": (
        "y = Div(a, b)",
        {"a": np.array([9, -9, 5, -5]), "b": np.array([4, 4, -2, -2])},
        np.array([2, -2, -2, 2]),
    ),
    "large integers": (
        "y = Div(a, b)",
        {"a": np.array([2**62 + 3]), "b": np.array([-2])},
        np.array([-(2**61) - 1]),
    ),
    "negative indices": ("y = Gather(x, i)", TENS | {"i": BACKWARD}, f32([30, 10])),
    "negative elements": ("y = GatherElements(x, i)", TENS | {"i": BACKWARD}, f32([30, 10])),
    "a backward slice": (
        "y = Slice(x, a, b, c, d)",
        SLICE | {"d": np.array([-3])},
        np.array([8, 5, 2]),
    ),
    "a pair of casts": (
        "i = Cast<to = 6>(x) y = Cast<to = 1>(i)",
        {"x": f32([1.7, -2.7])},
        f32([1, -2]),
    ),
    "a pair of casts through half": (
        "i = Cast<to = 10>(x) y = Cast<to = 1>(i)",
        {"x": f32([2049])},
        f32([2048]),
    ),
    "nothing left to do": (
        "d = Dropout(x) one = Constant<value_float = 1.0>() r = Div(one, one) y = Mul(d, r)",
        TENS,
        TENS["x"],
    ),
    "an empty sum": ("y = ReduceSum(x)", {"x": f32([])}, f32([0])),
    "an empty product": ("y = ReduceProd(x)", {"x": f32([])}, f32([1])),
    "no axes": (
        "y = ReduceSum<noop_with_empty_axes = 1>(x)",
        {"x": normal(3, 2, 2)},
        normal(3, 2, 2),
    ),
    "no maximum": ('y = Clip(x, a, "")', {"x": f32([-2, 0.5, 9]), "a": f32(0)}, f32([0, 0.5, 9])),
    "no minimum": ('y = Clip(x, "", b)', {"x": f32([-2, 0.5, 9]), "b": f32(0)}, f32([-2, 0, 0])),
    "padding after": ('y = Conv<auto_pad = "SAME_UPPER">(x, w)', SAME, f32([[[3, 5, 7, 4]]])),
    "padding before": ('y = Conv<auto_pad = "SAME_LOWER">(x, w)', SAME, f32([[[1, 3, 5, 7]]])),
}


@pytest.mark.parametrize("fed", [True, False], ids=["fed", "stored"])
@pytest.mark.parametrize("name", CASES)
def test_one_op(name, fed):
    body, inputs, expected = CASES[name]
    found = run(body, **inputs) if fed else run(body, inputs)
    if expected.dtype == f32:
        close(found, expected, rtol=1e-6, strict=True)
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(("opset", "share"), [(11, 1 / 12), (13, 1 / 4)])
def test_an_op_keeps_the_meaning_of_its_opset(opset, share):
    x = np.zeros((2, 3, 4), f32)
    close(run("y = Softmax(x)", opset=opset, x=x), x + share, rtol=1e-6)
    close(run("y = LogSoftmax(x)", opset=opset, x=x), x + np.log(share), rtol=1e-6)


# The user's arrays

LAYOUTS = {
    "transposed": lambda x: x.T.copy().T,
    "backward": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "spaced": lambda x: x.repeat(2, 1)[:, ::2],
    "swapped bytes": lambda x: x.astype(">f4"),
    "float64": lambda x: x.astype(np.float64),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_same_result(layout):
    x, w = normal(3, 13), normal(13, 2)
    session = Session(model_of("y = MatMul(x, w)", {"x": x}, {"w": 0 * w}))
    plan, results = Plan({"y": Anchor()}), []
    for arrange in (LAYOUTS[layout], np.copy):
        session.write({"w": arrange(w)})
        results.append(session.run(plan, {"x": arrange(x)})["y"])
    np.testing.assert_array_equal(*results, strict=True)
    close(results[0], x @ w, rtol=1e-5)


def test_results_share_memory_with_nothing():
    model = popart.Model(model_of("z = Identity(y)", {"y": f32([0])}))
    buffer, kept = f32([0]), []
    for buffer[0] in range(3):
        kept.append(model.run({"y": buffer}, ["y", "z"]))
        kept[-1]["z"] += 10
    assert [(each["y"], each["z"]) for each in kept] == [(0, 10), (1, 11), (2, 12)]


def test_wide_integers_are_cast_only_if_they_fit():
    model = popart.Model(model_of("y = Neg(ids)", {"ids": np.int32([0])}))
    found = model.run({"ids": np.array([7, 2**31 - 1])})["y"]
    np.testing.assert_array_equal(found, np.int32([-7, 1 - 2**31]), strict=True)
    with refused("'ids' needs int32, got int64"):
        model.run({"ids": np.array([7, 2**31])})


# The file


def test_names_are_kept_as_they_are():
    names = ["a/b:0", "a_b_0", "a b\n0", "ä/b:0"]
    model = model_of("a = Add(x, x) b = Mul(a, x) c = Add(a, b) y = Mul(b, c)", {"x": f32([0])})
    renamed = dict(zip("abcy", names, strict=True))
    for node in model.graph.node:
        for listed in (node.input, node.output):
            listed[:] = [renamed.get(name, name) for name in listed]
    found = popart.Model(model).run({"x": [3]}, names)
    assert found == dict(zip(names, [6, 18, 24, 432], strict=True))


def test_unsorted_nodes_run_and_a_cycle_is_named():
    x, w = normal(2, 2), normal(2, 1)
    close(run("y = Add(p, x) p = MatMul(x, w)", x=x, w=w), x @ w + x, rtol=1e-5)
    with refused("cycle among: Add node.*MatMul node"):
        run("y = Add(p, x) p = MatMul(y, w)", x=x, w=w)


@pytest.fixture
def external(tmp_path):
    """A model whose weights are in files of their own, and a check that a source matches it."""
    x, weights = normal(2, 3), {"w": normal(3, 2), "b": normal(2)}
    path = tmp_path / "folder" / "model.onnx"
    path.parent.mkdir()
    onnx.save(
        model_of("y = Gemm(x, w, b)", {"x": x}, weights),
        path,
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        size_threshold=0,
    )
    expected = run("y = Gemm(x, w, b)", weights, x=x)
    return path, lambda source: close(popart.Model(source).run({"x": x})["y"], expected)


def test_external_data_is_read_from_the_models_folder(external, monkeypatch):
    path, check = external
    monkeypatch.chdir(path.parent)
    check("model.onnx")
    monkeypatch.chdir(path.parent.parent)
    check("folder/model.onnx")


def test_external_data_is_found_beside_a_link(external, tmp_path):
    path, check = external
    (tmp_path / "blobs").mkdir()
    for number, file in enumerate(list(path.parent.iterdir())):
        file.symlink_to(file.rename(tmp_path / "blobs" / str(number)))
    check(path)


def test_bytes_with_external_data_ask_for_the_path(external):
    path, check = external
    with refused("initializer 'w'.*file 'w'; pass the model's path"):
        check(path.read_bytes())
