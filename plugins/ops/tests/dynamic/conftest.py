from dataclasses import dataclass

import numpy as np
import onnx.parser
import onnxruntime
import pytest

import popart


@dataclass
class Case:
    """A model in ONNX's text form, beside ONNX Runtime."""

    proto: onnx.ModelProto
    device: str

    def __post_init__(self):
        self.model = popart.Model(self.proto, self.device)
        self.compiled, device = [], self.model._session.device
        compile_step = device.compile
        device.compile = lambda step: self.compiled.append(step) or compile_step(step)

    def expected(self, inputs):
        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(self.proto.SerializeToString(), options).run(
            None, inputs
        )

    def check(self, **inputs):
        inputs = {
            k: x if x is None or type(x) is list else np.asarray(x) for k, x in inputs.items()
        }
        results = self.model.run(inputs)
        given = {name: x for name, x in inputs.items() if x is not None}
        for ours, theirs in zip(results.values(), self.expected(given), strict=True):
            assert_same(ours, theirs)
        return results

    def check_gradients(self, wrt, **inputs):
        """Of the sum of "y", against central differences of ONNX Runtime's results."""
        inputs = {name: np.array(x) for name, x in inputs.items()}
        for name, found in self.model.gradients(inputs, "y", wrt).items():
            x, expected = inputs[name], np.zeros_like(found)
            for index in np.ndindex(x.shape):
                step = np.zeros_like(x)
                step[index] = 1e-6
                high, low = (
                    self.expected(inputs | {name: np.array(x + s)})[0] for s in (step, -step)
                )
                expected[index] = (high.sum() - low.sum()) / 2e-6
            assert expected.any()
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-7)


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(theirs, list):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif theirs is not None and theirs.dtype.kind == "f":
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6, strict=True)
    elif theirs is not None:
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.fixture(scope="session")
def parse():
    def parse(text, opset=21):
        imports = f'"" : {opset}, "local" : 1, "ai.onnx.preview.training" : 1'
        return onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {text}")

    return parse


@pytest.fixture(scope="session", params=["reference", "cpu"])
def case(request, parse):
    return lambda text, opset=21: Case(parse(text, opset), request.param)


@pytest.fixture(scope="session")
def refused():
    return lambda message: pytest.raises(popart.popart_exception, match=message)
