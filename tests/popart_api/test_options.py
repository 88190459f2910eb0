import ast
import copy
import inspect
import json
from pathlib import Path

import numpy as np
import pytest

import popart
from popart.plugin import registry, transform

Error = popart.popart_exception
Mode = popart.SyntheticDataMode


@pytest.mark.parametrize(("mode", "counts"), [(Mode.Off, (1, 2)), (Mode.Zeros, (0, 0))])
def test_synthetic_data_has_no_streams(builder, start, mode, counts):
    chain = [builder.addInputTensor("FLOAT", [2], "x")]
    for _ in range(6):
        chain.append(builder.aiOnnx.identity(chain[-1:]))
    runner = start(
        builder,
        [chain[2], chain[-1]],
        loss=builder.aiGraphcore.l1loss(chain[-1:], 0.1),
        patterns=popart.Patterns(["PostNRepl"]).enableRuntimeAsserts(False),
        userOptions=popart.SessionOptions(syntheticDataMode=mode),
    )
    streams = runner.session.streams
    assert (len(streams.from_host), len(streams.to_host_anchors)) == counts
    assert streams.to_host_weights == ()
    expected = [1, 2] if mode is Mode.Off else [0, 0]
    assert [each.tolist() for each in runner.run(x=[1, 2]).values()] == [expected] * 2


@pytest.mark.parametrize(
    ("mode", "deviation"), [(Mode.Zeros, 0), (Mode.RandomNormal, 1), (Mode.RandomUniform, 3**-0.5)]
)
def test_synthetic_data_really_trains(builder, start, mode, deviation):
    # The gradient of each weight is its input, so a rate of 1 leaves minus the data in it.
    zeros, terms = np.zeros(4000, np.float32), []
    for name in "vw":
        x = builder.addInputTensor(popart.TensorInfo(zeros))
        terms.append(builder.aiOnnx.mul([x, builder.addInitializedInputTensor(zeros, name)]))
    loss = builder.aiOnnx.reducesum([builder.aiOnnx.add(terms)])
    options = popart.SessionOptions(syntheticDataMode=mode)
    runner = start(builder, loss=loss, optimizer=popart.ConstSGD(1), userOptions=options)
    assert runner.session.streams.to_host_weights == ()
    runner.run()
    v, w = runner.weight("v"), runner.weight("w")
    assert (v.mean(), v.std()) == pytest.approx((0, deviation), abs=0.05)
    assert (v - w).std() == pytest.approx(deviation * 2**0.5, abs=0.05)
    runner.run()
    np.testing.assert_array_equal(runner.weight("v"), 2 * v)


def test_mistakes_in_options_are_caught_when_made():
    options = popart.SessionOptions()
    with pytest.raises(Error, match="did you mean 'enableOutlining'"):
        options.enableOutlineing = False
    with pytest.raises(Error, match="did you mean 'factor'"):
        options.batchSerializationSettings.factr = 2
    with pytest.raises(Error, match=r"needs a popart\.SyntheticDataMode"):
        options.syntheticDataMode = "Off"
    with pytest.raises(Error, match="needs True or False"):
        options.constantWeights = "False"
    assert copy.deepcopy(options) == popart.SessionOptions()


def test_an_option_needs_a_transform_that_serves_it(scaling):
    options, seen = popart.SessionOptions(exportPoplarVertexGraph=True, dotChecks=[]), []
    with pytest.raises(Error, match=r"these options: exportPoplarVertexGraph=True$"):
        scaling.infer(userOptions=options)

    @transform("Checks", options=["exportPoplarVertexGraph"])
    def checks(graph, plan):
        seen.append(plan.options["exportPoplarVertexGraph"])

    with registry.registered(checks):
        scaling.infer(userOptions=options)
    assert seen == [True]


@pytest.mark.parametrize("count", ["accumulationFactor", "replicatedGraphCount"])
def test_a_count_needs_its_switch(scaling, count):
    with pytest.raises(Error, match=f"{count} is 2, which needs enable"):
        scaling.train(userOptions=popart.SessionOptions(**{count: 2}))


def test_progress_is_reported(scaling):
    seen = []
    options = popart.SessionOptions(compilationProgressLogger=lambda *each: seen.append(each))
    scaling.infer(userOptions=options).session.prepareDevice()
    assert seen == [(0, 100), (100, 100)]


def test_patterns_are_chosen_by_level_name_and_node(builder, start):
    first = builder.aiOnnx.identity([builder.addInputTensor("FLOAT", [2])])
    y = builder.aiOnnx.neg([builder.aiOnnx.identity([first])])
    builder.excludePatterns(first, ["PostNRepl"])

    def identities(patterns):
        return len(start(builder, [y], patterns=patterns).session.ir.ops_of_type("Identity"))

    patterns = popart.Patterns(popart.PatternsLevel.Minimal)
    assert (patterns.MatMulOp, patterns.InPlace, patterns.SoftMaxGradDirect) == (True, False, False)
    assert identities(patterns) == 2
    patterns.PostNRepl = True
    assert (
        identities(patterns) == identities(None) == identities(popart.Patterns(["PostNRepl"])) == 1
    )
    assert identities(popart.Patterns().enablePattern("PostNRepl", False)) == 2
    with pytest.raises(Error, match="did you mean 'PostNRepl'"):
        patterns.PostNRep = True


def test_serialised_ir(builder, start):
    with builder.virtualGraph(1):
        x = builder.addInputTensor("FLOAT16", [2, 3], 'a "quoted" name')
        y = builder.aiOnnx.transpose([x], [1, 0], "turn")
    [node] = json.loads(start(builder, [y]).session._serializeIr())["maingraph"]
    assert (node["type"], node["name"]) == ("Transpose", "turn")
    assert node["inputs"] == [{"name": x, "shape": "[2 3]", "type": "FLOAT16", "index": "0"}]
    assert node["outputs"] == [{"name": y, "index": "0"}]
    assert node["attributes"].items() >= {"perm": "[1 0]", "__ipu_number": "1"}.items()


def test_sessions_on_one_device_keep_their_own_weights(scaling):
    model, flow = scaling.builder.getModelProto(), popart.DataFlow(1, [scaling.y])
    with popart.DeviceManager().createDevice("reference") as device:
        for _ in range(2):
            session = popart.TrainingSession(model, flow, scaling.loss, popart.ConstSGD(1), device)
            anchors = session.initAnchorArrays()
            session.weightsFromHost()
            session.run(popart.PyStepIO({"x": scaling.x}, anchors))
            np.testing.assert_array_equal(anchors[scaling.y], scaling.x * scaling.w)
    assert not device.isAttached


def test_a_missing_device_is_named(monkeypatch):
    manager = popart.DeviceManager()
    with pytest.raises(Error, match="did you mean 'reference'"):
        manager.createDevice("referense")
    monkeypatch.setattr(registry, "has_device", lambda name: False)
    with pytest.raises(Error, match="needs the device plugin 'ipu'"):
        manager.createIpuModelDevice({"numIPUs": 2})
    assert manager.enumerateDevices() == []


def test_the_stub_lists_every_name():
    source = Path(popart.__file__)
    stub = ast.parse(source.with_suffix(".pyi").read_text())
    declared = {
        each.name for each in ast.walk(stub) if isinstance(each, ast.alias | ast.FunctionDef)
    }
    generated = {name for name in popart.api.__all__ if name.startswith("reserved")}
    built_in = {
        name
        for name in registry.advertised("exports")
        if inspect.getmodule(getattr(popart, name)).__name__.startswith("popart_")
    }
    assert declared == {"*", *generated, *built_in}
    assert popart.reservedDefaultAdamBeta1Prefix() == "adamBeta1___default___"
