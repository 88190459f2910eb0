"""Every primitive's gradient rule against finite differences in float64."""

import numpy as np
import pytest

import popart
from popart import array as xp
from popart import primitives as p
from popart.plugin import TensorType, op

GEOMETRY = p.Convolution((2, 4, 5), (2, 2, 2), (2,), (2,), ((1, 2),), 2)
PLACES = np.array([[2, 0, 2, -1], [1, 1, 1, 0]])


def scatter(combine):
    def function(x, updates):
        return xp.put_along_axis(x, xp.asarray(PLACES), updates, 1, combine)

    return function, (2, 4), (2, 4)


def recurrence(reverse):
    def function(start, items, weight):
        def body(carried, item):
            state = xp.tanh(carried[0] @ weight + item[0]) * carried[1].astype(float)
            return [state, carried[1] + 1], [state * item[0], xp.sin(carried[0])]

        last, stacks = xp.loop(body, [start, xp.asarray(1)], [items], reverse=reverse)
        return stacks[0] + last[0]

    return function, (2,), (3, 2), (2, 2)


def nested_loops(x, scale):
    def outer(carried, items):
        inner = xp.loop(lambda c, i: ([xp.sin(c[0] * scale + i[0])], []), carried, items)
        return inner[0], []

    return xp.loop(outer, [scale], [x])[0][0]


def guarded_loop(start, items):
    def body(carried, item):
        _, count, state = carried
        state = xp.sin(state * item[0])
        return [count < 1, count + 1, state], [state * item[0]]

    last, stacks = xp.loop(body, [xp.asarray(True), xp.asarray(0), start], [items], guarded=True)
    return stacks[0] + last[2]


def branching(threshold):
    # The logarithm is NaN unless the branch is taken.
    def function(x, y):
        return xp.branch(x.min() > threshold, lambda: [xp.log(x - threshold) * y], [x + y])[0]

    return function, (3,), (3,)


@op("Cube", domain="test")
def cube(x: xp.Array) -> xp.Array:
    return xp.stop_gradient(x) ** 3


@cube.gradient
def cube_grad(dy: xp.Array, x: xp.Array) -> xp.Array:
    return 3 * dy * x * x


UNARY = "sign sqrt erf exp expm1 log log1p sin cos tanh logistic floor ceil rint"
CASES = {
    **{name: (getattr(xp, name), (5,)) for name in UNARY.split()},
    **{name: (getattr(xp, name), (2, 3), (3,)) for name in ["maximum", "minimum", "atan2", "fmod"]},
    "arithmetic": (lambda x, y: -(x + y) * (x - y) / y + abs(x - 1) + x**y, (2, 1), (3,)),
    "select": (lambda x, y: xp.where(x > y, x, y * y), (2, 3), (3,)),
    "convert": (lambda x: x * (x * 2).astype(int).astype(float), (4,)),
    "views": (lambda x: x.transpose(2, 0, 1).reshape(4, 6)[::-2, 1::3], (2, 3, 4)),
    "pad": (lambda x: xp.pad(x, [(1, -1), (0, 2)], 3), (3, 2)),
    "concatenate": (lambda x, y: xp.concatenate([x, y, x], 1), (2, 3), (2, 1)),
    "windows": (lambda x: xp.windows(x, (2, 3), (2, 1), (2, 1)), (2, 6, 4)),
    "overlap_add": (lambda x: xp.overlap_add(x, (2, 8), (2,), (2,)), (2, 3, 2)),
    **{name: (lambda x, n=name: getattr(x, n)((0, 2)), (2, 3, 2)) for name in ("sum", "prod")},
    **{name: (lambda x, n=name: getattr(x, n)(1), (2, 3)) for name in ("max", "min")},
    "contract": (lambda x, y: xp.contract(x, "bik", y, "kjb", "jbi"), (2, 3, 4), (4, 2, 2)),
    "convolve": (lambda x, w: xp.convolve(x, w, GEOMETRY), GEOMETRY.input, GEOMETRY.weight),
    "convolve_transposed": (
        lambda y, w: xp.convolve_transposed(y, w, GEOMETRY),
        GEOMETRY.output,
        GEOMETRY.weight,
    ),
    "convolve_weight_gradient": (
        lambda x, y: xp.bind(p.CONVOLVE_WEIGHT_GRADIENT, x, y, geometry=GEOMETRY),
        GEOMETRY.input,
        GEOMETRY.output,
    ),
    "gather": (lambda x: xp.take(x, xp.asarray(PLACES), 1), (2, 3, 2)),
    **{f"scatter_{how}": scatter(how) for how in (None, p.ADD, p.MULTIPLY, p.MAXIMUM, p.MINIMUM)},
    "loop": recurrence(reverse=False),
    "reverse_loop": recurrence(reverse=True),
    "nested_loops": (nested_loops, (2, 3), ()),
    "guarded_loop": (guarded_loop, (2,), (4, 2)),
    "barrier": (lambda x, y: xp.bind(p.BARRIER, x * y, y, tag=0), (3,), (3,)),
    "branch_taken": branching(0),
    "branch_skipped": branching(9),
    "cumsum": (lambda x: xp.cumsum(x, 1), (2, 4, 2)),
    "cumprod": (lambda x: xp.cumprod(x, 0), (4, 2)),
    "hand_written": (lambda x: cube(xp.sin(x)), (3,)),
    "hand_written_in_a_loop": (
        lambda x: xp.loop(lambda c, _: ([cube(xp.sin(c[0]))], []), [x], length=2)[0][0],
        (3,),
    ),
}


def forward_program(function, types):
    return xp.trace_function(lambda *xs: [function(*xs)], types)


def gradients(function, arrays, weights=1):
    types = list(map(TensorType.of, arrays))
    forward = forward_program(function, types)

    def backward(*xs):
        shape, dtype = forward.outputs[0].type
        shares = xp.pull_back(forward, xs, [xp.full(shape, weights, dtype)], [True] * len(xs))
        return [xp.zeros_like(x) if dx is None else dx for x, dx in zip(xs, shares, strict=True)]

    return xp.flatten(xp.trace_function(backward, types)).evaluate(arrays)


@pytest.mark.parametrize("name", CASES)
def test_rule(name):
    function, *shapes = CASES[name]
    generator = np.random.default_rng(0)
    arrays = [np.asarray(generator.uniform(0.2, 2, shape)) for shape in shapes]
    forward = forward_program(function, map(TensorType.of, arrays))
    weights = generator.normal(size=forward.outputs[0].shape)
    for x, found in zip(arrays, gradients(function, arrays, weights), strict=True):
        expected = np.empty(x.shape)
        for index in np.ndindex(x.shape):
            middle, sides = x[index], []
            for x[index] in (middle + 1e-6, middle - 1e-6):
                sides.append((forward.evaluate(arrays)[0] * weights).sum())
            x[index], expected[index] = middle, (sides[0] - sides[1]) / 2e-6
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7, strict=True)


def test_every_primitive_with_a_derivative_has_a_case():
    used = {
        equation.primitive.name
        for function, *shapes in CASES.values()
        for equation in forward_program(
            function, [TensorType(shape, np.dtype(float)) for shape in shapes]
        ).equations
    }
    known = {each.name for each in vars(p).values() if isinstance(each, p.Primitive)}
    discrete = "equal not_equal less less_equal and or xor not shift_left shift_right iota check"
    assert known - used <= {*discrete.split(), "argsort", "stop_gradient", "host_call"}


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda x: xp.where(x == 0, 0, x * xp.sqrt(x)), [0, 4], [0, 3]),
        (lambda x: xp.where(x > 0, xp.log(x) + 1 / x, 0), [0, -1, 1], [0, 0, 0]),
        (lambda x: xp.where(x < 9, xp.exp(x), 0), [0, 1e6], [1, 0]),
        (lambda x: x.max(), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda x: xp.minimum(x, 1), [0, 1, 2], [1, 0.5, 0]),
        (lambda x: x.prod(), [2, 0, 3], [0, 6, 0]),
        (lambda x: x.prod(), [0, 0, 3], [0, 0, 0]),
        (lambda x: xp.cumprod(x, 0), [2, 0, 3, 0, 5], [1, 8, 0, 0, 0]),
        (lambda x: x[:1] ** x[1:], [0, 0], [0, 0]),
        (lambda x: x * xp.stop_gradient(x), [2, 3], [2, 3]),
        (lambda x: x[:0], [2, 3], [0, 0]),
    ],
)
def test_corners(function, x, expected):
    assert gradients(function, [np.float32(x)])[0].tolist() == expected


def test_half_precision_gradients_round_once():
    x = np.float16([0.3, -1.7, 2.5])

    def function(x):
        return xp.tanh(x * 0.1).astype(np.float32) * 1000

    rounded_once = np.float16(100 / np.cosh(0.1 * x.astype(float)) ** 2)
    np.testing.assert_array_equal(gradients(function, [x])[0], rounded_once, strict=True)


def test_an_opaque_kernel_needs_a_gradient():
    with pytest.raises(popart.popart_exception, match="opaque kernel"):
        gradients(lambda x: xp.host_call(np.sin, [x], [x.type])[0], [np.ones(2)])
