"""Compile-time arguments that only a run knows, and ops whose sizes depend on the data."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import popart
from popart.plugin import Anchor, Plan, Session

quick = settings(max_examples=12, deadline=None, derandomize=True, database=None)
X = np.array([[0.5, -1.0, 2.0], [3.0, 0.25, -2.0]])
POSITIVE = """(double[N] x) => (double[M] y) <double zero = {0}> {
    square = Mul(x, x) keep = Greater(x, zero) y = Compress(square, keep)
}"""


def test_an_input_that_decides_a_shape_needs_no_probe(case):
    model = case("(double[2, 3] x, int64[2] shape) => (double[A, B] y) { y = Reshape(x, shape) }")
    shape = np.array([3, 2])
    for shape[:] in ([3, 2], [6, 1], [3, 2]):
        model.check(x=X, shape=shape)
    assert len(model.compiled) == 2


def test_values_at_one_depth_share_a_probe(case):
    model = case("""(double[2, 3] x, int64[1] a) => (double[A, B] y, double[A, B] z) {
        b = Neg(a) c = Add(a, a) y = ReduceSum(x, b) z = ReduceSum(x, c)
    }""")
    model.check(x=X, a=np.array([0]))
    assert len(model.compiled) == 2


def test_other_data_of_the_same_size_reuses_the_program(case):
    model = case(POSITIVE)
    for x in ([1.0, -2, 3], [-1.0, 5, 6], [-1.0, -1, -1], [4.0, 4, 0]):
        model.check(x=np.array(x))
    assert len(model.compiled) == 1 + 2
    model.check_gradients("x", x=X.ravel())


def test_the_cache_bounds_probes_too(parse, monkeypatch):
    monkeypatch.setattr("popart.session.SPECIALISATION_LIMIT", 2)
    session, plan = Session(parse(POSITIVE), "reference"), Plan({"y": Anchor()})
    for size in (1, 2, 3, 4, 1):
        assert session.run(plan, {"x": np.ones(size)})["y"].shape == (size,)
    assert len(session._probes) == len(session._specialisations) == 2


def test_a_probed_tensor_keeps_its_value_and_its_gradient(case):
    model = case("""(double x) => (double[N] y) <double zero = {0}, double one = {1}> {
        limit = Mul(x, x) steps = Range(zero, limit, one) y = Mul(steps, limit)
    }""")
    model.check_gradients("x", x=1.9)
    assert model.model.run({"x": 1.5}, "limit") == {"limit": 2.25}
    assert model.model.gradients({"x": 1.5}, wrt="limit") == {"limit": 3}


@pytest.mark.parametrize(("opset", "dropout"), [(21, 'Dropout(p, "", on)'), (11, "Dropout(p)")])
def test_a_probe_draws_the_numbers_of_its_run_and_updates_nothing(parse, opset, dropout):
    text = f"""(float[40] x) => (float loss) <float[1] w = {{1}}, bool on = {{1}}> {{
        p = Mul(x, w) kept = {dropout} places = NonZero(kept) y = Gather(kept, places)
        loss = ReduceMin<keepdims = 0>(y)
    }}"""
    optimizer = popart.ConstSGD(0.0625)
    session = Session(parse(text, opset), "reference")
    plan = Plan({"kept": Anchor(), "y": Anchor()}, loss="loss", optimizer=optimizer)
    sizes = set()
    for step in range(5):
        kept, y = session.run(plan, {"x": np.ones(40)}).values()
        np.testing.assert_allclose(y[0], [2 - step / 4] * np.count_nonzero(kept), rtol=1e-5)
        sizes.add(y.size)
    assert len(sizes) > 1


def test_a_trainer_fits_and_resumes_across_a_cut(parse, tmp_path):
    proto = parse("""(float[N] x) => (float loss) <float[1] w = {3}, float zero = {0}> {
        p = Mul(x, w) keep = Greater(x, zero) y = Compress(p, keep) loss = ReduceL1<keepdims = 0>(y)
    }""")
    first, second = (popart.Trainer(proto, "loss", "sgd", 0.25) for _ in range(2))
    first.fit({"x": np.float32([1, -1, 2, -5])}, batch_size=2, progress=False)
    first.save_checkpoint(tmp_path / "state")
    second.load_checkpoint(tmp_path / "state")
    assert second.step({"x": [1, -1]}) == 3 - 0.25 * 3


def test_popart_sessions_refuse_a_cut(parse, refused):
    proto = parse(POSITIVE.replace("[N]", "[3]")).SerializeToString()
    device = popart.DeviceManager().createCpuDevice()
    with refused(r"run-time values of 'y.*decide shapes.*popart\.Model"):
        popart.InferenceSession(proto, popart.DataFlow(1, ["y"]), device).prepareDevice()


small = arrays(np.float32, array_shapes(max_dims=3, max_side=4), elements=st.integers(-1, 2))


def one_op(case, x, node, outputs):
    shape = ", ".join(map(str, x.shape))
    return case(f"(float[{shape}] x) => ({outputs}) {{ {node} }}")


@quick
@given(small)
def test_non_zero(case, x):
    one_op(case, x, "y = NonZero(x)", "int64[] y").check(x=x)


@quick
@given(small, st.booleans(), st.sampled_from(["", ", axis = 0", ", axis = -1"]))
def test_unique(case, x, ordered, axis):
    node = f"y, i, j, n = Unique<sorted = {ordered:d}{axis}>(x)"
    one_op(case, x, node, "float[] y, int64[] i, int64[] j, int64[] n").check(x=x)


def test_unique_sends_its_gradient_to_the_first_of_equals(case):
    model = case("(float[N] x) => (float[M] y) { y = Unique(x) }").model
    assert model.gradients({"x": [2, 1, 2, 3]})["x"].tolist() == [1, 1, 0, 1]
    assert model.run({"x": np.zeros(0)})["y"].shape == (0,)


def test_compress_refuses_a_place_that_does_not_exist(case, refused):
    model = case("(double[2, 3] x, bool[N] c) => (double[] y) { y = Compress<axis = -1>(x, c) }")
    for condition in ([False, True], [False] * 3, [True, False, True, False]):
        model.check(x=X, c=np.array(condition))
    with refused("needs indices in"):
        model.model.run({"x": X, "c": [False, False, False, True]})


@pytest.mark.parametrize("centred", [0, 1])
def test_non_max_suppression(case, centred):
    model = case(f"""(float[2, 30, 4] b, float[2, 3, 30] s, int64[1] m, float[1] o, float[1] t)
        => (int64[N, 3] y) {{
        y = NonMaxSuppression<center_point_box = {centred}>(b, s, m, o, t)
    }}""")
    random = np.random.default_rng(0)
    boxes, scores = random.random((2, 30, 4), np.float32), random.random((2, 3, 30), np.float32)
    for most, overlap, floor in [(100, 0.3, 0.2), (2, 0.5, 0), (0, 0.5, 0), (9, 0, 2)]:
        model.check(
            b=boxes, s=scores, m=np.array([most]), o=np.float32([overlap]), t=np.float32([floor])
        )


def test_an_image_is_decoded(case, refused):
    model = case('(uint8[N] x) => (uint8[] y) { y = ImageDecoder<pixel_format = "BGR">(x) }').model
    pixels, file = np.arange(18, dtype=np.uint8).reshape(2, 3, 3), io.BytesIO()
    Image.fromarray(pixels).save(file, "png")
    decoded = model.run({"x": np.frombuffer(file.getvalue(), np.uint8)})["y"]
    np.testing.assert_array_equal(decoded, pixels[..., ::-1])
    with refused("ImageDecoder.*cannot identify"):
        model.run({"x": [1, 2, 3]})
