"""The traced array against NumPy."""

import operator

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import popart
from popart import array as xp
from popart.plugin import TensorType

quickly = settings(max_examples=100, derandomize=True, deadline=None, database=None)
shapes = hnp.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4)
filled_shapes = hnp.array_shapes(min_dims=1, max_dims=4, min_side=1, max_side=4)


def numbers(shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-4, 5, shape).astype(dtype)


def program_of(function, *arrays):
    return xp.flatten(xp.trace_function(lambda *xs: [function(*xs)], map(TensorType.of, arrays)))


def traced(function, *arrays):
    return program_of(function, *arrays).evaluate(arrays)[0]


def assert_like_numpy(function, *arrays, ours=None):
    """Both when traced and when folded."""
    with np.errstate(all="ignore"):
        expected = np.asarray(function(*arrays))
    ours = ours or function
    for result in (traced(ours, *arrays), ours(*map(xp.asarray, arrays)).value):
        np.testing.assert_array_equal(result, expected, strict=True)


@quickly
@given(
    hnp.mutually_broadcastable_shapes(num_shapes=2, min_side=0, max_side=3),
    st.sampled_from(["add", "sub", "mul", "lt", "le", "gt", "ge", "eq", "ne"]),
    st.sampled_from([np.float32, np.float64, np.int8, np.int64]),
)
def test_operators_broadcast(pair, name, dtype):
    x, y = (numbers(shape, dtype) for shape in pair.input_shapes)
    assert_like_numpy(getattr(operator, name), x, y)
    assert_like_numpy(lambda x: getattr(operator, name)(1, x), x)


@quickly
@given(hnp.mutually_broadcastable_shapes(signature=np.matmul.signature, min_side=0, max_side=3))
def test_matrix_products(pair):
    assert_like_numpy(operator.matmul, *map(numbers, pair.input_shapes))


@quickly
@given(shapes, st.data())
def test_basic_indexing(shape, data):
    index = data.draw(hnp.basic_indices(shape, allow_newaxis=True))
    assert_like_numpy(lambda x: x[index], numbers(shape))


@quickly
@given(
    filled_shapes,
    st.sampled_from(["sum", "prod", "max", "min", "any", "all"]),
    st.booleans(),
    st.data(),
)
def test_reductions(shape, name, keepdims, data):
    axes = data.draw(st.none() | hnp.valid_tuple_axes(len(shape)))
    x = numbers(shape, np.int64)
    assert_like_numpy(lambda x: getattr(x, name)(axis=axes, keepdims=keepdims), x)


@quickly
@given(filled_shapes, st.data())
def test_functions_along_an_axis(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    x, size = numbers(shape), shape[axis]
    indices = data.draw(hnp.arrays(np.int64, shape, elements=st.integers(-size, size - 1)))
    for use in (
        lambda m, x, at: m.argmax(x, axis),
        lambda m, x, at: m.argmin(x, axis),
        lambda m, x, at: m.flip(x, axis),
        lambda m, x, at: m.stack([x, -x], axis),
        lambda m, x, at: m.concatenate(m.split(x, size, axis)[::-1], axis),
        lambda m, x, at: m.take(x, at[0], axis),
        lambda m, x, at: m.take_along_axis(x, at, axis),
    ):
        assert_like_numpy(
            lambda *xs, use=use: use(np, *xs), x, indices, ours=lambda *xs, use=use: use(xp, *xs)
        )


@quickly
@given(st.integers(0, 4), st.integers(-5, 3), st.integers(-5, 3))
def test_padding_adds_and_removes(size, before, after):
    x = numbers((size,))
    if size + before + after < 0:
        with pytest.raises(popart.popart_exception, match="remove more than all"):
            traced(lambda x: xp.pad(x, [(before, after)]), x)
    else:
        assert_like_numpy(
            lambda x: np.pad(x, 5, constant_values=9)[5 - before : 5 + size + after],
            x,
            ours=lambda x: xp.pad(x, [(before, after)], 9),
        )


@pytest.mark.parametrize("reverse", [False, True])
def test_a_loop_stacks_in_the_order_of_its_sequences(reverse):
    x, order = numbers((5, 2)), slice(None, None, -1 if reverse else 1)

    def running_sum(x, scale):
        def body(carried, items):
            return [total := carried[0] + items[0] * scale], [total]

        return xp.loop(body, [xp.zeros_like(x[0])], [x], reverse=reverse)[1][0]

    assert_like_numpy(lambda x, k: (x * k)[order].cumsum(0)[order], x, x[0], ours=running_sum)


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [
        (np.ones(2, np.float16), 0.1, np.float16),
        (np.ones(2, np.float16), np.ones((), np.float64), np.float16),
        (np.ones(2, np.float16), np.ones(2, np.float32), np.float32),
        (np.ones(2, np.int64), np.ones(2, np.float16), np.float16),
        (np.ones(2, np.int8), 2, np.int8),
        (np.ones(2, np.int8), 2.0, np.float32),
        (np.ones(2, bool), 2, np.int64),
    ],
)
def test_promotion(first, second, result):
    assert traced(lambda x: x * second, first).dtype == result


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x + 1e-9 - x * 1) * 1e9 + x,
        lambda x: x * 100_001 / 100_001,
        lambda x: (x * 0.1 + 4096) - 4096,
        lambda x: x.broadcast_to([70_001, 3]).mean(0),
    ],
)
def test_half_precision_rounds_only_the_result(dtype, function):
    x = np.array([0, 1.5, -3], dtype)
    expected = traced(function, x.astype(np.float32)).astype(dtype)
    np.testing.assert_array_equal(traced(function, x), expected, strict=True)


def test_a_cast_to_half_precision_does_round():
    x = np.float32([2049, 0.1])
    assert_like_numpy(lambda x: x.astype(np.float16).astype(np.float32), x)


def test_a_number_returned_in_half_precision_has_that_type():
    program = program_of(lambda x: xp.promote(x, 0.1)[1], np.ones(2, np.float16))
    np.testing.assert_array_equal(program.outputs[0].value, np.float16(0.1), strict=True)


def test_repeats_are_recorded_once():
    table = np.arange(200, dtype=np.float32)

    def twice(x):
        constant = xp.asarray(table)
        return x * constant[::-1] - x * constant[::-1]

    names = [each.primitive.name for each in program_of(twice, table).equations]
    assert names == ["multiply", "subtract"]


def test_random_numbers_have_the_right_moments_and_are_independent():
    def draw(seed, stream, kind):
        state = np.uint32([seed, 0, 0])
        return traced(lambda x: getattr(xp.Random(x, stream), kind)((40_000,)), state)

    uniform, normal = draw(0, 0, "uniform"), draw(0, 0, "normal")
    moments = [uniform.mean(), uniform.var() * 12, normal.mean(), normal.var()]
    np.testing.assert_allclose(moments, [0.5, 1, 0, 1], atol=0.025)
    others = [draw(1, 0, "uniform"), draw(0, 1, "uniform"), np.roll(uniform, 1)]
    np.testing.assert_allclose(np.corrcoef([uniform, *others]), np.eye(4), atol=0.025)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() else -x, "cannot branch"),
        (lambda x: x[3], r"index in \[-2, 2\), got 3"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x.sum((0, -2)), "distinct axes"),
        (lambda x: x @ x, "cannot multiply"),
        (lambda x: xp.take(x, x.astype(int) * 0 + 7), "got 7"),
        (lambda x: xp.divide(1, x.astype(int) * 0), "other than zero"),
    ],
)
def test_mistakes_are_named(function, message):
    with pytest.raises(popart.popart_exception, match=message):
        traced(function, numbers((2, 3)))
