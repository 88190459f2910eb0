"""Small programs that between them hold every primitive that a device can meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from popart import array as xp
from popart import primitives as p
from popart.array import Array, bind
from popart.plugin import BFLOAT16, NDArray, TensorType, is_float


class Case(NamedTuple):
    function: Callable[..., Sequence[Array]]
    inputs: Sequence[NDArray]
    tolerance: float = 0.0


_REALS = [-np.inf, -80, -2.5, -1, -0.5, -1e-5, 0, 1e-5, 0.5, 1, 1.5, 3, 80, np.inf, np.nan]
_COMPARISONS = p.EQUAL, p.NOT_EQUAL, p.LESS, p.LESS_EQUAL, p.MAXIMUM, p.MINIMUM
_ARITHMETIC = p.ADD, p.SUBTRACT, p.MULTIPLY, p.DIVIDE, p.REMAINDER
_SIGNS, _LOGIC = (p.NEGATE, p.ABSOLUTE, p.SIGN), (p.AND, p.OR, p.XOR)
_FUNCTIONS = p.SQRT, p.EXP, p.EXPM1, p.LOG, p.LOG1P, p.TANH, p.LOGISTIC, p.ERF, p.SIN, p.COS
_COMBINATIONS = p.ADD, p.MULTIPLY, p.MAXIMUM, p.MINIMUM


def whole(*shape: int, dtype: Any = np.float32) -> NDArray:
    """Small whole numbers, whose sums are exact in any order."""
    return np.asarray(np.random.default_rng(shape).integers(-3, 4, shape), dtype)


def _elementwise(
    values: NDArray, unary: Sequence[p.Primitive], binary: Sequence[p.Primitive], tolerance: float
) -> Case:
    def function(x: Array, y: Array) -> list[Array]:
        results = [*(bind(each, x) for each in unary), *(bind(each, x, y) for each in binary)]
        return [*results, xp.where(x < y, x, y)]

    return Case(function, [values.repeat(len(values)), np.tile(values, len(values))], tolerance)


def _casts(x: Array) -> list[Array]:
    types = bool, np.int8, np.uint8, np.int32, np.int64, np.float16, BFLOAT16, np.float64
    cast = [x.astype(np.dtype(each)) for each in types]
    return [*cast, *(each.astype(x.dtype) for each in cast if is_float(each.dtype))]


def _narrow_casts(x: Array) -> list[Array]:
    names = "int2", "int4", "uint4", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"
    return [x.astype(np.dtype(name)).astype(x.dtype) for name in names]


def _views(x: Array) -> list[Array]:
    spread = bind(p.PAD, x[0], starts=(1, 0), steps=(2, 3), shape=(9, 16), fill=7)
    return [
        x.transpose([2, 0, 1]).reshape(-1, 3),
        x[::-1, 1:4:2, ::-2],
        x[:, :1].broadcast_to((3, 6, 5)),
        xp.concatenate([x, x[:, :0], -x], 1),
        x + xp.positions(x, 2, x.dtype),
        x + whole(*x.shape, dtype=x.dtype),
        spread,
        bind(p.BARRIER, x, spread, tag=0),
    ]


def _reductions(x: Array) -> list[Array]:
    axes = (0,), (2,), (0, 2), (0, 1, 2)
    unit = xp.sign(x)
    reduced = [bind(p.REDUCE, unit, combine=how, axes=at) for how in _COMBINATIONS for at in axes]
    return [*reduced, xp.cumsum(x, 1), xp.cumprod(unit, 2), (x > 0).any(), xp.argsort(x)]


def _products(x: Array, y: Array) -> list[Array]:
    return [
        x @ y,
        xp.contract(x, "bij", y, "bjk", "kbi"),
        xp.contract(x, "bij", x, "bij", "i"),
        xp.contract(x[0, 0], "j", y[0, 0], "k", "jk"),
    ]


def _convolution(geometry: p.Convolution) -> Case:
    def function(x: Array, weight: Array, dy: Array) -> list[Array]:
        return [
            bind(p.CONVOLVE, x, weight, geometry=geometry),
            bind(p.CONVOLVE_INPUT_GRADIENT, dy, weight, geometry=geometry),
            bind(p.CONVOLVE_WEIGHT_GRADIENT, x, dy, geometry=geometry),
        ]

    shapes = geometry.input, geometry.weight, geometry.output
    return Case(function, [whole(*shape) for shape in shapes], 1e-5)


def _windows(x: Array) -> Iterator[Array]:
    for sizes, strides, dilations in ((2, 3), (2, 1), (1, 2)), ((18,), (3,), (2,)):
        yield (seen := xp.windows(x, sizes, strides, dilations))
        yield xp.overlap_add(seen, x.shape, strides, dilations)


def _indexing(x: Array, indices: Array) -> Iterator[Array]:
    # Some indices repeat, and some are out of range and have to be clamped.
    for at in (indices, indices[:1, :, :1], indices[:, :, :1]):
        yield (taken := bind(p.GATHER, x, at, axis=1))
        updates = taken + xp.positions(taken, 1, x.dtype)
        for how in (None, *_COMBINATIONS):
            yield bind(p.SCATTER, x, at, updates, axis=1, combine=how)


def _loops(x: Array) -> Iterator[Array]:
    def body(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
        (total,), _ = xp.loop(lambda old, new: ([old[0] + new[0]], []), [carried[2]], items)
        return [carried[1] < 2, carried[1] + 1, total], [items[0] * total + x[0]]

    start = [xp.asarray(np.array(True)), xp.asarray(np.array(0)), x[0, 0]]
    for reverse, guarded in (False, False), (True, False), (False, True), (True, True):
        last, stacks = xp.loop(body, start, [x], reverse=reverse, guarded=guarded)
        yield from (*last, *stacks)
    for holds in (x.sum() > 0, x.sum() <= 0):
        yield from xp.branch(holds, lambda: [x * 2], [x])


def _host_calls(x: Array, count: Array) -> list[Array]:
    y, more = xp.host_call(lambda x, n: (x[::-1], n + 1), [x / 3, count], [x.type, count.type])
    return [more, *xp.host_call(np.signbit, [y], [TensorType(x.shape, np.dtype(bool))]), y]


def _empty(x: Array, y: Array) -> list[Array]:
    return [x + 1, x.sum(1), x.prod(1), x @ y, xp.pad(x, [(0, 0), (1, 2)], 5)]


def _listed(function: Callable[..., Iterator[Array]], *arrays: Array) -> list[Array]:
    return list(function(*arrays))


def _cases() -> Iterator[tuple[str, Case]]:
    binary: Sequence[p.Primitive]
    for name, tolerance in {"float32": 1e-5, "float64": 1e-12, "float16": 2e-3}.items():
        unary = *_SIGNS, *_FUNCTIONS, p.FLOOR, p.CEIL, p.RINT
        binary = *_ARITHMETIC, *_COMPARISONS, p.POWER, p.ATAN2
        yield f"elementwise-{name}", _elementwise(np.array(_REALS, name), unary, binary, tolerance)
    for name in ("int8", "int32", "int64", "uint8", "uint32", "uint64"):
        limits = np.iinfo(name)
        wrapped = np.array([-7, -1, 0, 1, 2, 7, 70]).astype(name)
        edges = np.append(wrapped, np.array([limits.min, limits.max], name))
        binary = *_ARITHMETIC, *_COMPARISONS, *_LOGIC, p.SHIFT_LEFT, p.SHIFT_RIGHT
        yield f"elementwise-{name}", _elementwise(edges, (*_SIGNS, p.NOT), binary, 0)
    truths = np.array([False, True])
    yield "elementwise-bool", _elementwise(truths, [p.NOT], (*_COMPARISONS, *_LOGIC), 0)
    yield "casts", Case(_casts, [np.array([*_REALS[:5], *_REALS[8:], 1.001, 3e9, -3e19], "f")])
    yield "narrow-casts", Case(_narrow_casts, [np.arange(-600, 600, 1.25, dtype=np.float32)])
    yield "counting", Case(lambda x: [x + xp.arange(x.size, x.dtype)], [whole(5000)])
    yield "sorting", Case(lambda x: [xp.argsort(x)], [np.array(_REALS[::-1] * 2, "f")])
    for name in ("float32", "int64"):
        x = whole(3, 4, 5, dtype=name)
        yield f"views-{name}", Case(_views, [x])
        yield f"reductions-{name}", Case(_reductions, [x])
        yield f"products-{name}", Case(_products, [x, whole(3, 5, 17, dtype=name)])
        yield (
            f"indexing-{name}",
            Case(partial(_listed, _indexing), [x, whole(3, 6, 5, dtype=int) + 2]),
        )
    # With TF32's ten bits, each of these factors would round to 1.
    nearly_one = np.full((64, 64), 1 + 2**-12, np.float32)
    yield "float32-precision", Case(lambda x: [x @ x], [nearly_one], 1e-5)
    geometries = {
        "plain": ((2, 3, 6, 7), (4, 3, 3, 3), (1, 1), (1, 1), ((1, 1), (1, 1)), 1),
        "strided": ((2, 3, 9, 8), (4, 3, 3, 2), (2, 3), (2, 1), ((0, 1), (3, 0)), 1),
        "grouped": ((2, 4, 11), (6, 2, 3), (2,), (1,), ((1, 0),), 2),
        "depthwise": ((1, 2, 4, 5, 4), (2, 1, 2, 3, 1), (1, 2, 1), (1, 1, 1), ((1, 1),) * 3, 2),
    }
    for name, geometry in geometries.items():
        yield f"convolution-{name}", _convolution(p.Convolution(*geometry))
    yield "windows", Case(partial(_listed, _windows), [whole(2, 5, 42)])
    yield "loops", Case(partial(_listed, _loops), [whole(5, 3)])
    yield "host-calls", Case(_host_calls, [whole(3, 2, dtype=float), np.array(2**60)], 1e-14)
    yield "empty", Case(_empty, [whole(3, 0), whole(0, 2)])


CASES = dict(_cases())
