"""The manual's examples run. Those of plugins.md are a package, which test_plugins.py installs."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import popart
from popart.plugin import Scope, Value, op
from popart_tools.cli import main

DOCS = Path(__file__).parents[1] / "docs"
CLASSIFIER = """(float[N, 4] x) => (float[N, 3] logits) {
    product = MatMul(x, body_weight) hidden = Tanh(product) logits = MatMul(hidden, head_weight)
}"""
ENCODER = """(int64[N, T] input_ids, int64[N, T] attention_mask)
=> (float[N, T, 4] last_hidden_state) {
    embedded = Gather(body_weight, input_ids) last_hidden_state = MatMul(embedded, head_weight)
}"""


@pytest.fixture
def givens(tmp_path, monkeypatch):
    """The files and the variables that the examples take for granted."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    for path, graph, width in ("model.onnx", CLASSIFIER, 3), ("encoder.onnx", ENCODER, 4):
        model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}')
        for node in model.graph.node:
            node.input[:] = [name.replace("_weight", ".weight") for name in node.input]
        for name, shape in {"body.weight": (4, 8), "head.weight": (8, width)}.items():
            weight = random.standard_normal(shape, np.float32)
            model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        onnx.save(model, path)
    x, ids = random.standard_normal((1280, 4), np.float32), random.integers(4, size=(8, 5))
    data = {"x": x, "labels": x[:, :3].argmax(1)}
    np.savez("data.npz", **data)
    rows = (
        ",".join([*map(str, row), "abc"[label]]) for row, label in zip(*data.values(), strict=True)
    )
    Path("flowers.csv").write_text("\n".join(["p,q,r,s,species", *list(rows)[:40]]))
    tokens = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    names = {"popart": popart, "op": op, "Scope": Scope, "Value": Value}
    return names | data | {"data": data, "held_out": data, "tokens": tokens, "targets": x[:8]}


@pytest.mark.parametrize("page", ["devices", "fine-tuning", "models", "popart-api", "training"])
def test_examples_run(page, givens):
    blocks = re.findall(r"```(python|sh)\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    assert blocks
    for language, source in blocks:
        if language == "python":
            exec(compile(source, f"{page}.md", "exec"), givens)
            continue
        for command in re.findall(r"^popart (.*)", source, re.MULTILINE):
            assert main(shlex.split(command, comments=True)) == 0, command
