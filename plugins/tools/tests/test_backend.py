"""`popart.backend`, and through it every node test of the installed ONNX."""

import tomllib
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import popart
import popart.backend

with warnings.catch_warnings(action="ignore"):
    CASES = {case.name: case for case in collect_testcases()}

GROUPS = tomllib.loads(Path(__file__).with_name("node_misses.toml").read_text())["miss"]
MISSES = {name: group["cause"] for group in GROUPS for name in group["cases"]}


def plain(data):
    if isinstance(data, onnx.TensorProto):
        return numpy_helper.to_array(data)
    if isinstance(data, list):
        return list(map(plain, data))
    return data if data is None else np.asarray(data)


def assert_same(found, expected, case):
    """As strict as ONNX's own runner, and exact for what is not a float."""
    if expected is None:
        assert found is None
    elif isinstance(expected, list):
        assert isinstance(found, list)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair, case)
    elif expected.dtype.kind in "OU":
        assert (found.shape, found.tolist()) == (expected.shape, expected.tolist())
    elif "float" not in expected.dtype.name:
        np.testing.assert_array_equal(found, expected, strict=True)
    else:
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        np.testing.assert_allclose(found.astype(float), expected.astype(float), rtol, case.atol)


def parameter(name):
    if name not in MISSES:
        return name
    mark = pytest.mark.xfail(reason=MISSES[name], raises=AssertionError, strict=True)
    return pytest.param(name, marks=mark)


@pytest.mark.parametrize("name", [parameter(name) for name in CASES])
def test_node(name):
    case = CASES[name]
    prepared = popart.backend.prepare(case.model)
    for inputs, outputs in case.data_sets:
        assert_same(list(prepared.run(plain(list(inputs)))), plain(list(outputs)), case)


def test_the_misses_exist_and_are_few():
    assert MISSES.keys() <= CASES.keys()
    assert len(MISSES) <= 0.02 * len(CASES)


def test_inputs_and_outputs_go_by_name_or_by_position():
    model = onnx.parser.parse_model(
        """<ir_version: 10, opset_import: ["" : 21]>
        g (float[N] a, float[N] b) => (float[N] total, float[N] gap)
        { total = Add(a, b)  gap = Sub(a, b) }"""
    )
    a, b = np.float32([5, 7]), np.float32([1, 2])
    for inputs in ([a, b], (a, b), {"b": b, "a": a}):
        outputs = popart.backend.run_model(model, inputs)
        assert [outputs[0].tolist(), outputs["gap"].tolist()] == [[6, 9], [4, 5]]
    with pytest.raises(popart.popart_exception, match=r"each of the inputs \['a', 'b'\], got 1"):
        popart.backend.run_model(model, a)


def test_a_node_runs_in_the_opset_asked_for():
    node, x = helper.make_node("Softmax", ["x"], ["y"]), np.zeros((2, 2, 4), np.float32)
    np.testing.assert_allclose(popart.backend.run_node(node, [x])[0], 1 / 4)
    np.testing.assert_allclose(popart.backend.run_node(node, [x], opset_version=11)[0], 1 / 8)


def test_a_node_may_leave_out_an_input():
    node = helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert popart.backend.run_node(node, [np.int32([1, 9]), np.int32(4)]).y.tolist() == [1, 4]


def test_other_devices_and_unknown_options_are_refused():
    assert popart.backend.supports_device("CPU")
    assert not popart.backend.supports_device("CUDA")
    with pytest.raises(popart.popart_exception, match="got 'CUDA'"):
        popart.backend.prepare(CASES["test_abs"].model, "CUDA")
    with pytest.raises(popart.popart_exception, match="no options, got 'threads'"):
        popart.backend.prepare(CASES["test_abs"].model, threads=2)
