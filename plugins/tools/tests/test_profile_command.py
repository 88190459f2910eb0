import json

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from popart_tools.cli import main


@pytest.fixture
def profile(tmp_path, capsys):
    model = parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20]>
        net (float[batch, sequence, 256] x) => (float[batch, sequence, 256] y) {
            a = MatMul(x, v)
            b = Relu(a)
            y = MatMul(b, w)
        }""")
    weights = (numpy_helper.from_array(np.ones((256, 256), "f"), name) for name in "vw")
    model.graph.initializer.extend(weights)
    onnx.save(model, tmp_path / "model.onnx")

    def profile(*words):
        status = main(["profile", str(tmp_path / "model.onnx"), *map(str, words)])
        return status, *capsys.readouterr()

    return profile


def test_pipelined_training_with_reports(profile, tmp_path):
    files = "--html", tmp_path / "a.html", "--trace", tmp_path / "a.json"
    status, text, _ = profile("--size", "sequence=64", "--ipus", 2, "--train", "--json", *files)
    found = json.loads(text)
    assert (status, found["ipus"], found["fits"]) == (0, 2, True)
    assert 0 < found["bubble"] < 1
    assert "MatMulGrad" in (tmp_path / "a.html").read_text()
    assert json.loads((tmp_path / "a.json").read_text())["traceEvents"]


def test_the_largest_batch(profile):
    size = "--size", "sequence=4096"
    batch = json.loads(profile(*size, "--largest-batch", "--json")[1])["largest_batch"]
    assert "does not fit" not in profile(*size, "--batch-size", batch)[1]
    assert "does not fit" in profile(*size, "--batch-size", batch + 1)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "open axis 'sequence'"),
        (["--size", "sequnce=4"], "did you mean 'sequence'"),
        (["--size", "sequence"], "AXIS=N"),
        (["--chip", "bo"], "did you mean 'bow'"),
        (["--size", "sequence=4", "--batch-size", 0], "--batch-size"),
    ],
)
def test_mistakes_are_named(profile, words, message):
    status, _, error = profile(*words)
    assert status == 1
    assert message in error


def test_a_report_never_replaces_the_model(profile, tmp_path):
    assert profile("--size", "sequence=4", "--html", tmp_path / "model.onnx")[0] == 1
    assert onnx.load(tmp_path / "model.onnx").graph.name == "net"
