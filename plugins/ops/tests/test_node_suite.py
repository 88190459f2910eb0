"""ONNX's own test cases, for every node that has an op here."""

import re
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

import popart
from popart.plugin import Anchor, Plan, Session, registry

COMPUTABLE = {
    getattr(TensorProto, name)
    for name in (
        *("BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"),
        *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    )
}


def opset_of(model):
    return max((each.version for each in model.opset_import if not each.domain), default=1)


def op_of(model, node):
    return registry.find_op(node.domain or "ai.onnx", node.op_type, opset_of(model))


def is_covered(case):
    graph = case.model.graph
    tensors = all(each.type.HasField("tensor_type") for each in (*graph.input, *graph.output))
    return tensors and all(
        node.op_type == "Constant" or op_of(case.model, node) for node in graph.node
    )


def is_computable(case):
    graph = case.model.graph
    types = {each.type.tensor_type.elem_type for each in (*graph.input, *graph.output)}
    return types <= COMPUTABLE or graph.node[0].op_type in ("Constant", "Identity")


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else np.asarray(data)


def static_inputs(model):
    """The tensors whose values decide a compile-time argument."""
    static = set()
    for node in reversed(model.graph.node):
        if node.op_type not in ("Constant", "Shape", "Size"):
            formals = onnx.defs.get_schema(node.op_type, opset_of(model)).inputs
            statics = op_of(model, node).signature.statics
            static |= {x for x, f in zip(node.input, formals, strict=False) if f.name in statics}
            if not static.isdisjoint(node.output):
                static |= set(node.input[: 1 if node.op_type == "CastLike" else None])
    return static


def run(case, inputs, device):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    feeds = {x.name: as_array(data) for x, data in zip(model.graph.input, inputs, strict=True)}
    for name in static_inputs(model) & feeds.keys():
        model.graph.initializer.append(numpy_helper.from_array(feeds.pop(name), name))
    plan = Plan({each.name: Anchor() for each in model.graph.output})
    return list(Session(model, device, constant_weights=True).run(plan, feeds).values())


with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    COVERED = [case for case in collect_testcases() if is_covered(case)]

# These expect the masks of NumPy's generator; the statistics of ours are tested separately.
RANDOM = {f"test_training_dropout{kind}" for kind in ("", "_default", "_mask", "_default_mask")}
CASES = [case for case in COVERED if is_computable(case) and case.name not in RANDOM]


def second_opinion(case):
    """Another runtime, for the few cases whose stored results do not follow from their graphs."""
    # The old expansion of LogSoftmax loses a tiny probability, also in ONNX's own evaluator.
    if re.fullmatch("test_logsoftmax_small_log_probability_.*_expanded(_ver18)?", case.name):
        return ReferenceEvaluator(case.model)
    # The first counts padding that only ceil_mode adds, unlike ONNX Runtime and PyTorch. The
    # second was computed by rounding to float16 within each op.
    if case.name in (
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
        "test_attention_4d_causal_fp16_expanded",
    ):
        return onnxruntime.InferenceSession(case.model.SerializeToString())
    return None


def cases_on_devices():
    for case in CASES:
        yield pytest.param(case, "reference", id=f"{case.name}-reference")
        # An expanded case is a long graph of ops that have cases of their own.
        if "_expanded" not in case.name:
            yield pytest.param(case, "cpu", id=f"{case.name}-cpu")


@pytest.mark.parametrize(("case", "device"), list(cases_on_devices()))
def test_node(case, device):
    for inputs, outputs in case.data_sets:
        results = run(case, inputs, device)
        if other := second_opinion(case):
            names = [each.name for each in case.model.graph.input]
            outputs = other.run(None, dict(zip(names, inputs, strict=True)))
        for result, expected in zip(results, map(as_array, outputs), strict=True):
            assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
            if expected.dtype.kind in "iub":
                np.testing.assert_array_equal(result, expected)
            else:
                # ONNX's runner gives bfloat16 two units in the last place, too.
                rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
                np.testing.assert_allclose(
                    result.astype(float), expected.astype(float), rtol, case.atol
                )


@pytest.mark.parametrize(
    "case", [x for x in COVERED if "cast" in x.name and not is_computable(x)], ids=lambda x: x.name
)
def test_casts_of_narrow_types_are_refused(case):
    with pytest.raises(popart.popart_exception, match="needs"):
        run(case, case.data_sets[0][0], "reference")


def test_the_suite_is_found():
    assert len({node.op_type for case in CASES for node in case.model.graph.node}) > 110
