"""The conformance suite for devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import onnx

import popart
from popart import array as xp
from popart.array import Array
from popart.plugin import Device, NDArray, PopartError, StepProgram, TensorType, registry
from popart_tools.testing.checks import assert_close
from popart_tools.testing.programs import CASES, whole
from popart_tools.trainer import Trainer

_NETWORK = """<ir_version: 8, opset_import: ["" : 17]>
network (float[N, 2, 4, 4] x) => (float[N, 3] y) <float ratio = {0.25}, bool training = {1}> {
    features = Conv<pads = [1, 1, 1, 1]>(x, filters)
    active = Tanh(features)
    pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(active)
    flat = Flatten(pooled)
    dropped = Dropout(flat, ratio, training)
    y = MatMul(dropped, head)
}"""


def _refused(message: str) -> Any:
    import pytest  # Only here, so that the rest of `popart.testing` serves a notebook without it.

    return pytest.raises(PopartError, match=message)


class Compiled:
    """A function of traced arrays on a device. Its first arguments are the `state`, and its first
    results are the next values of `updated`."""

    def __init__(
        self,
        device: Device,
        function: Callable[..., Sequence[Array]],
        inputs: Sequence[NDArray],
        state: tuple[str, ...] = (),
        updated: tuple[str, ...] = (),
    ) -> None:
        types = map(TensorType.of, [*map(device.read, state), *inputs])
        self.program = xp.flatten(xp.trace_function(function, types))
        self._results = [var.type for var in self.program.outputs[len(updated) :]]
        fed = tuple(f"input{i}" for i in range(len(inputs)))
        anchors = tuple(f"anchor{i}" for i in range(len(self._results)))
        self._executable = device.compile(StepProgram(self.program, state, fed, updated, anchors))

    def __call__(self, *inputs: NDArray) -> list[NDArray]:
        anchors = [np.empty(*each) for each in self._results]
        self._executable.run(inputs, anchors)
        return anchors


class DeviceSuite:
    """For pytest: derive a class whose name starts with `Test`, and set `device` in it."""

    device: ClassVar[str]
    options: ClassVar[Mapping[str, Any]] = {}

    def pytest_generate_tests(self, metafunc: Any) -> None:
        if "case" in metafunc.fixturenames:
            metafunc.parametrize("case", CASES)

    def _new(self, **state: NDArray) -> Device:
        device = registry.device(self.device, **self.options)
        for name, value in state.items():
            device.write(name, value)
        return device

    def test_primitives_agree_with_numpy(self, case: str) -> None:
        function, inputs, tolerance = CASES[case]
        step, copies = Compiled(self._new(), function, inputs), [x.copy() for x in inputs]
        makers = {var: each.primitive for each in step.program.equations for var in each.outputs}
        results = zip(
            step.program.outputs, step(*copies), step.program.evaluate(inputs), strict=True
        )
        for number, (var, actual, expected) in enumerate(results):
            assert_close(actual, expected, tolerance, f"result {number}, of {makers.get(var)}")
        np.testing.assert_equal(copies, list(inputs), "the inputs were written to")

    def test_state_is_copied_in_and_out(self) -> None:
        for original in (whole(64, 8).T, np.array(2**60 + 1), np.array([True]), whole(0, 2)):
            given = original.copy(order="K")
            device = self._new(x=given)
            given[...] = device.read("x")[...] = 0
            np.testing.assert_array_equal(device.read("x"), original, strict=True)
            assert device.read("x").flags.c_contiguous, "read must give a C-contiguous array"

    def test_an_update_reads_the_old_state(self) -> None:
        a, b, x = whole(4, 4), whole(4, 4) + 1, whole(4, 4) * 2
        device, names = self._new(a=a, b=b, c=a, d=b), ("a", "b", "c", "d")
        step = Compiled(device, lambda a, b, c, d, x: [b, a.T, x, x, a], [x], names, names)
        given = x.copy()
        [anchor] = step(given)
        given[...] = 0
        np.testing.assert_equal([anchor, *map(device.read, names)], [a, b, a.T, x, x])
        step(given)
        np.testing.assert_equal([anchor, *map(device.read, names)], [a, a.T, b.T, given, given])

    def test_steps_share_their_state_and_devices_do_not(self) -> None:
        w, x = whole(5, 3), whole(2, 5)
        device, other = self._new(w=w), self._new(w=-w)
        double = Compiled(device, lambda w: [w * 2], [], ("w",), ("w",))
        multiply = Compiled(device, lambda w, x: [x @ w], [x], ("w",))
        double(), double()
        np.testing.assert_equal(multiply(x), [x @ w * 4])
        device.write("w", w + 1)
        np.testing.assert_equal([*multiply(x), other.read("w")], [x @ (w + 1), -w])

    def test_a_failed_check_changes_no_state(self) -> None:
        def add_up(carried: list[Array], items: list[Array]) -> tuple[list[Array], list[Array]]:
            xp.check(items[0] < 10, items[0], "needs a digit")
            return [carried[0] + items[0]], []

        def function(total: Array, x: Array) -> list[Array]:
            xp.check(x >= 0, x, "needs no sign")
            return [total + xp.loop(add_up, [x[0] * 0], [x])[0][0]]

        device, good = self._new(total=np.array(1)), np.array([1, 2, 3])
        step = Compiled(device, function, [good], ("total",), ("total",))
        with _refused("needs a digit, got 11"):
            step(np.array([1, 11, 12]))
        with _refused("needs no sign, got -4"):
            step(np.array([1, -4, 2]))
        step(good)
        np.testing.assert_equal(device.read("total"), 7)

    def test_a_failed_host_call_changes_no_state(self) -> None:
        def function(total: Array, x: Array) -> list[Array]:
            return [total + xp.host_call(np.linalg.inv, [x], [x.type])[0]]

        device, eye = self._new(total=np.eye(2)), np.eye(2)
        step = Compiled(device, function, [eye], ("total",), ("total",))
        with _refused("inv: LinAlgError"):
            step(np.zeros((2, 2)))
        step(eye)
        np.testing.assert_equal(device.read("total"), 2 * eye)

    def test_training_follows_the_reference_device(self) -> None:
        model, random = onnx.parser.parse_model(_NETWORK), np.random.default_rng(0)
        for name, shape in {"filters": (4, 2, 3, 3), "head": (16, 3)}.items():
            weight = random.standard_normal(shape, np.float32) / 4
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        batch = {"x": random.standard_normal((6, 2, 4, 4), np.float32), "labels": np.arange(6) % 3}
        options = popart.SessionOptions(enableGradientAccumulation=True, accumulationFactor=2)

        def losses(device: str | popart.DeviceInfo) -> list[float]:
            trainer = Trainer(model, "cross_entropy", "adam", 0.05, device=device, options=options)
            return [trainer.step(batch) for _ in range(4)]

        tested = popart.DeviceManager().createDevice(self.device, **self.options)
        assert_close(losses(tested), losses("reference"), 1e-4, "the losses")
