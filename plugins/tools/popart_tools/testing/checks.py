"""Checks of an op's values and gradient, and of a pattern's results."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import onnx

from popart.array import Array
from popart.plugin import (
    FLOAT64,
    GRADIENT,
    Anchor,
    AnyOp,
    Graph,
    ModelSource,
    NDArray,
    OnnxModel,
    Pattern,
    Plan,
    PopartError,
    Session,
    TensorType,
    Value,
    is_float,
    registry,
)

_LOSS = "ProjectedOutputs"
_EMPTY_MODEL = onnx.helper.make_model(onnx.helper.make_graph([], "check", [], []))
# Finite differences cost two runs for each element, so a large input is sampled.
_MOST_ELEMENTS = 48
_RELATIVE_STEP = 1e-6


def usable_devices() -> list[str]:
    """The installed devices that can be made on this machine."""
    names = []
    for name in registry.advertised("devices"):
        with suppress(PopartError):
            names.append(registry.device(name).name)
    return names


def assert_close(actual: Any, expected: Any, tolerance: float, what: str) -> None:
    actual, expected = np.asarray(actual), np.asarray(expected)
    if actual.shape != expected.shape:
        raise AssertionError(f"{what} has shape {actual.shape}, but should have {expected.shape}")
    if tolerance and is_float(actual.dtype):
        wide = actual.astype(FLOAT64), expected.astype(FLOAT64)
        np.testing.assert_allclose(*wide, rtol=tolerance, atol=tolerance, err_msg=what)
    elif is_float(actual.dtype):  # NumPy does not know a NaN in bfloat16.
        np.testing.assert_array_equal(actual.astype(FLOAT64), expected.astype(FLOAT64), what)
    else:
        np.testing.assert_array_equal(actual, expected, what)


def _add_projection(graph: Graph, outputs: Sequence[Value]) -> None:
    """Unequal weights show faults that a plain sum hides, as that of a softmax does."""

    def projected(*results: Array) -> Array:
        random = np.random.default_rng(0)
        terms = [(y.astype(FLOAT64) * random.uniform(0.5, 1.5, y.shape)).sum() for y in results]
        return sum(terms[1:], terms[0])

    graph.apply("Loss", projected, [y for y in outputs if is_float(y.dtype)], outputs=[_LOSS])


def _gradient_plan(inputs: Mapping[str, NDArray], **details: Any) -> Plan:
    anchors = {GRADIENT + name: Anchor() for name, x in inputs.items() if is_float(x.dtype)}
    return Plan(anchors, loss=_LOSS, **details)


def check_op(
    op: AnyOp,
    inputs: Sequence[Any],
    expected: Callable[..., Any],
    attributes: Mapping[str, Any] | None = None,
    *,
    device: str | None = None,
    gradient: bool = True,
    tolerance: float = 1e-4,
) -> None:
    """Compare an op's values with `expected(*inputs, **attributes)`, and its gradient with finite
    differences, on `device` or on every device. The op need not be registered.

    The differences are taken in float64, so keep the inputs away from the op's kinks.
    """
    arrays = {f"input{i}": np.asarray(x) for i, x in enumerate(inputs) if x is not None}
    wanted = expected(*inputs, **(attributes or {}))
    listed = list(map(np.asarray, wanted if isinstance(wanted, tuple) else [wanted]))
    outputs = {f"output{i}": y for i, y in enumerate(listed)}

    def add_op(graph: Graph, project: bool = True) -> None:
        operands = [graph.inputs.get(f"input{i}") for i in range(len(inputs))]
        node = graph.add_node(op, operands, attributes, outputs=list(outputs))
        if project:
            _add_projection(graph, node.outputs)

    has_floats = all(any(is_float(x.dtype) for x in each) for each in (arrays.values(), listed))
    slopes = _slopes(add_op, arrays) if gradient and op.differentiable and has_floats else {}
    values = Plan(dict.fromkeys(outputs, Anchor()), extend=partial(add_op, project=False))
    for each in [device] if device else usable_devices():
        session, where = Session(_EMPTY_MODEL, each), f"of {op.op_type} on {each!r}"
        for name, result in session.run(values, arrays, arrays).items():
            assert_close(result, outputs[name], tolerance, f"{name} {where}")
        found = session.run(_gradient_plan(arrays, extend=add_op), arrays, arrays) if slopes else {}
        for name, (places, slope) in slopes.items():
            sampled = found[GRADIENT + name].ravel()[places]
            assert_close(sampled, slope, tolerance, f"the gradient for {name} {where}")


def _slopes(
    extend: Callable[[Graph], None], arrays: Mapping[str, NDArray]
) -> dict[str, tuple[NDArray, list[float]]]:
    """For each floating-point input, some flat indices and the central differences there."""
    floats = {name: x.astype(FLOAT64) for name, x in arrays.items() if is_float(x.dtype)}
    session, plan = Session(_EMPTY_MODEL, "reference"), Plan({_LOSS: Anchor()}, extend=extend)

    def loss(name: str, place: int, step: float) -> float:
        moved = floats[name].copy()
        moved.flat[place] += step
        return float(session.run(plan, {**arrays, **floats, name: moved}, arrays)[_LOSS])

    def slope(name: str, place: int) -> float:
        step = _RELATIVE_STEP * max(1.0, abs(float(floats[name].flat[place])))
        return (loss(name, place, step) - loss(name, place, -step)) / (2 * step)

    random = np.random.default_rng(0)
    places = {name: random.permutation(x.size)[:_MOST_ELEMENTS] for name, x in floats.items()}
    return {name: (at, [slope(name, place) for place in at]) for name, at in places.items()}


def check_pattern(
    pattern: Pattern,
    model: ModelSource,
    inputs: Mapping[str, Any],
    *,
    device: str = "reference",
    gradient: bool = True,
    tolerance: float = 1e-5,
) -> Graph:
    """Check that a pattern rewrites a model, and keeps its outputs and its inputs' gradients.

    Returns the rewritten graph. The pattern need not be registered.
    """
    loaded = OnnxModel.load(model)
    arrays = {name: np.asarray(x, loaded.inputs[name].dtype) for name, x in inputs.items()}
    session = Session(loaded, device)

    def project(graph: Graph) -> None:
        _add_projection(graph, list(map(graph.tensor, loaded.outputs)))

    def outcome(patterns: Sequence[str]) -> tuple[Graph, dict[str, NDArray]]:
        plan = Plan(dict.fromkeys(loaded.outputs, Anchor()), patterns=patterns)
        results = session.run(plan, arrays)
        backward = _gradient_plan(arrays, extend=project, patterns=patterns)
        if gradient and backward.anchors and any(is_float(y.dtype) for y in results.values()):
            results |= session.run(backward, arrays)
        types = {name: TensorType.of(x) for name, x in arrays.items()}
        return session.specialise(plan, types).graph, results

    is_known = registry.patterns().get(pattern.name) is pattern
    with nullcontext() if is_known else registry.registered(pattern):
        (original, expected), (rewritten, actual) = outcome([]), outcome([pattern.name])
    if str(original) == str(rewritten):
        raise AssertionError(f"{pattern.name} rewrote nothing in:\n{original}")
    for name in expected:
        assert_close(actual[name], expected[name], tolerance, f"{name!r} after {pattern.name}")
    return rewritten
