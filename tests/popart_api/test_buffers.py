import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import popart
from popart.api.buffers import check_shape
from popart.plugin import FLOAT32, PopartWarning, TensorType

Error = popart.popart_exception


@pytest.mark.parametrize(
    ("kind", "select"),
    [
        (("all",), lambda y: y),
        (("EveryN", 2), lambda y: y[1::2]),
        (("EveryN", 4), lambda y: y[3]),
        (("FINAL",), lambda y: y[3]),
        (("Sum",), lambda y: y.sum(0)),
    ],
)
def test_anchor_return_types(scaling, start, kind, select):
    runner = start(scaling.builder, {scaling.y: popart.AnchorReturnType(*kind)}, batches=4)
    x = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    for _ in range(2):  # A sum starts afresh at each step.
        np.testing.assert_array_equal(
            runner.run(x=x)[scaling.y], select(x * scaling.w), strict=True
        )


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: popart.AnchorReturnType("Last"), "choose from 'All'"),
        (lambda: popart.AnchorReturnType("EveryN"), "period must be"),
        (lambda: popart.AnchorReturnType("Sum", 2), "only EveryN"),
        (lambda: popart.DataFlow(0, []), "batchesPerStep must be"),
        (lambda: popart.DataFlow(3, ["y"], popart.AnchorReturnType("EveryN", 2)), "a step has 3"),
        (lambda: popart.DataFlow(1, {"y": "All"}), "AnchorReturnType"),
    ],
)
def test_bad_data_flows(make, message):
    with pytest.raises(Error, match=message):
        make()


@pytest.mark.parametrize("shape", [(24,), (8, 3), (2, 2, 2, 3), (1, 4, 1, 2, 3, 1)])
def test_regrouped_buffers_are_accepted(scaling, shape):
    x, y = np.arange(24, dtype=np.float32), np.zeros(shape, np.float32)
    stepio = popart.PyStepIO({"x": x.reshape(shape)}, {scaling.y: y})
    scaling.infer(batches=4).session.run(stepio)
    np.testing.assert_array_equal(y.reshape(8, 3), x.reshape(8, 3) * scaling.w)


@settings(derandomize=True, deadline=None)
@given(st.data(), st.lists(st.integers(2, 7), min_size=2, max_size=4, unique=True))
def test_reordered_axes_are_refused(data, sizes):
    order = data.draw(st.permutations(sizes).filter(lambda each: each != sizes))
    rank = data.draw(st.sampled_from([len(sizes) - 1, len(sizes)]))
    with pytest.raises(Error, match="got shape"):
        check_shape("x", tuple(order), TensorType(tuple(sizes), FLOAT32), rank)


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize(
    "layout",
    [
        np.array,
        np.asfortranarray,
        unaligned,
        lambda x: x.astype(np.float64),
        lambda x: x.astype(">f4"),
        lambda x: x.repeat(2, axis=1)[:, ::2],
    ],
)
def test_a_reused_step_io_sees_changes_in_any_layout(scaling, layout):
    session = scaling.infer().session
    x, y = layout(scaling.x), layout(scaling.x)
    stepio = popart.PyStepIO({"x": x}, {scaling.y: y})
    for offset in range(3):
        session.run(stepio)
        np.testing.assert_array_equal(y, (scaling.x + offset) * scaling.w)
        x += 1


@pytest.mark.parametrize("shift", [-3, 0, 2, 6])
def test_the_device_gets_the_arrays_themselves_unless_they_overlap(scaling, monkeypatch, shift):
    session = scaling.infer().session
    memory = np.arange(18, dtype=np.float32)
    x, y = memory[6:12], memory[6 + shift : 12 + shift]
    expected = (x.reshape(2, 3) * scaling.w).ravel()
    run, seen = session._compiled.run, []
    monkeypatch.setattr(session._compiled, "run", lambda a, b: (seen.extend(a + b), run(a, b)))
    session.run(popart.PyStepIO({"x": x}, {scaling.y: y}))
    np.testing.assert_array_equal(y, expected)
    assert not np.shares_memory(*seen)
    assert all(np.shares_memory(each, memory) for each in seen) == (shift == 6)


def test_one_step_io_serves_two_sessions(scaling):
    y = np.zeros((2, 3), np.float32)
    stepio = popart.PyStepIO({"x": scaling.x}, {scaling.y: y})
    training, inference = scaling.train().session, scaling.infer().session
    for session in (training, training, inference):
        session.run(stepio)
    np.testing.assert_array_equal(y, scaling.x * scaling.w)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ([0.0] * 6, "got list"),
        (np.broadcast_to(np.float32(0), (2, 3)), "read-only"),
        (np.zeros((2, 3), np.int32), "int32 loses"),
        (np.zeros(5, np.float32), r"got shape \[5\]"),
    ],
)
def test_a_bad_anchor_array_is_refused_before_training(scaling, array, message):
    runner = scaling.train()
    with pytest.raises(Error, match=message):
        runner.session.run(popart.PyStepIO({"x": scaling.x}, {scaling.y: array}))
    np.testing.assert_array_equal(runner.weight("w"), scaling.w)


def test_two_anchors_cannot_share_an_array(scaling, start):
    session, y = start(scaling.builder, [scaling.y, "x"]).session, scaling.x.copy()
    with pytest.raises(Error, match="share memory"):
        session.run(popart.PyStepIO({"x": scaling.x}, {scaling.y: y, "x": y}))


def test_input_shape_info_closes_open_shapes(builder, start):
    y = builder.aiOnnx.neg([builder.addInputTensor("FLOAT", ["batch", 2], "x")])
    with pytest.raises(Error, match="input 'x', whose shape inputShapeInfo can give"):
        start(builder, [y])
    shapes = popart.InputShapeInfo()
    shapes.add("x", popart.TensorInfo("FLOAT", [5, 2]))
    assert start(builder, [y], inputShapeInfo=shapes).session.getInfo(y).shape() == [5, 2]
    shapes.add("x", popart.TensorInfo("FLOAT", [5, 3]))
    with pytest.raises(Error, match=r"needs float32\[batch, 2\], got shape \[5, 3\]"):
        start(builder, [y], inputShapeInfo=shapes)


def test_inference_needs_an_anchor(scaling, start):
    with pytest.raises(Error, match="at least one anchor"):
        start(scaling.builder)


def test_an_initializer_given_as_an_input_is_not_read(scaling):
    with pytest.warns(PopartWarning, match="'w' are not inputs; use writeWeights"):
        results = scaling.train().run(x=scaling.x, w=-scaling.w)
    np.testing.assert_array_equal(results[scaling.y], scaling.x * scaling.w)
