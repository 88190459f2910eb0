import itertools
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest

from popart.array import Array
from popart.passes.pipeline import ordered_passes
from popart.plugin import (
    FLOAT32,
    Anchor,
    Plan,
    PopartError,
    Session,
    TensorType,
    op,
    pattern,
    registry,
    transform,
)

GUIDE = (Path(__file__).parents[1] / "docs" / "plugins.md").read_text()


def blocks(language):
    return "\n".join(re.findall(rf"```{language}\n(.*?)```", GUIDE, re.DOTALL))


def install(folder, source, groups):
    """Lay out a module and its entry points as an installer would."""
    (folder / "acme_plugin.py").write_text(source)
    metadata = folder / "acme_plugin-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-plugin\nVersion: 1.0\n")
    lines = [
        line
        for group, entries in groups.items()
        for line in (f"[{group}]", *(f"{name} = {value}" for name, value in entries.items()))
    ]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def run(folder, script):
    """What a script prints, as JSON, in a new interpreter that also has `folder` on its path."""
    environment = os.environ | {"PYTHONPATH": str(folder)}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=folder, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


USE_EVERY_KIND = """
import json, sys
import numpy as np
import popart

builder = popart.Builder()
x = builder.addInputTensor("FLOAT", [2], "x")
y = builder.aiOnnx.mul([x, builder.addInitializedInputTensor(np.float32([1, 2]), "w")])
y = builder.aiOnnx.neg([builder.aiOnnx.neg([y])])
report = {"imported early": "acme_plugin" in sys.modules}
[y] = builder.customOp("SoftHinge", 1, "org.acme", [y], {"margin": 2.0})
loss = builder.aiOnnx.reducesum([y])
session = popart.TrainingSession(
    builder.getModelProto(),
    popart.DataFlow(1, [y, "Gradient___w"]),
    loss,
    popart.Lion(learning_rate=0.25),
    popart.DeviceManager().createDevice("counting"),
    userOptions=popart.SessionOptions(enableFloatingPointChecks=True),
)
session.weightsFromHost()
anchors, w = session.initAnchorArrays(), np.empty(2, np.float32)
session.run(popart.PyStepIO({"x": [3, -1]}, anchors))
try:
    session.run(popart.PyStepIO({"x": [np.nan, 1]}, session.initAnchorArrays()))
except popart.popart_exception as error:
    report["error"] = str(error)
session.weightsToHost()
session.readWeights(popart.PyWeightsIO({"w": w}))
report |= {
    "anchors": [each.tolist() for each in anchors.values()],
    "w": w.tolist(),
    "nodes": [node.op_type for node in session.ir.nodes],
    "runs": session._session.device.runs,
    "by name": popart.plugin.registry.optimizer("lion") is popart.Lion,
}
print(json.dumps(report))
"""


def test_the_guide_is_a_working_package(tmp_path):
    install(tmp_path, blocks("python"), tomllib.loads(blocks("toml"))["project"]["entry-points"])
    report = run(tmp_path, USE_EVERY_KIND)
    x, gap = np.array([3, -1]), 2 - np.array([3, -2])
    expected = [np.log1p(np.exp(gap)), -x / (1 + np.exp(-gap))]
    np.testing.assert_allclose(report["anchors"], expected, rtol=1e-6)
    assert report["w"] == [1.25, 1.75]
    assert "Neg" not in report["nodes"]
    assert "needs a finite gradient" in report["error"]
    assert (report["runs"], report["by name"], report["imported early"]) == (1, True, False)
    command = [sys.executable, "-m", "pytest", "acme_plugin.py"]
    tested = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert tested.returncode == 0, tested.stdout


ERRORS = """
import json, sys
import popart
from popart.plugin import Session, registry

def errors(*attempts):
    found = []
    for attempt in attempts:
        try:
            attempt()
        except (popart.popart_exception, AttributeError) as error:
            found.append(str(error))
    return found
"""

WITH_NO_PLUGIN = """
import importlib_metadata
importlib_metadata.entry_points = lambda: importlib_metadata.EntryPoints([])
builder = popart.Builder()
y = builder.aiOnnx.relu([builder.addInputTensor("FLOAT", [2])])
found = errors(
    lambda: Session(builder.getModelProto()),
    lambda: registry.optimizer("adam"),
    lambda: popart.SGD,
    popart.onnx_io.model.OnnxModel.load(builder.getModelProto()).check,
)
loaded = [name for name in sys.modules if name.startswith("popart_")]
print(json.dumps([builder.getTensorShape(y), loaded, *found]))
"""


def test_core_alone_builds_models_and_says_what_is_missing(tmp_path):
    shape, loaded, device, optimizer, export, ops = run(tmp_path, ERRORS + WITH_NO_PLUGIN)
    assert (shape, loaded) == ([2], [])
    assert "no device plugin named 'cpu'" in device
    assert "no optimizer plugin named 'adam'" in optimizer
    assert "installed plugin has the name 'SGD'" in export
    assert "no installed plugin defines these ops of the model: 'Relu'" in ops


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import not_there", "not_there"),
        (
            "from popart.plugin import hookimpl\n@hookimpl\ndef popart_device(): ...",
            "popart_device",
        ),
        ("POPART_API_VERSION = 99", "needs version 99 of the plugin API"),
        ("def popart_devices(): ...", "under @hookimpl"),
    ],
)
def test_a_broken_plugin_is_named_and_harms_no_other(tmp_path, source, cause):
    install(tmp_path, source, {"popart.devices": {"broken": "acme_plugin"}})
    attempts = "lambda: registry.device('broken'), lambda: registry.device('reference')"
    [message] = run(tmp_path, f"{ERRORS}\nprint(json.dumps(errors({attempts})))")
    assert "plugin 'acme_plugin' (package 'acme-plugin') failed to load" in message
    assert cause in message


TRAIN_AND_LIST = """
import contextlib, io, warnings
import numpy as np, onnx
from popart_tools.cli import main

model = onnx.parser.parse_model('''<ir_version: 8, opset_import: ["" : 17]>
    g (float[1] x) => (float[1] y) <float[1] w = {-2}> { t = Mul(x, w) y = Abs(t) }''')
with warnings.catch_warnings(record=True) as caught:
    loss = popart.Trainer(model, "l1", device="reference").step({"x": [3], "labels": [0]})
with contextlib.redirect_stdout(io.StringIO()) as listing:
    status = main(["plugins"])
print(json.dumps([loss, [str(each.message) for each in caught], status, listing.getvalue()]))
"""

RIVAL = """
from popart.plugin import hookimpl, op

@hookimpl
def popart_ops():
    return [op("Abs", since=SINCE)(lambda x: x)]
""".replace("SINCE", str(registry.op("ai.onnx", "Abs", 17).since))


@pytest.mark.parametrize(
    ("source", "cause"), [("import not_there", "not_there"), (RIVAL, "two plugins define 'Abs'")]
)
def test_a_faulty_plugin_that_every_model_loads_stops_no_work(tmp_path, source, cause):
    names = {"popart.ops": "ai.onnx", "popart.patterns": "acme", "popart.transforms": "acme"}
    install(tmp_path, source, {group: {name: "acme_plugin"} for group, name in names.items()})
    loss, [warning], status, listing = run(tmp_path, ERRORS + TRAIN_AND_LIST)
    assert (loss, status) == (6, 1)
    assert cause in warning
    assert "'acme_plugin'" in warning
    assert warning in listing


def test_a_script_may_define_a_name_again():
    old, new = (op("Cell", domain="test.notebook")(lambda x: x) for _ in range(2))
    with registry.registered(old):
        with registry.registered(new):
            assert registry.op("test.notebook", "Cell", 1) is new
        assert registry.op("test.notebook", "Cell", 1) is old


def test_a_new_op_is_ten_lines_and_fuses_like_a_built_in_one():
    source = GUIDE[GUIDE.index('@op("SoftHinge"') : GUIDE.index("@hookimpl\ndef popart_ops")]
    assert len(source.strip().splitlines()) <= 10
    exec(blocks("python"), guide := {})

    def kernels(middle):
        model = onnx.parser.parse_model(
            '<ir_version: 8, opset_import: ["" : 17, "org.acme" : 1]>'
            "g (float[64] x) => (float[64] y)"
            f"{{ a = Tanh(x) b = {middle}(a) y = Mul(b, x) }}"
        )
        session = Session(model, "cpu")
        plan = Plan(
            dict.fromkeys(["y", "Gradient___x"], Anchor()),
            extend=lambda graph: graph.apply("Sum", Array.sum, [graph.tensor("y")], outputs=["l"]),
            loss="l",
        )
        step = session.specialise(plan, {"x": TensorType((64,), FLOAT32)}).step
        return len(session.device.lower(step)[0])

    with registry.registered(guide["soft_hinge"]):
        assert kernels("org.acme.SoftHinge") == kernels("Softplus")


def idle(name, **order):
    return transform(name, **order)(lambda graph, plan: None)


def test_pass_order_is_declared_and_not_an_accident_of_loading():
    passes = [
        idle("B", after=["Autodiff"], before=["A"]),
        idle("A", before=["Optimizer"]),
        idle("C"),
    ]
    orders = set()
    for shuffled in itertools.permutations(passes):
        with registry.registered(*shuffled):
            orders.add(tuple(each.name for each in ordered_passes()))
    [order] = orders
    chain = ["Objective", "Autodiff", "B", "A", "Optimizer", "Prune"]
    assert [name for name in order if name in chain] == chain


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (idle("Late", after=["Optimizer"], before=["Autodiff"]), "no order suits.*Late"),
        (idle("Lost", after=["Autodif"]), "did you mean 'Autodiff'"),
        (idle("Prune"), "the name of core's pass 'Prune'"),
    ],
)
def test_impossible_orders_are_refused(bad, message):
    with registry.registered(bad), pytest.raises(PopartError, match=message):
        ordered_passes()


def test_a_clash_is_an_error_until_it_is_removed():
    twin = pattern("PostNRepl", root="Neg")(lambda node, rewrite: None)
    with registry.registered(twin), pytest.raises(PopartError, match="two plugins define"):
        registry.patterns()
    assert registry.patterns()["PostNRepl"] is not twin


def test_an_op_serves_from_its_opset_until_the_next_version():
    old, new = (op("Step", domain="test.versions", since=n)(lambda x: x) for n in (2, 5))
    with registry.registered(old, new):
        found = [registry.find_op("test.versions", "Step", opset) for opset in (1, 2, 4, 5, 9)]
    assert found == [None, old, old, new, new]
